"""Measuring a policy on episodes that it is not trained on."""

import random
import time
from collections.abc import Sequence
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

from nibble.core.progress import log
from nibble.core.seeds import derive_seed
from nibble.rl.eval_metrics import metrics_of_sets, section_of, task_rewards
from nibble.rl.recipe.schema import EvalSettings, Stage
from nibble.rl.store.run_folder import RunFolder
from nibble.rl.watch.signs import Row
from nibble.rl.watch.tracking import Tracker
from nibble.rollout.fleet.rollouts import Rollouts
from nibble.rollout.play.episodes import Episode, EpisodeSeeds, unfailed
from nibble.rollout.play.groups import ENV_SEED_LIMIT


class Evaluator:
    """A run's evaluations, with their episodes and films."""

    def __init__(
        self, rollouts: Rollouts, trainer: Any, folder: RunFolder, tracker: Tracker, settings: EvalSettings, seed: int
    ) -> None:
        self._rollouts, self._trainer, self._folder, self._tracker = rollouts, trainer, folder, tracker
        self._settings, self._seed = settings, seed

    def is_due(self, step: int) -> bool:
        return bool(self._settings.every and step % self._settings.every == 0)

    def at_start(self, stage: Stage) -> dict[str, float]:
        metrics: dict[str, float] = {}
        if self._settings.at_start:
            self._play("initial", "start", "start_eval", metrics)
            if stage == "sft":
                self._rollouts.make_room()
        return metrics

    def run(self, row: Row, is_last: bool) -> list[float]:
        """Adds its metrics to a step's `row`. Returns the mean reward of each task behind `eval/reward`."""
        start, stage, step = time.perf_counter(), row["stage"], row["step"]
        rewards = self._play(f"{stage}-{step}", stage if is_last else f"{stage}-{step:06d}", "eval", row)
        row["perf/eval_time"] = time.perf_counter() - start
        return rewards

    def _play(self, adapter: str, name: str, section: str, row: Row) -> list[float]:
        """`name` is that of its files, and `section` that of its metrics."""
        self._rollouts.publish(self._trainer, adapter)
        played = play_evaluation(self._rollouts, self._settings, self._seed)
        self._folder.write_episodes(f"{name}-eval", list(chain(*played.values())))
        (video := self._folder.video_path(name)).unlink(missing_ok=True)
        if self._rollouts.traits(filmed := next(iter(played))).can_film:
            try:
                film_best(self._rollouts, played[filmed], video)
            except Exception as error:  # A picture is not worth the steps since the last checkpoint.
                log.warning(f"there is no {video.name}, as the environment did not render: {error}")
        for own, episodes in played.items():
            self._tracker.show(section_of(own, section), episodes, video if own == filmed and video.exists() else None)
        row |= metrics_of_sets(played, self._settings.samples, section)
        return [reward for own in ([""] if "" in played else played) for reward in task_rewards(played[own])]


def play_evaluation(rollouts: Rollouts, settings: EvalSettings, seed: int) -> dict[str, list[Episode]]:
    """The episodes of each set, with a task's samples side by side.

    Every evaluation of a run uses the same seeds, so that two of them differ only by the policy.
    """
    played = {}
    for name in settings.args_by_set:
        count, task_count = settings.episodes, rollouts.traits(name).task_count
        if settings.sets and task_count:  # One number serves sets of all sizes.
            count = min(count, task_count)
        seeds = [
            EpisodeSeeds(
                task,
                derive_seed(seed, "eval", n, sample),
                is_evaluation=True,
                eval_set=name,
                temperature=settings.temperature,
            )
            for n, task in enumerate(task_seeds(count, seed, task_count))
            for sample in range(settings.samples)
        ]
        played[name] = rollouts.play(seeds, f"the evaluation of {name}" if name else "evaluation")
    return played


def task_seeds(episodes: int, seed: int, task_count: int | None) -> Sequence[int]:
    """Consecutive, so an environment that takes its task by the seed's remainder plays each in turn.

    If it says that it has more tasks than that, one is drawn from each stretch of them, as files are often sorted.
    """
    if task_count and episodes < task_count:
        draw = random.Random(derive_seed(seed, "eval"))
        bounds = [n * task_count // episodes for n in range(episodes + 1)]
        return [draw.randrange(start, end) for start, end in pairwise(bounds)]
    first = derive_seed(seed, "eval") % (ENV_SEED_LIMIT // 2)
    return range(first, first + episodes)


def film_best(rollouts: Rollouts, episodes: Sequence[Episode], path: Path) -> None:
    path.write_bytes(rollouts.film(max(unfailed(episodes), key=lambda episode: episode.reward)))
