"""Which steps a run still has to take."""

import math

from policy.errors import InputError
from rl.guard import SOLVED_STEPS
from rl.reward_curve import REWARD
from rl.run_folder import RunFolder
from rl.schema import Recipe, Stage, TargetSettings
from rl.signs import Row
from rollout.episodes import mean

CONFIRMED = "target/"
"""Before the target's metric, it names that metric for the newest adapter."""


def steps_left(recipe: Recipe, folder: RunFolder, stage: Stage) -> range:
    steps, checkpoint = recipe.stage(stage).steps, folder.checkpoint
    if checkpoint is None or (checkpoint.stage, stage) == ("sft", "dapo"):
        return range(1, steps + 1)
    if checkpoint.stage == stage:
        return range(0) if why_it_is_over(recipe, folder) else range(checkpoint.step + 1, steps + 1)
    done = max((row["step"] for row in folder.rows if row["stage"] == "sft"), default=0)
    if steps > done:
        raise InputError(
            f"sft.steps is {steps}, but {folder.path} went on to DAPO after {done}: "
            f"set sft.steps={done}, or choose a new run_dir"
        )
    return range(0)


def why_it_is_over(recipe: Recipe, folder: RunFolder) -> str | None:
    """`has_ended_early`, for a stored run. One that had nothing left to learn goes on when it is given another task."""
    if not _has_reached_target(recipe, folder.rows) and folder.has_a_new_task():
        return None
    return has_ended_early(recipe, folder.rows)


def has_ended_early(recipe: Recipe, rows: list[Row]) -> str | None:
    """Why DAPO needs no more steps, if that is so."""
    if _has_reached_target(recipe, rows):
        return "DAPO has reached dapo.target: set dapo.target=null to train past it"
    if (patience := recipe.guard.patience) and rows and (steps := rows[-1].get(SOLVED_STEPS, 0)) >= patience:
        why = (
            f"the task is solved, as every episode succeeded for {steps} steps"
            if rows[-1].get("env/is_success") == 1
            else f"DAPO is finished: the reward rose to {rows[-1][REWARD]:.3g}, "
            f"and for {steps} steps hardly any group has had different rewards to learn from"
        )
        return f"{why}: give it other tasks, or set guard.patience=null, to go on"
    return None


def needs_confirmation(recipe: Recipe, rows: list[Row]) -> bool:
    """With overlap, two updates follow the adapter that played the last step's episodes, and may undo what it did."""
    if not (recipe.dapo and (target := recipe.dapo.target) and _mean_reaches(target, rows)):
        return False
    return bool(rows[-1].get("rollout/version_lag")) and target.metric.startswith(("env/", "rollout/raw_reward"))


def _has_reached_target(recipe: Recipe, rows: list[Row]) -> bool:
    if not (recipe.dapo and (target := recipe.dapo.target) and _mean_reaches(target, rows)):
        return False
    return not needs_confirmation(recipe, rows) or rows[-1].get(CONFIRMED + target.metric, -math.inf) >= target.value


def _mean_reaches(target: TargetSettings, rows: list[Row]) -> bool:
    if target.metric.startswith("eval/") and rows and target.metric in rows[-1]:
        rows = [row for row in rows if target.metric in row]
    values = [row[target.metric] for row in rows[-target.steps :] if row["stage"] == "dapo" and target.metric in row]
    return len(values) == target.steps and mean(values) >= target.value
