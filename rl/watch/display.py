"""What the user watches: logs and progress on stderr, and the summary on stdout."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from statistics import fmean
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn
from rich.table import Table

from nibble.core.progress import log, stderr
from nibble.envs.reporting import report_of
from nibble.rl.watch.signs import DIVERGENCE

_PACE_WINDOW = 10


class StepDisplay:
    """A live bar for each stage on a terminal. Elsewhere, such as in a job's log, a line for each step."""

    def __init__(self, env_id: str | None = None) -> None:
        self._success_label = report_of(env_id).success_label
        columns = (
            TextColumn("{task.description}"),
            BarColumn(16),
            MofNCompleteColumn(),
            TextColumn("{task.fields[text]}"),
        )
        self._bars = Progress(*columns, console=stderr, auto_refresh=False, disable=not stderr.is_terminal)
        self._tasks: dict[str, TaskID] = {}

    @contextmanager
    def live(self) -> Iterator["StepDisplay"]:
        with self._bars:
            yield self

    def show(self, rows: Sequence[dict[str, Any]], steps: int, is_last: bool) -> None:
        """`rows` are the metrics of the stage so far."""
        row = rows[-1]
        stage, step = row["stage"], row["step"]
        parts = [f"loss {row['train/loss']:.3f}" if stage == "sft" else f"reward {row['rollout/raw_reward']:.3f}"]
        if DIVERGENCE in row:
            parts = [*parts * _is_paid(rows), f"divergence {row[DIVERGENCE]:.3f}"]
        if "env/is_success" in row:
            parts.append(f"{self._success_label} {row['env/is_success']:.0%}")
        parts += [f"{name} {row[name]:.3f}" for name in ("val/loss", "start_eval/reward", "eval/reward") if name in row]
        pace = fmean(recent["perf/step_time"] for recent in rows[-_PACE_WINDOW:])
        parts.append("done" if is_last else f"at most {timedelta(seconds=round(pace * (steps - step)))} left")
        text = "  ".join(parts)
        if not stderr.is_terminal:
            log.info(f"{stage} step {step}/{steps}  {text}")
            return
        if stage not in self._tasks:
            self._tasks[stage] = self._bars.add_task(stage, text="")
        self._bars.update(self._tasks[stage], completed=step, total=step if is_last else steps, text=text, refresh=True)


def _is_paid(rows: Sequence[dict[str, Any]]) -> bool:
    """Distillation may have no reward, which is logged as 0."""
    return any(DIVERGENCE not in row or row["rollout/reward_max"] or row["rollout/reward_min"] for row in rows)


def print_table(columns: dict[str, dict[str, float]], env_id: str | None = None) -> None:
    """Metrics side by side, under the given headings."""
    table = Table("", *columns, box=None, pad_edge=False)
    for name in dict.fromkeys(name for column in columns.values() for name in column):
        values = [column.get(name) for column in columns.values()]
        metric = name.rpartition("/")[2]  # A set's name may come before it.
        if metric == "dropped_ratio" and not any(values):
            continue
        label = name.removesuffix(metric) + report_of(env_id).success_label if metric == "is_success" else name
        form = "{:.0%}" if metric == "is_success" else "{:.1%}" if metric.startswith("pass@") else "{:.3f}"
        table.add_row(label, *("" if value is None else form.format(value) for value in values))
    Console(highlight=False, markup=False).print(table)


def print_evaluation(metrics: dict[str, float], env_id: str | None = None) -> None:
    means = {name.removeprefix("eval/"): value for name, value in metrics.items() if name.startswith("eval/")}
    noise = {f"{name}/reward": value for name, value in metrics.items() if name.startswith("noise/")}
    errors = {name.removeprefix("noise/eval/"): value for name, value in noise.items()}
    print_table({"mean": means, "standard error": errors}, env_id)


def print_summary(rows: Sequence[dict[str, Any]], adapter: Path, video: Path | None, env_id: str | None = None) -> None:
    def under(prefix: str, row: dict[str, Any]) -> dict[str, float]:
        return {name.removeprefix(prefix): value for name, value in row.items() if name.startswith(prefix)}

    sft, dapo = ([row for row in rows if row["stage"] == stage] for stage in ("sft", "dapo"))
    columns = {"at the start": under("start_eval/", rows[0])} if rows else {}
    if sft:
        print(f"SFT loss went from {sft[0]['train/loss']:.3f} to {sft[-1]['train/loss']:.3f} in {len(sft)} steps")
        columns["after SFT"] = under("eval/", sft[-1])
    if dapo:
        first, last = ({"reward": row["rollout/raw_reward"]} | under("env/", row) for row in (dapo[0], dapo[-1]))
        if _is_paid(dapo):
            print(f"DAPO reward went from {first['reward']:.3f} to {last['reward']:.3f} in {len(dapo)} steps")
        else:
            first = last = {}
        if apart := [row[DIVERGENCE] for row in dapo if DIVERGENCE in row]:
            print(f"The divergence from the teacher went from {apart[0]:.3f} to {apart[-1]:.3f} nats a token")
        if idle := sum(row["rollout/kept_groups"] == 0 for row in dapo):
            print(f"{idle} of those steps made no update, as every group had a constant reward")
        if not any(columns.values()):
            columns["DAPO's first step"] = first
        evaluated = under("eval/", dapo[-1])
        columns["after DAPO" if evaluated else "DAPO's last step"] = evaluated or last
    if columns := {heading: column for heading, column in columns.items() if column}:
        print_table(columns, env_id)
    print(f"adapter: {adapter}")
    if video:
        print(f"replay of the best evaluation episode: {video}")
