"""A run's bookkeeping: which steps are left, and what happens at the end of each."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rl.actors import RemoteTrainer
from rl.display import StepDisplay
from rl.evaluation import evaluation_metrics, film_best, play_evaluation
from rl.run_folder import Row, RunFolder
from rl.schema import Recipe, Stage
from rl.steps import has_reached_target, steps_left
from rollout.engine import EngineDown
from rollout.rollouts import Rollouts

log = logging.getLogger("nibble")


class Run:
    def __init__(
        self,
        recipe: Recipe,
        folder: RunFolder,
        trainer: RemoteTrainer,
        rollouts: Rollouts | None,
        display: StepDisplay,
        track: Callable[[Row], None],
    ) -> None:
        self.folder, self._recipe, self._trainer, self._rollouts = folder, recipe, trainer, rollouts
        self._display, self._track = display, track
        self._timings: dict[str, float] = {}

    def remaining_steps(self, stage: Stage) -> Iterator[int]:
        """A stage that begins here gets a fresh optimizer. The caller must `record` each step."""
        self._stage, self._is_stage_over = stage, False
        for step in steps_left(self._recipe, self.folder, stage):
            if step == 1:
                self._trainer.start_stage(self._recipe.stage(stage))
            self._timings, self._step_start = {}, time.perf_counter()
            yield step
            if self._is_stage_over:
                return

    @property
    def adapter_name(self) -> str:
        """Of the adapter as the last recorded step left it."""
        return "{stage}-{step}".format(**self.folder.rows[-1]) if self.folder.rows else "initial"

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        key = f"perf/{name}_time"
        self._timings[key] = self._timings.get(key, 0.0) + time.perf_counter() - start

    @contextmanager
    def saved_if_engines_are_lost(self) -> Iterator[None]:
        """Their loss shows only when episodes are needed, and the trainer is then as the last recorded step left it."""
        try:
            yield
        except EngineDown as error:
            if not self.folder.rows:
                raise
            stage, step = self.folder.rows[-1]["stage"], self.folder.rows[-1]["step"]
            if not (saved := self.folder.checkpoint) or (saved.stage, saved.step) != (stage, step):
                self.folder.save_checkpoint(stage, step, self._trainer.save)
            raise EngineDown(
                f"{error}\nThe run is saved at {stage} step {step}, and the same command goes on"
            ) from None

    def record(self, step: int, metrics: dict[str, float]) -> None:
        """Log the step. The last of a stage is evaluated first, so that a checkpoint never lacks its line."""
        stage, steps = self._stage, self._recipe.stage(self._stage).steps
        row: Row = {"stage": stage, "step": step, **metrics, **self._timings}
        row["perf/step_time"] = time.perf_counter() - self._step_start
        if row.get("rollout/kept_groups") == 0:
            log.warning(f"step {step} trained on nothing: in every group, all episodes had the same reward")
        if share := row.get("rollout/over_budget_ratio"):
            log.warning(f"step {step}: {share:.0%} of episodes were ended early, at trainer.token_budget")
        self._is_stage_over = self._reaches_target(row) or step == steps
        if self._is_stage_over and self._rollouts and self._recipe.evaluates:
            self._rollouts.publish(self._trainer, f"{stage}-{step}")
            try:
                row |= self._evaluate(self._rollouts)
            except EngineDown:  # The step is worth saving without its evaluation.
                self.folder.append(row)
                self._track(row)
                raise
        self.folder.append(row)
        self._track(row)
        if self._is_stage_over or step % self._recipe.checkpoint.every == 0:
            self.folder.save_checkpoint(stage, step, self._trainer.save)
        self._display.show(
            [row for row in self.folder.rows[-100:] if row["stage"] == stage], steps, self._is_stage_over
        )

    def _reaches_target(self, row: Row) -> bool:
        target = self._recipe.dapo.target if self._recipe.dapo and self._stage == "dapo" else None
        if target and target.metric not in row:
            log.warning(f"dapo.target.metric is {target.metric}, which this step did not report: see metrics.jsonl")
        return has_reached_target(self._recipe, [*self.folder.rows, row])

    def _evaluate(self, rollouts: Rollouts) -> dict[str, float]:
        episodes = play_evaluation(rollouts, self._recipe.eval.episodes, self._recipe.seed)
        self.folder.write_episodes(f"{self._stage}-eval", episodes)
        if rollouts.can_film():
            video = self.folder.video_path(self._stage)
            video.unlink(missing_ok=True)
            try:
                film_best(rollouts, episodes, video)
            except Exception as error:  # A picture is not worth the steps since the last checkpoint.
                log.warning(f"there is no {video.name}, as the environment did not render: {error}")
        return evaluation_metrics(episodes)
