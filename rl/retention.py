"""Which checkpoints are worth keeping, by the run's metrics."""

from collections.abc import Sequence

from rl.checkpoints import Checkpoint
from rl.guard import Row, is_healthy

_RECOVERY_STEPS = 5
"""A collapsed policy samples a stray token now and then, and such a step shows no sign."""


def last_healthy(checkpoints: Sequence[Checkpoint], rows: Sequence[Row], is_final: bool = False) -> Checkpoint | None:
    """An adapter is judged by the episodes that it plays, so by a later step than its own, unless it `is_final`."""
    health = {row["step"]: is_healthy(row) for row in rows if row["stage"] == "dapo"}

    def is_good(checkpoint: Checkpoint) -> bool:
        if checkpoint.stage == "sft" or checkpoint.step == 0:  # DAPO has nothing earlier to go back to.
            return True
        recent = range(checkpoint.step + 1 - _RECOVERY_STEPS, checkpoint.step + 1)
        later = range(checkpoint.step + 1, _step_that_plays(checkpoint, rows) + 1)
        was_healthy = all(health.get(step, True) for step in recent)
        is_confirmed = was_healthy and all(health.get(step, is_final) for step in later)
        return is_confirmed or checkpoint.is_marked_healthy

    return next(filter(is_good, reversed(checkpoints)), None)


def _step_that_plays(checkpoint: Checkpoint, rows: Sequence[Row]) -> int:
    """With overlap, the next step's episodes came from the adapter before."""
    following = (row for row in reversed(rows) if (row["stage"], row["step"]) == ("dapo", checkpoint.step + 1))
    return checkpoint.step + 1 + next(following, {}).get("rollout/version_lag", 0)


def best(checkpoints: Sequence[Checkpoint], rows: Sequence[Row]) -> Checkpoint | None:
    """By evaluation. Of equals, the newest."""
    rewards = {(row["stage"], row["step"]): row["eval/reward"] for row in rows if "eval/reward" in row}
    evaluated = [one for one in reversed(checkpoints) if (one.stage, one.step) in rewards]
    return max(evaluated, key=lambda one: rewards[one.stage, one.step], default=None)


def dispensable(
    checkpoints: Sequence[Checkpoint], stretches: Sequence[Sequence[Row]], keep: int, is_final: bool
) -> list[Checkpoint]:
    """Of `checkpoints`, which are oldest first. Evaluations can be compared only within a stretch of the metrics."""
    rows = [row for stretch in stretches for row in stretch]
    kept = [last_healthy(checkpoints, rows, is_final), *(best(checkpoints, stretch) for stretch in stretches)]
    if rows and not is_final:  # These may yet turn out to be the last healthy one.
        kept += [one for one in checkpoints if one.stage == "dapo" and _step_that_plays(one, rows) > rows[-1]["step"]]
    return [checkpoint for checkpoint in checkpoints[:-keep] if checkpoint not in kept]
