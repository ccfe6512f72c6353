"""The instances of a replica's environment: lending them out, and replacing those that fail."""

import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

import gymnasium

from rollout.crew import Call, Crew, HungThreads
from rollout.drops import EnvironmentFailed
from rollout.environments import TextEnv, construct, make_env
from rollout.episodes import Failure
from rollout.settings import EnvSettings


class Instances:
    """Any thread may use it."""

    def __init__(self, settings: EnvSettings) -> None:
        self._settings, self._hung = settings, HungThreads()
        self.first = make_env(settings)
        self._idle, self._lock = deque([self.first]), threading.Lock()

    def crew(self) -> closing[Crew]:
        self._hung.check()
        return closing(Crew(self._settings.timeout, self._hung))

    def borrow(self, count: int, crew: Crew) -> list[TextEnv | Failure]:
        """The first instance proved the recipe right, so a constructor that fails now costs only an episode."""
        with self._lock:  # Constructors run one at a time.
            idle = [self._idle.popleft() for _ in range(min(count, len(self._idle)))]
            return idle + crew.run([partial(construct, self._settings)] * (count - len(idle)))

    def give_back(self, used: Sequence[tuple[TextEnv, Failure | None]], crew: Crew) -> None:
        """One that failed is never used again. One that hung is not even closed, as it may still be running."""
        self._idle.extendleft(env for env, failure in reversed(used) if not failure)
        crew.run([env.close for env, failure in used if failure and failure.kind != "hung"])

    @contextmanager
    def for_filming(self) -> Iterator[TextEnv]:
        with self.crew() as crew:
            env = _Timed(_result(crew, partial(make_env, self._settings, render_mode="rgb_array")), crew)
            try:
                yield env
            finally:
                crew.run([env.close])


class _Timed(gymnasium.Wrapper[str, str, str, str]):
    def __init__(self, env: TextEnv, crew: Crew) -> None:
        super().__init__(env)
        self._crew = crew

    def reset(self, **keys: Any) -> Any:
        return _result(self._crew, partial(self.env.reset, **keys))

    def step(self, action: str) -> Any:
        return _result(self._crew, partial(self.env.step, action))

    def render(self) -> Any:
        return _result(self._crew, self.env.render)


def _result(crew: Crew, call: Call) -> Any:
    (result,) = crew.run([call])
    if isinstance(result, Failure):
        raise EnvironmentFailed(f"the environment failed while it was filmed: {result}")
    return result
