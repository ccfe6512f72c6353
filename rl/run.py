"""The parts that the loop works with, put together for one launch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

from nibble.core.errors import Collapsed
from nibble.rl.evaluation import Evaluator
from nibble.rl.recipe.schema import Recipe, Stage
from nibble.rl.steps import Ending, steps_left
from nibble.rl.store.checkpointer import Checkpointer
from nibble.rl.store.checkpoints import Checkpoint
from nibble.rl.store.run_folder import RunFolder
from nibble.rl.watch.alarms import Guard
from nibble.rl.watch.display import StepDisplay
from nibble.rl.watch.journal import Journal
from nibble.rl.watch.tracking import Tracker
from nibble.rollout.fleet.agreement import likely_causes
from nibble.rollout.fleet.interface import AdapterSource
from nibble.rollout.fleet.rollouts import Rollouts
from nibble.rollout.fleet.teacher import TeacherEngines
from nibble.trainer.interface import TrainerApi


class SyncingTrainer(TrainerApi, AdapterSource, Protocol):
    """A trainer whose adapter the engines can fetch."""


class Run:
    def __init__(
        self,
        recipe: Recipe,
        folder: RunFolder,
        trainer: SyncingTrainer,
        rollouts: Rollouts | None,
        display: StepDisplay,
        tracker: Tracker,
        after_first_step: Callable[[], None] = lambda: None,
        teacher: TeacherEngines | None = None,
    ) -> None:
        self._recipe, self._folder, self._trainer, self._rollouts = recipe, folder, trainer, rollouts
        self._tracker, self.teacher = tracker, teacher
        self.journal = Journal(folder, tracker, display, recipe.checkpoint.every, after_first_step)
        self.checkpoints = Checkpointer(folder, lambda draft: trainer.save(draft), recipe.checkpoint)
        self.guard = Guard(folder, tracker, recipe.guard.patience, likely_causes(recipe.rollout), recipe.teacher)
        self.ending = Ending(folder, recipe.dapo, recipe.guard.patience, recipe.eval.every, recipe.seed)
        self.evaluator: Evaluator | None = None
        if rollouts and recipe.evaluates:
            self.evaluator = Evaluator(rollouts, trainer, folder, tracker, recipe.eval, recipe.seed)

    def steps(self, stage: Stage) -> Iterator[int]:
        """Those that are left. A stage that begins here gets a new optimizer."""
        self.guard.first_norm = self._trainer.adapter_norms()["adapter/b_norm"]
        for count, step in enumerate(steps_left(self._recipe, self._folder, stage)):
            if step == 1:
                self._trainer.start_stage(self._recipe.stage(stage))
            if step == 1 and stage == "dapo" and self._folder.checkpoint is None:
                self.checkpoints.save_start()
            if count == 0 and stage == "dapo" and self._recipe.dapo and self._recipe.dapo.kl:
                self._trainer.hold_reference(self._folder.reference_adapter())
            if count == 0 and stage == "dapo" and (own := self._recipe.teacher) and own.adapter and not own.base:
                self._trainer.hold_teacher(Path(own.adapter))
            self.journal.begin_step(self.evaluator.at_start(stage) if self.evaluator and not self._folder.rows else {})
            yield step

    def save_if_no_engine_serves(self) -> None:
        """A restart can take hours, and then fail."""
        if self._rollouts and not self._rollouts.workers:
            self.checkpoints.save_now()

    @contextmanager
    def saved_if_cut_short(self) -> Iterator[None]:
        """After a collapse, the run is taken back to a healthy checkpoint instead."""
        with self.checkpoints.saving_if_cut_short():
            try:
                yield
            except Collapsed as error:
                to_best = any(sign.is_of_reward for sign in self.guard.signs)
                report = f"{error}\n{_how_to_go_on(self._folder.go_back_to_healthy(to_best), to_best)}"
                self._tracker.alert("the collapse guard stopped the run", report, "ERROR")
                raise Collapsed(report) from None


def _how_to_go_on(healthy: Checkpoint | None, is_best: bool) -> str:
    if healthy is None:
        return "No checkpoint is known to be healthy."
    which = "best" if is_best else "last healthy"
    text = f"The {which} checkpoint is {healthy.folder}. Change the recipe, and the run goes on from there"
    return text + ("." if healthy.stage == "sft" else ". More SFT, or another warm start, needs a new run_dir.")
