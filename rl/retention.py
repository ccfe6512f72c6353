"""Which checkpoints are worth keeping, by the run's metrics."""

from collections.abc import Sequence

from rl.checkpoints import Checkpoint
from rl.guard import Row, is_healthy


def last_healthy(checkpoints: Sequence[Checkpoint], rows: Sequence[Row], is_final: bool = False) -> Checkpoint | None:
    """An adapter is judged by the episodes that it plays, so by the step after its own, unless it `is_final`."""
    health = {row["step"]: is_healthy(row) for row in rows if row["stage"] == "dapo"}

    def is_good(checkpoint: Checkpoint) -> bool:
        if checkpoint.stage == "sft" or checkpoint.step == 0:  # DAPO has nothing earlier to go back to.
            return True
        is_confirmed = health.get(checkpoint.step, True) and health.get(checkpoint.step + 1, is_final)
        return is_confirmed or checkpoint.is_marked_healthy

    return next(filter(is_good, reversed(checkpoints)), None)


def best(checkpoints: Sequence[Checkpoint], rows: Sequence[Row]) -> Checkpoint | None:
    """By evaluation. Of equals, the newest."""
    rewards = {(row["stage"], row["step"]): row["eval/reward"] for row in rows if "eval/reward" in row}
    evaluated = [one for one in reversed(checkpoints) if (one.stage, one.step) in rewards]
    return max(evaluated, key=lambda one: rewards[one.stage, one.step], default=None)


def dispensable(checkpoints: Sequence[Checkpoint], rows: Sequence[Row], keep: int, is_final: bool) -> list[Checkpoint]:
    """Of `checkpoints`, which are oldest first."""
    kept = best(checkpoints, rows), last_healthy(checkpoints, rows, is_final)
    return [checkpoint for checkpoint in checkpoints[:-keep] if checkpoint not in kept]
