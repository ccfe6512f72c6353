"""The table of figures: for each recipe, the mean over its seeds and their range."""

from collections.abc import Callable, Mapping, Sequence
from statistics import fmean

from nibble.rl.recipe.schema import GuardSettings, Stage
from nibble.rl.report.stored_run import StoredRun
from nibble.rl.watch.guard import UNHEALTHY_STEPS

_LAST_STEPS: dict[Stage, int] = {"sft": 50, "dapo": 5}


def _final(stage: Stage, metric: str) -> Callable[[StoredRun], list[float]]:
    return lambda run: [value for _, value in run.points(stage, metric)[-_LAST_STEPS[stage] :]]


_COLUMNS = {
    "SFT loss": (_final("sft", "train/loss"), ".4f"),
    "reward": (_final("dapo", "rollout/raw_reward"), ".2f"),
    "flag rate": (_final("dapo", "env/is_success"), ".0%"),
    "log-probability": (_final("dapo", "rollout/log_probs"), ".3f"),
    "constant groups": (_final("dapo", "rollout/constant_groups"), ".0%"),
}


def table(runs_by_recipe: Mapping[str, Sequence[StoredRun]]) -> str:
    lines = []
    for name, runs in runs_by_recipe.items():
        cells = [
            spread([fmean(last) for last in map(values, runs) if last], form) for values, form in _COLUMNS.values()
        ]
        lines.append([f"`{name}`", *cells, f"{sum(map(_would_be_stopped, runs))} of {len(runs)}"])
    return markdown(["recipe", *_COLUMNS, "the guard would stop"], lines)


def markdown(heads: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(line)} |" for line in (heads, ["---"] * len(heads), *lines))


def spread(values: Sequence[float], form: str) -> str:
    if len(values) == 1:
        return f"{values[0]:{form}}"
    return f"{fmean(values):{form}} ({min(values):{form}} to {max(values):{form}})" if values else ""


def _would_be_stopped(run: StoredRun) -> bool:
    return any(steps >= (GuardSettings().patience or 0) for _, steps in run.points("dapo", UNHEALTHY_STEPS))
