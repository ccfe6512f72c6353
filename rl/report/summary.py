"""The tables and notes at the top of the page. A table maps each row's heading to a cell for each run."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

from nibble.rl.recipe.schema import STAGES
from nibble.rl.report.curves import is_drawable
from nibble.rl.report.metric_charts import success_name
from nibble.rl.report.stored_run import StoredRun, number, whole_lines
from nibble.rl.report.timing import duration, time_parts
from nibble.rl.store.changes import without_secrets
from nibble.rl.watch.guard import SOLVED_STEPS, UNHEALTHY_STEPS
from nibble.rl.watch.signs import Row

Table = dict[str, list[str]]

_MAX_NUMBERS, _MAX_NAMED, _MAX_RESUMES = 12, 4, 5
_HEADLINE = re.compile(r"(/reward|pass@\d+)$")
_SHARE = re.compile(r"(^|/)(is_success|dropped_ratio|pass@\d+)$")
_ABSENT = object()


def summary_table(runs: Sequence[StoredRun]) -> Table:
    columns = [_facts(run) for run in runs], [_evaluations(run, success_name(runs)) for run in runs]
    table = {name: [one.get(name, "") for one in part] for part in columns for column in part for name in column}
    return {name: cells for name, cells in table.items() if any(cells)}


def recipe_differences(runs: Sequence[StoredRun]) -> Table:
    recipes = [{key: value for key, value in run.recipe.items() if key != "run_dir"} or _ABSENT for run in runs]
    return dict(_differences(recipes, ""))


def notes(run: StoredRun) -> Iterator[str]:
    """What the curves do not show, or show too quietly."""
    if not run.rows:
        yield "It has not finished a step yet."
        return
    last = run.rows[-1]
    if steps := last.get(UNHEALTHY_STEPS):
        stopped = number(steps) >= number(run.setting("guard.patience"))
        yield f"Unhealthy steps in a row, at its end: {steps}." + " The collapse guard stopped it." * stopped
    elif unhealthy := [row for row in run.rows if row.get(UNHEALTHY_STEPS)]:
        yield f"Unhealthy steps: {len(unhealthy)}, the last at {_moment(unhealthy[-1])}. It has recovered."
    if steps := last.get(SOLVED_STEPS):
        yield f"Steps in a row with the task learnt and nothing left to compare, at its end: {steps}."
    for row in run.rows:
        numbers = {name: number(value) for name, value in row.items() if isinstance(value, float | None)}
        if lost := [name for name, value in numbers.items() if not is_drawable(value)]:
            yield f"Not finite, or too large to draw, first at {_moment(row)}: {', '.join(lost[:_MAX_NAMED])}."
            break
    if dropped := [share for _, share in run.points("dapo", "rollout/dropped_ratio") if share > 0]:
        yield f"Steps that dropped episodes: {len(dropped)}. The worst dropped {max(dropped):.0%}."
    for resume in list(whole_lines(run.path / "changes.jsonl"))[-_MAX_RESUMES:]:
        changes = (without_secrets(str(change)) for change in resume.get("changes", ()))
        yield f"Resumed after {_moment(resume)}: {'; '.join(changes)}."


def figure(value: float) -> str:
    return f"{value:.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"


def _moment(row: Row) -> str:
    return f"{str(row.get('stage')).upper()} step {row.get('step')}"


def _facts(run: StoredRun) -> dict[str, str]:
    facts = {"Base": str(run.setting("model.base") or ""), "Environment": str(run.setting("env.id") or "")}
    for stage in STAGES:
        done, planned = max((row["step"] for row in run.rows_of(stage)), default=0), run.setting(f"{stage}.steps")
        of = "of at most" if run.setting(f"{stage}.target") else "of"
        facts[f"{stage.upper()} steps"] = f"{done} {of} {planned}" if planned else str(done or "")
    seconds = sum(part.seconds for part in time_parts(run))
    facts["Time in steps and evaluations"] = duration(seconds) if seconds else ""
    for name, points in {
        "SFT loss": run.points("sft", "train/loss"),
        "Validation loss": run.points("sft", "val/loss"),
        "Divergence from the teacher": run.points("dapo", "train/teacher_kl"),
        "Training reward": run.points("dapo", "rollout/raw_reward"),
    }.items():
        facts[name] = " → ".join(figure(value) for _, value in points[:1] + points[1:][-1:])
    return facts


def _evaluations(run: StoredRun, success: str) -> dict[str, str]:
    """Before any training, and the last of each stage."""
    moments = {"the start": _under("start_eval/", run.rows[0])} if run.rows else {}
    for stage in STAGES:
        for row in [row for row in run.rows_of(stage) if "eval/reward" in row][-1:]:
            moments[_moment(row)] = _under("eval/", row)
    moments = {moment: numbers for moment, numbers in moments.items() if numbers}
    cells = {"Evaluated at": " → ".join(moments)}
    names = list(dict.fromkeys(name for numbers in moments.values() for name in numbers))
    for name in dict.fromkeys(names[:_MAX_NUMBERS] + [name for name in names if _HEADLINE.search(name)]):
        values = [numbers.get(name) for numbers in moments.values()]
        if not name.endswith("dropped_ratio") or any(values):
            heading = success if name == "is_success" else name
            cells[f"Evaluation: {heading.lower()}"] = " → ".join(_evaluated(name, value) for value in values)
    return cells


def _evaluated(name: str, value: float | None) -> str:
    if value is None:
        return "none"
    return f"{value:.0%}" if _SHARE.search(name) and math.isfinite(value) else figure(value)


def _under(prefix: str, row: Row) -> dict[str, float]:
    return {name.removeprefix(prefix): number(value) for name, value in row.items() if name.startswith(prefix)}


def _differences(values: Sequence[Any], key: str) -> Iterator[tuple[str, list[str]]]:
    """A section that one run lacks is one row, and its keys are compared among the runs that have it."""
    cells = [_cell(value) for value in values]
    if len({cell for cell in cells if cell}) > 1:
        yield key, cells
    for name in dict.fromkeys(name for value in values if isinstance(value, dict) for name in value):
        inner = [value.get(name, "(not set)") if isinstance(value, dict) else _ABSENT for value in values]
        yield from _differences(inner, f"{key}.{name}" if key else str(name))


def _cell(value: Any) -> str:
    if value is _ABSENT:
        return ""
    if isinstance(value, dict):
        return "(set)"
    return value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False, default=str)
