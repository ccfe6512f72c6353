"""The instances of a replica's environment: where each lives, lending them out, and replacing those that fail.

A user's environment lives in worker processes. A built-in one lives in this process, and hands whatever code of the
user's it has to workers.
"""

import atexit
import itertools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from nibble.core.errors import InputError
from nibble.core.user.failures import CallFailed, Failure, guarded
from nibble.rollout.play.environments import TextEnv, construct, is_built_in, load_code, make_env
from nibble.rollout.play.plain_env import EnvTraits, PlainEnv
from nibble.rollout.play.workers.pool import START_SECONDS, WorkerPool
from nibble.rollout.settings import EnvSettings

_hosted: dict[int, PlainEnv] = {}  # In a worker.
_keys = itertools.count()
_MOST_THREADS = 1024

WorkerPools = dict[object, WorkerPool]
"""By the code that they run. Training and evaluation share one if that is the same."""


@dataclass(frozen=True, eq=False)
class EnvHandle:
    """One instance of the environment, in this process or in a worker."""

    call: Callable[..., Any]
    """Takes a method of `PlainEnv`, and its arguments."""
    discard: Callable[[], None]
    is_alive: Callable[[], bool] = lambda: True


class EnvPool:
    """Makes an environment's instances, lends them to episodes, and reuses the sound ones. Any thread may use it."""

    def __init__(self, settings: EnvSettings, pools: WorkerPools) -> None:
        self._settings = settings
        self._pool: WorkerPool | None = None
        try:
            self._pool = _pool_for(settings, pools)
            first = self._make(partial(make_env, settings), START_SECONDS)
            self.traits: EnvTraits = first.call(PlainEnv.traits)
        except BaseException as error:
            if self._pool:
                self._pool.close()
            if isinstance(error, CallFailed):
                raise InputError(f"cannot make the environment {settings.id}, as {error.failure}") from None
            raise
        self._idle, self._lock = deque([first]), threading.Lock()
        # With no workers, each thread computes: the emulator releases the GIL.
        threads = _MOST_THREADS if is_built_in(settings.id) else settings.workers  # Async calls share one worker.
        self._threads = ThreadPoolExecutor(threads if self._pool else os.process_cpu_count(), "environment")

    def run(self, calls: Sequence[Callable[[], Any]]) -> list[Any]:
        """All at once. Gives each call's result, or its `Failure`."""
        results = list(self._threads.map(_attempt, calls))
        if refusal := next((result for result in results if isinstance(result, InputError)), None):
            raise refusal
        return results

    def borrow(self, count: int) -> list[EnvHandle | Failure]:
        """The first instance proved the recipe right, so a constructor that fails now costs only an episode."""
        with self._lock:
            idle = [self._idle.popleft() for _ in range(min(count, len(self._idle)))]
        self.run([env.discard for env in idle if not env.is_alive()])  # A timeout may have killed a shared worker.
        idle = [env for env in idle if env.is_alive()]
        return idle + self.run([partial(self._make, partial(construct, self._settings))] * (count - len(idle)))

    def give_back(self, used: Sequence[tuple[EnvHandle, Failure | None]]) -> None:
        """One that failed is never used again."""
        with self._lock:
            self._idle.extendleft(env for env, failure in reversed(used) if not failure)
        self.run([env.discard for env, failure in used if failure])

    @contextmanager
    def for_filming(self) -> Iterator[EnvHandle]:
        env = self._make(partial(make_env, self._settings, render_mode="rgb_array"))
        try:
            yield env
        finally:
            self.run([env.discard])

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        if self._pool:
            self._pool.close()

    def _make(self, make: Callable[[], TextEnv], seconds: float | None = None) -> EnvHandle:
        if self._pool and not is_built_in(self._settings.id):
            return _in_worker(self._pool, next(_keys), make, seconds)
        env = guarded(make)
        if self._pool:
            env.set_wrapper_attr("caller", self._pool)
        plain = PlainEnv(env, is_built_in=True)
        return EnvHandle(lambda method, *args: guarded(partial(method, plain, *args)), partial(guarded, plain.close))


def _pool_for(settings: EnvSettings, pools: WorkerPools) -> WorkerPool | None:
    load: Any = partial(load_code, settings.id)
    if is_built_in(settings.id):
        load = getattr(make_env(settings).unwrapped, "load_user_code", None)
    if load and load.args not in pools:
        pools[load.args] = WorkerPool(load, settings.timeout, settings.workers)
    return pools[load.args] if load else None


def _in_worker(pool: WorkerPool, key: int, make: Callable[[], TextEnv], seconds: float | None) -> EnvHandle:
    worker, _ = pool.take(partial(_host, key, make), seconds)
    process = worker.process

    def is_alive() -> bool:
        return bool(process and process.is_alive())

    def discard() -> None:
        with suppress(CallFailed):
            if is_alive():
                pool.call_on(worker, partial(_drop, key))
        pool.give_back(worker)

    return EnvHandle(
        lambda method, *args: pool.call_on(worker, partial(_call_hosted, key, method, *args)), discard, is_alive
    )


def _host(key: int, make: Callable[[], TextEnv]) -> None:
    _hosted[key] = PlainEnv(make())
    atexit.register(_drop, key)


def _call_hosted(key: int, method: Callable[..., Any], *args: Any) -> Any:
    if key not in _hosted:
        raise CallFailed(Failure("raised", "its process had ended", is_collateral=True))
    return method(_hosted[key], *args)


def _drop(key: int) -> None:
    if env := _hosted.pop(key, None):
        env.close()


def _attempt(call: Callable[[], Any]) -> Any:
    try:
        return call()
    except CallFailed as error:
        return error.failure
    except InputError as error:
        return error
