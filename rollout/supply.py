"""When a step's groups are played: in their own step, or during the training of the step before."""

import dataclasses
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from rollout.engine import EngineDown
from rollout.groups import Collection


class GroupSupply:
    """For each step in turn: `take`, train, `wait`, and only then give the engines the new adapter."""

    def __init__(self, collect: Callable[[int], Collection], last_step: int, overlap: bool) -> None:
        self._collect, self._last_step, self._overlap = collect, last_step, overlap
        self._next: Future[Collection] | None = None

    def take(self, step: int) -> Collection:
        groups = dataclasses.replace(self._next.result(), version_lag=1) if self._next else self._collect(step)
        self._next = None
        if self._overlap and step < self._last_step:
            pool = ThreadPoolExecutor(1)
            self._next = pool.submit(self._collect, step + 1)
            pool.shutdown(wait=False)
        return groups

    def wait(self) -> None:
        """The loss of every engine is left for the next `take` to raise, so that this step can still be saved."""
        if self._next and not isinstance(self._next.exception(), EngineDown):
            self._next.result()
