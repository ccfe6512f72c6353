"""A teacher that is another model: engines that only score the policy's tokens."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from nibble.core.messages import Sample
from nibble.policy.settings import ModelSpec
from nibble.rollout.engines.kinds import make_engine
from nibble.rollout.engines.sglang.server_setup import ServerSetup
from nibble.rollout.fleet.interface import TeacherReplica
from nibble.rollout.fleet.replicas import Fleet, all_results
from nibble.rollout.settings import RolloutSettings

_NEVER = -1e9


class TeacherWorker:
    """One engine, with the teacher's adapter if it has one."""

    def __init__(self, model: ModelSpec, settings: RolloutSettings, longest: int, setup: ServerSetup) -> None:
        self._engine, self._settings = make_engine(model, settings, setup, longest), settings
        self._adapter = str(model.adapter) if model.adapter else None
        try:
            if model.adapter:
                self._engine.load_stored(model.adapter)
        except BaseException:
            self.close()
            raise

    def score(self, samples: Sequence[Sample]) -> list[list[float]]:
        with ThreadPoolExecutor(self._settings.concurrency) as pool:
            scores = list((pool.map if self._settings.kind.batches_continuously else map)(self._score, samples))
        if not self._settings.kind.has_server:  # It may be on the trainer's GPU.
            self._engine.release_cache()
        return scores

    def _score(self, sample: Sample) -> list[float]:
        """Models pad one vocabulary to different sizes, so the policy can sample an id that the teacher lacks."""
        words, first = self._engine.config.vocab_size, sample.targets[0]
        ids = tuple(token if token < words else 0 for token in sample.ids[: sample.targets[-1] + 1])
        scores = self._engine.score(ids, self._adapter, first)
        return [scores[at - first] if sample.ids[at] < words else _NEVER for at in sample.targets]

    def abort(self) -> None:
        self._engine.abort()

    def close(self) -> None:
        self._engine.close()


class TeacherEngines:
    """Shares samples out among the replicas. One that dies is started again, and its samples are scored again."""

    def __init__(self, launch: Callable[[int], TeacherReplica], settings: RolloutSettings) -> None:
        self._fleet, self._size = Fleet(launch, settings.replicas, 1, settings.restarts), settings.replicas

    @property
    def workers(self) -> list[TeacherReplica]:
        return self._fleet.replicas

    def score(self, samples: Sequence[Sample]) -> list[float]:
        """Of every target, in order."""

        def share(index: int, replica: TeacherReplica) -> list[list[float]]:
            # Unbroken, so that a group's prompt is in one engine's cache.
            return replica.score(samples[index * len(samples) // self._size : (index + 1) * len(samples) // self._size])

        shares = all_results(self._fleet.start([partial(share, index) for index in range(self._size)]))
        self._fleet.sync(lambda replica: None)  # Those that serve have their restarts back.
        return [score for scored in shares for scores in scored for score in scores]

    def close(self) -> None:
        self._fleet.close()
