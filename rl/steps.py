"""Which steps a run still has to take."""

import math
import re
from statistics import fmean

from nibble.core.errors import InputError
from nibble.core.progress import log
from nibble.core.seeds import derive_seed
from nibble.rl.recipe.schema import DapoSettings, Recipe, Stage, TargetSettings
from nibble.rl.store.run_folder import RunFolder
from nibble.rl.watch.cut_steps import with_cuts_charged
from nibble.rl.watch.guard import SOLVED_STEPS
from nibble.rl.watch.reward_curve import REWARD
from nibble.rl.watch.signs import Row
from nibble.rollout.fleet.rollouts import Rollouts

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
    """Why a stored run needs no more DAPO steps. One that had nothing left to learn goes on with another task."""
    target = recipe.dapo.target if recipe.dapo else None
    has_a_new_task = not folder.comparable_rows()
    if has_a_new_task and not _has_reached_target(target, folder.rows):
        return None
    return _early_end(target, recipe.guard.patience, folder.rows)


class Ending:
    """Whether a DAPO step is the last. Its `row` is not yet among the folder's."""

    def __init__(
        self, folder: RunFolder, dapo: DapoSettings | None, patience: int | None, eval_every: int | None, seed: int
    ) -> None:
        self._folder, self._dapo, self._patience = folder, dapo or DapoSettings(), patience
        self._eval_every, self._seed = eval_every, seed

    def is_last(self, row: Row) -> bool:
        rows = [*self._folder.rows, row]
        return row["step"] == self._dapo.steps or bool(_early_end(self._dapo.target, self._patience, rows))

    def confirm_target(self, row: Row, rollouts: Rollouts) -> None:
        """Adds the target's metric for the newest adapter. Stopping by the evaluation's episodes would flatter them."""
        if not ((target := self._dapo.target) and _needs_confirmation(target, [*self._folder.rows, row])):
            return
        one_round, name, step = self._dapo.changed(dynamic_sampling=False), target.metric, row["step"]
        if name in (metrics := rollouts.collect(one_round, derive_seed(self._seed, "target"), step).metrics()):
            log.info(
                f"step {step}: older adapters have reached dapo.target, and the newest has {name} {metrics[name]:.3g}"
            )
            row[CONFIRMED + name] = metrics[name]

    def check_target_is_reported(self, row: Row) -> None:
        if (target := self._dapo.target) and target.metric not in row:
            comes_later = target.metric.startswith("eval/") and self._eval_every and "eval/reward" not in row
            if not comes_later:
                log.warning(f"dapo.target.metric is {target.metric}, which this step did not report: see metrics.jsonl")


def _early_end(target: TargetSettings | None, patience: int | None, rows: list[Row]) -> str | None:
    if _has_reached_target(target, rows):
        return "DAPO has reached dapo.target: set dapo.target=null to train past it"
    if patience and rows and (steps := rows[-1].get(SOLVED_STEPS, 0)) >= patience:
        why = (
            f"the task is solved, as every episode succeeded for {steps} steps"
            if rows[-1].get("env/is_success") == 1
            else f"DAPO is finished: the reward rose to {rows[-1][REWARD]:.3g}, "
            f"and for {steps} steps hardly any group has had different rewards to learn from"
        )
        return f"{why}: give it other tasks, or set guard.patience=null, to go on"
    return None


def _needs_confirmation(target: TargetSettings, rows: list[Row]) -> bool:
    """With overlap, two updates follow the adapter that played the last step's episodes, and may undo what it did."""
    is_played = target.metric.startswith(("env/", "rollout/raw_reward"))
    return is_played and _mean_reaches(target, rows) and bool(rows[-1].get("rollout/version_lag"))


def _has_reached_target(target: TargetSettings | None, rows: list[Row]) -> bool:
    if not (target and _mean_reaches(target, rows)):
        return False
    return not _needs_confirmation(target, rows) or rows[-1].get(CONFIRMED + target.metric, -math.inf) >= target.value


def _mean_reaches(target: TargetSettings, rows: list[Row]) -> bool:
    of_a_set = re.fullmatch(r"eval/(.+)/reward", target.metric)
    rows = with_cuts_charged(rows, of_a_set[1] if of_a_set else "")
    if target.metric.startswith("eval/") and rows and target.metric in rows[-1]:
        rows = [row for row in rows if target.metric in row]
    values = [row[target.metric] for row in rows[-target.steps :] if row["stage"] == "dapo" and target.metric in row]
    return len(values) == target.steps and fmean(values) >= target.value
