"""When a step's groups are played: in their own step, or during the training of the step before."""

import dataclasses
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait

from nibble.rollout.engines.interface import EngineDown
from nibble.rollout.play.drops import EnvironmentFailed
from nibble.rollout.play.epochs import TaskOrder
from nibble.rollout.play.groups import Collection

_WATCH_SECONDS = 1.0


class GroupSupply:
    """Gives each step its groups. In turn: `take`, train, `wait`, and only then give the engines the new adapter."""

    def __init__(
        self,
        collect: Callable[[int, TaskOrder | None], Collection],
        last_step: int,
        overlap: bool,
        order: TaskOrder | None = None,
    ) -> None:
        self._collect, self._last_step, self._overlap, self._order = collect, last_step, overlap, order
        self._next: Future[Collection] | None = None

    def take(self, step: int, while_waiting: Callable[[], None] = lambda: None) -> Collection:
        playing, lag = (self._next, 1) if self._next else (self._begin(step), 0)
        while not wait([playing], _WATCH_SECONDS).done:
            while_waiting()
        groups = dataclasses.replace(playing.result(), version_lag=lag)
        self._order = groups.next_order
        self._next = self._begin(step + 1) if self._overlap and step < self._last_step else None
        return groups

    def wait(self) -> None:
        """What is no fault of this step is left for the next `take` to raise, so that this one can still be saved."""
        if self._next and not isinstance(self._next.exception(), EngineDown | EnvironmentFailed):
            self._next.result()

    def _begin(self, step: int) -> Future[Collection]:
        pool = ThreadPoolExecutor(1)
        playing = pool.submit(self._collect, step, self._order)
        pool.shutdown(wait=False)
        return playing
