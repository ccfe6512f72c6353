"""Where a run's time went."""

import math
from dataclasses import dataclass

from nibble.rl.recipe.schema import STAGES, Stage
from nibble.rl.report.curves import is_drawable
from nibble.rl.report.stored_run import StoredRun

# From Paul Tol's muted scheme, which is safe in colour blindness. The runs' own colours would be taken for runs.
_COLOURS = ("#332288", "#ddcc77", "#882255", "#88ccee", "#117733", "#bbbbbb")


@dataclass(frozen=True)
class Part:
    name: str
    colour: str
    seconds: float
    share: float


def time_parts(run: StoredRun) -> list[Part]:
    """Those that took any time. A part has the same colour in every run."""

    def total(name: str, *stages: Stage) -> float:
        values = (value for stage in stages for _, value in run.points(stage, f"perf/{name}_time"))
        return math.fsum(value for value in values if is_drawable(value))

    dapo = {
        "rollouts": total("rollout", "dapo"),
        "DAPO updates": total("actor_train", "dapo") + total("teacher", "dapo"),
        "sync": total("sync", "dapo"),
    }
    seconds = {
        "SFT": total("step", "sft"),
        **dapo,
        "evaluation": total("eval", *STAGES),
        "the rest of DAPO's steps": total("step", "dapo") - sum(dapo.values()),
    }
    whole = sum(value for value in seconds.values() if value > 0)
    return [
        Part(name, colour, value, value / whole)
        for (name, value), colour in zip(seconds.items(), _COLOURS, strict=True)
        if value > 0
    ]


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.2g} s" if 0.01 < seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
