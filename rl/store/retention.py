"""Which checkpoints are worth keeping, by the run's metrics."""

from collections.abc import Sequence
from math import isclose
from statistics import fmean

from nibble.rl.store.checkpoints import Checkpoint, progress_key
from nibble.rl.watch.cut_steps import with_cuts_charged
from nibble.rl.watch.guard import healthy_rows
from nibble.rl.watch.reward_curve import FALL_STEPS, REWARD
from nibble.rl.watch.signs import Row

_RECOVERY_STEPS = 5
"""A collapsed policy samples a stray token now and then, and such a step shows no sign."""
_STEPS_AROUND = 5
"""On each side of a checkpoint, the steps whose rewards are taken for its own."""


def last_healthy(checkpoints: Sequence[Checkpoint], rows: Sequence[Row], is_final: bool = False) -> Checkpoint | None:
    return next(reversed(_healthy(checkpoints, rows, is_final)), None)


def _healthy(checkpoints: Sequence[Checkpoint], rows: Sequence[Row], is_final: bool = False) -> list[Checkpoint]:
    """An adapter is judged by the episodes that it plays, so by a later step than its own, unless it `is_final`."""
    rows = [row for row in rows if row["stage"] == "dapo"]
    health = {row["step"]: False for row in rows} | {row["step"]: True for row in healthy_rows(rows)}

    def is_good(checkpoint: Checkpoint) -> bool:
        if checkpoint.stage == "sft" or checkpoint.step == 0:  # DAPO has nothing earlier to go back to.
            return True
        recent = range(checkpoint.step + 1 - _RECOVERY_STEPS, checkpoint.step + 1)
        later = range(checkpoint.step + 1, _step_that_plays(checkpoint, rows) + 1)
        was_healthy = all(health.get(step, True) for step in recent)
        is_confirmed = was_healthy and all(health.get(step, is_final) for step in later)
        return is_confirmed or checkpoint.is_marked_healthy

    return list(filter(is_good, checkpoints))


def _step_that_plays(checkpoint: Checkpoint, rows: Sequence[Row]) -> int:
    """With overlap, the next step's episodes came from the adapter before."""
    following = (row for row in reversed(rows) if (row["stage"], row["step"]) == ("dapo", checkpoint.step + 1))
    return checkpoint.step + 1 + next(following, {}).get("rollout/version_lag", 0)


def best(checkpoints: Sequence[Checkpoint], rows: Sequence[Row]) -> Checkpoint | None:
    """By the evaluations of healthy steps, unless the best by training reward is newer than all of those."""
    evaluated = [row for row in healthy_rows(rows) if "eval/reward" in row]
    trained = best_trained(checkpoints, rows)
    keys = (progress_key(row["stage"], row["step"]) for row in evaluated)
    if trained and all(key < progress_key(trained.stage, trained.step) for key in keys):
        return trained
    return best_evaluated(checkpoints, evaluated) or trained


def best_trained(checkpoints: Sequence[Checkpoint], rows: Sequence[Row]) -> Checkpoint | None:
    """Of the healthy ones, by the rewards of the steps around each. Of equals, the newest."""
    rewards = {row["step"]: row[REWARD] for row in with_cuts_charged(rows) if REWARD in row}
    # A checkpoint may have been marked healthy before the fall showed.
    unhealthy = rewards.keys() - {row["step"] for row in healthy_rows(rows) if REWARD in row}
    candidates = _healthy(checkpoints, rows)
    scores = {}
    for one in reversed(candidates[max(sum(one.stage == "sft" for one in candidates) - 1, 0) :]):
        step = one.step if one.stage == "dapo" else 0
        around = range(step + 1 - _STEPS_AROUND, step + 1 + _STEPS_AROUND)
        known = [rewards[near] for near in around if near in rewards]
        if known and not (step and _step_that_plays(one, rows) in unhealthy):
            scores[one] = fmean(known)
    return _first_of_the_best(scores)


def best_evaluated(checkpoints: Sequence[Checkpoint], rows: Sequence[Row]) -> Checkpoint | None:
    """Of equals, the newest."""
    rewards = {
        (row["stage"], row["step"]): row["eval/reward"] for row in with_cuts_charged(rows) if "eval/reward" in row
    }
    evaluated = [one for one in reversed(checkpoints) if (one.stage, one.step) in rewards]
    return _first_of_the_best({one: rewards[one.stage, one.step] for one in evaluated})


def _first_of_the_best(scores: dict[Checkpoint, float]) -> Checkpoint | None:
    """Equal means of different rewards can differ by rounding."""
    top = max(scores.values(), default=0.0)
    return next((one for one, score in scores.items() if isclose(score, top, rel_tol=1e-12)), None)


def dispensable(
    checkpoints: Sequence[Checkpoint], histories: Sequence[Sequence[Row]], keep: int, is_final: bool
) -> list[Checkpoint]:
    """Of `checkpoints`, which are oldest first. Rewards can be compared only within one history."""
    rows = [row for history in histories for row in history]
    kept = [last_healthy(checkpoints, rows, is_final), best(checkpoints, histories[-1])]
    kept.append(best_trained(checkpoints, histories[-1]))
    kept += [best_evaluated(checkpoints, history) or best_trained(checkpoints, history) for history in histories]
    if rows and not is_final:
        # A fall that has not shown yet can have spoilt the newer ones.
        settled = [
            one for one in checkpoints if one.stage == "sft" or one.step <= max(rows[-1]["step"] - FALL_STEPS, 0)
        ]
        kept.append(best_trained(settled, histories[-1]))
        # These may yet turn out to be the last healthy one.
        kept += [one for one in checkpoints if one.stage == "dapo" and _step_that_plays(one, rows) > rows[-1]["step"]]
    return [checkpoint for checkpoint in checkpoints[:-keep] if checkpoint not in kept]
