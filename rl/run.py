"""A run's bookkeeping: which steps are left, what happens at the end of each, and what is saved if it stops."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from policy.errors import CheckFailed, Collapsed, InputError
from policy.seeds import derive_seed
from rl import guard
from rl.actors import RemoteTrainer, TrainerDown
from rl.checkpoints import Checkpoint
from rl.display import StepDisplay
from rl.evaluation import evaluation_metrics, film_best, play_evaluation
from rl.interruption import Interruption
from rl.run_folder import RunFolder
from rl.schema import Recipe, Stage
from rl.signs import Row, Sign
from rl.steps import CONFIRMED, has_ended_early, needs_confirmation, steps_left
from rl.tracking import Tracker
from rollout.agreement import likely_causes
from rollout.episodes import Episode, undropped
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
        tracker: Tracker,
        after_first_step: Callable[[], None] = lambda: None,
    ) -> None:
        self.folder, self._recipe, self._trainer, self._rollouts = folder, recipe, trainer, rollouts
        self._display, self._tracker, self._interruption = display, tracker, Interruption()
        self._after_first_step = after_first_step  # Of each stage, in this launch.
        self._timings: dict[str, float] = {}
        self._start_metrics: dict[str, float] = {}
        self._signs: list[Sign] = []  # Of the last step.
        self._is_between_updates = True  # The trainer is then as the last line of the metrics left it.
        self._saved_at = time.monotonic()

    def remaining_steps(self, stage: Stage) -> Iterator[int]:
        """A stage that begins here gets a fresh optimizer. The caller must `record` each step."""
        self._stage, self._is_stage_over = stage, False
        self._first_norm = self._trainer.adapter_norms()[1]
        for step in (steps := steps_left(self._recipe, self.folder, stage)):
            if step == 1:
                self._trainer.start_stage(self._recipe.stage(stage))
            if stage == "dapo" and self.folder.checkpoint is None and step == 1:
                self.folder.save_start(self._trainer.save)
                self._saved_at = time.monotonic()
            self._start_metrics = {} if self.folder.rows else self._evaluate_start()
            self._timings, self._step_start = {}, time.perf_counter()
            yield step
            if step == steps[0]:
                self._after_first_step()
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
    def updating(self) -> Iterator[None]:
        """From a step's first change to the adapter until it is recorded. An interruption waits for the end."""
        with self._interruption.put_off():
            self._is_between_updates = False
            yield

    @contextmanager
    def saved_if_cut_short(self) -> Iterator[None]:
        with self._interruption.listening():
            try:
                yield
            except Collapsed as error:
                to_best = any(sign.is_of_reward for sign in self._signs)
                report = f"{error}\n{_how_to_go_on(self.folder.go_back_to_healthy(to_best), to_best)}"
                self._tracker.alert("the collapse guard stopped the run", report, "ERROR")
                raise Collapsed(report) from None
            except TrainerDown:
                raise
            except (CheckFailed, InputError, KeyboardInterrupt):
                with suppress(TrainerDown):  # The signal, or the failure, may have reached it too.
                    if not self._interruption.is_urgent:
                        self._save_last_step()
                raise

    def save_if_no_engine_serves(self) -> None:
        """A restart can take hours, and then fail."""
        if self._rollouts and not self._rollouts.workers and self._unsaved_step():
            with self._interruption.put_off():
                self._save_last_step()

    def keep_episodes(self, step: int, episodes: Sequence[Episode]) -> None:
        self.folder.write_episodes(f"dapo-{step:06d}", episodes)
        if step == 1 or step % self._recipe.checkpoint.every == 0:
            self._tracker.show("rollout", episodes)

    def record(self, step: int, metrics: dict[str, float]) -> None:
        """Log the step. Any evaluation comes first, so that a checkpoint never lacks its line."""
        stage, steps, every = self._stage, self._recipe.stage(self._stage).steps, self._recipe.eval.every
        row: Row = {"stage": stage, "step": step, **metrics, **self._start_metrics, **self._timings}
        row["perf/step_time"] = time.perf_counter() - self._step_start
        self._is_stage_over = step == steps
        try:
            if stage == "dapo":
                self._judge(row)
            is_due = self._is_stage_over or (stage == "dapo" and every and step % every == 0)
            if is_due and self._rollouts and self._recipe.evaluates:
                start, name = time.perf_counter(), stage if self._is_stage_over else f"{stage}-{step:06d}"
                self._rollouts.publish(self._trainer, f"{stage}-{step}")
                fall = self._evaluate(self._rollouts, name, "eval", row)
                row["perf/eval_time"] = time.perf_counter() - start
                if fall:
                    self._act_on(row, [*self._signs, fall])
                # A run that looked finished goes on if its evaluation fell, and the next one decides.
                self._is_stage_over = step == steps or bool(has_ended_early(self._recipe, [*self.folder.rows, row]))
        except (CheckFailed, InputError):  # The step is worth its line even so.
            self._append(row)
            raise
        self._append(row)
        self._check_target_is_reported(row)
        unsaved_seconds = time.monotonic() - self._saved_at
        if self._is_stage_over or "eval/reward" in row or self._recipe.checkpoint.is_due(step, unsaved_seconds):
            self._save(stage, step)
        self.folder.prune(is_final=self._is_stage_over)
        self._display.show(
            [row for row in self.folder.rows[-100:] if row["stage"] == stage], steps, self._is_stage_over
        )

    def _append(self, row: Row) -> None:
        self.folder.append(row)
        self._is_between_updates = True
        self._tracker.send()

    def _unsaved_step(self) -> tuple[Stage, int] | None:
        saved, rows = self.folder.checkpoint, self.folder.rows
        last = (rows[-1]["stage"], rows[-1]["step"]) if rows and self._is_between_updates else None
        return None if saved and (saved.stage, saved.step) == last else last

    def _save(self, stage: Stage, step: int) -> None:
        self.folder.save_checkpoint(stage, step, self._trainer.save)
        self._saved_at = time.monotonic()  # From the end of the save, so that slow storage still leaves time to train.

    def _save_last_step(self) -> None:
        if unsaved := self._unsaved_step():
            self._save(*unsaved)
            self.folder.prune(is_final=False)
        if saved := self.folder.checkpoint:
            log.warning(f"the run is saved at {saved.stage} step {saved.step}")

    def _judge(self, row: Row) -> None:
        """Add the guard's counters to a DAPO step's line, and act on them."""
        step, before = row["step"], self.folder.rows
        if row["rollout/kept_groups"] == 0:
            log.warning(f"step {step} trained on nothing: no group had episodes with different rewards")
        for name, key in (("over_budget", "trainer.token_budget"), ("capped", "rollout.max_episode_tokens")):
            if share := row[f"rollout/{name}_ratio"]:
                log.warning(f"step {step}: {share:.0%} of episodes were ended early, at {key}")
        assert self._rollouts
        max_gap, causes = self._rollouts.gap_limit(self._trainer), likely_causes(self._recipe.rollout)
        self._act_on(row, guard.judge(row, self.folder.histories(), self._first_norm, max_gap, causes))
        if row[guard.SOLVED_STEPS] == 1:
            log.info(f"step {step}: the task looks learnt, as no group has different rewards any more")
        if needs_confirmation(self._recipe, [*before, row]):
            row |= self._confirmation(step)
        self._is_stage_over |= has_ended_early(self._recipe, [*before, row]) is not None

    def _check_target_is_reported(self, row: Row) -> None:
        if not (row["stage"] == "dapo" and self._recipe.dapo and (target := self._recipe.dapo.target)):
            return
        comes_later = target.metric.startswith("eval/") and self._recipe.eval.every and "eval/reward" not in row
        if target.metric not in row and not comes_later:
            log.warning(f"dapo.target.metric is {target.metric}, which this step did not report: see metrics.jsonl")

    def _confirmation(self, step: int) -> dict[str, float]:
        """The target's metric for the newest adapter. Stopping by the evaluation's episodes would flatter them."""
        dapo = self._recipe.dapo
        assert dapo and dapo.target and self._rollouts
        one_round, metric = dapo.model_copy(update={"dynamic_sampling": False}), dapo.target.metric
        metrics = self._rollouts.collect(one_round, derive_seed(self._recipe.seed, "target"), step).metrics()
        if metric not in metrics:
            return {}
        log.info(
            f"step {step}: older adapters have reached dapo.target, and the newest has {metric} {metrics[metric]:.3g}"
        )
        return {CONFIRMED + metric: metrics[metric]}

    def _act_on(self, row: Row, signs: list[Sign]) -> None:
        """Warn of each sign when it appears, and stop the run if they have lasted."""
        known, self._signs = {sign.title for sign in self._signs}, signs
        for sign in (sign for sign in signs if sign.title not in known):
            text = f"step {row['step']}: {sign.finding}" + (f". If it lasts: {sign.advice}" if sign.is_serious else "")
            log.warning(text)
            self._tracker.alert(sign.title, text)
        if (patience := self._recipe.guard.patience) and row[guard.UNHEALTHY_STEPS] >= patience:
            raise Collapsed(guard.diagnosis(signs, row[guard.UNHEALTHY_STEPS]))

    def _evaluate_start(self) -> dict[str, float]:
        if not (self._rollouts and self._recipe.evaluates and self._recipe.eval.at_start):
            return {}
        self._rollouts.publish(self._trainer, self.adapter_name)
        metrics: Row = {}
        self._evaluate(self._rollouts, "start", "start_eval", metrics)
        if self._stage == "sft":
            self._rollouts.make_room()
        return metrics

    def _evaluate(self, rollouts: Rollouts, name: str, section: str, row: Row) -> Sign | None:
        """`name` is that of its files, and `section` that of its metrics, which `row` gets."""
        episodes = play_evaluation(rollouts, self._recipe.eval.episodes, self._recipe.seed)
        self.folder.write_episodes(f"{name}-eval", episodes)
        (video := self.folder.video_path(name)).unlink(missing_ok=True)
        if rollouts.can_film():
            try:
                film_best(rollouts, episodes, video)
            except Exception as error:  # A picture is not worth the steps since the last checkpoint.
                log.warning(f"there is no {video.name}, as the environment did not render: {error}")
        self._tracker.show(section, episodes, video if video.exists() else None)
        row |= evaluation_metrics(episodes, section)
        rewards = [episode.reward for episode in undropped(episodes)]
        return guard.judge_evaluation(row, self.folder.comparable_rows(), rewards, section)


def _how_to_go_on(healthy: Checkpoint | None, is_best: bool) -> str:
    if healthy is None:
        return "No checkpoint is known to be healthy."
    which = "best" if is_best else "last healthy"
    text = f"The {which} checkpoint is {healthy.folder}. Change the recipe, and the run goes on from there"
    return text + ("." if healthy.stage == "sft" else ". More SFT, or another warm start, needs a new run_dir.")
