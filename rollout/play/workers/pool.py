"""As many workers as the calls need: calls that wait overlap, and calls that compute take turns on the cores."""

import atexit
import logging
import os
import pickle
import resource
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import wait
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial

from nibble.core.errors import InputError
from nibble.core.host_memory import host_ram
from nibble.core.user.callers import Deadline
from nibble.core.user.failures import CallFailed, Failure
from nibble.rollout.play.workers.clock import POLL_SECONDS, Clock
from nibble.rollout.play.workers.cores import Cores, Report
from nibble.rollout.play.workers.inside import Imports, imports_of
from nibble.rollout.play.workers.loop import LoopLost, SharedLoop
from nibble.rollout.play.workers.loop_inside import run_apart
from nibble.rollout.play.workers.process import Process, prepare_forks

START_SECONDS = 3600.0
"""For what is done once, and may download or compile."""
_EXIT_SECONDS = 3.0
_SHARE_OF_RAM = 0.25

log = logging.getLogger("nibble")


@dataclass(eq=False)
class Worker:
    """A place in the pool. Its process starts at its first call, and again after a kill."""

    process: Process | None = None
    users: int = 0
    own_bytes: int = 0
    is_busy: bool = False


class WorkerPool:
    """The `Caller` of a rollout actor. Any thread may use it. A call that fails raises `CallFailed`."""

    def __init__(self, load: Callable[[], str], timeout: float, most_workers: int) -> None:
        """`load` imports the user's code, and returns its module's name. It is tried at once."""
        self._load, self._timeout, self._most_workers = load, timeout, most_workers
        self._most_bytes, self._cores = _SHARE_OF_RAM * host_ram(), Cores()
        self._state, self._is_closed, self._queued = threading.Condition(), False, 0
        self._loop: SharedLoop | None = None
        self._loop_worker: Worker | None = None
        self._to_run_apart = 0
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # A worker takes about a dozen.
        self._workers = [Worker(first := Process(Imports(dict(os.environ))))]
        try:
            self._imports = first.run(partial(imports_of, load), Clock(START_SECONDS), lambda _: None)
            self._workers[0].own_bytes = first.own_bytes()
        except BaseException:
            self.close()
            raise
        prepare_forks(self._imports)

    def call[Result](self, call: Callable[[], Result], deadline: Deadline | None = None) -> Result:
        """On any worker."""
        clock = self._clock(deadline)
        with self._turn(self._any_free, clock.excuse) as (worker, core):
            return self._call(worker, call, clock, core)

    def call_async[Result](self, call: Callable[[], Awaitable[Result]], deadline: Deadline | None = None) -> Result:
        """On the event loop that all async calls share. If that is lost, its calls are run apart to find the cause.

        A call with a `deadline` has begun a dialogue, so its owner must make it anew. The next such calls run apart.
        """
        with self._state:
            if is_apart := bool(deadline and self._to_run_apart):
                self._to_run_apart -= 1
        if not is_apart:
            clock, pickled = self._clock(deadline), pickle.dumps(call)
            clock.excuse()
            with self._state:
                while not ((loop := self._loop) and (sent := loop.submit(pickled))):
                    self._loop = SharedLoop(
                        self._for_loop(), lambda: self._is_closed or self._queued > 0, self._timeout
                    )
            with suppress(LoopLost):
                return loop.result(*sent, clock)
            if deadline:
                with self._state:
                    self._to_run_apart += 2  # New episodes may come before the one that is played again.
                raise CallFailed(Failure("raised", "its process had ended", is_collateral=True))
        return self.call(partial(run_apart, call), deadline)

    def take[Result](self, call: Callable[[], Result], seconds: float | None = None) -> tuple[Worker, Result]:
        """A worker on which `call` has run. It is shared with other takers only if the pool is full."""
        clock, choose = Clock(seconds) if seconds else self._clock(), cache(self._one_more_user)
        with self._turn(choose, clock.excuse) as (worker, core):
            try:
                return worker, self._call(worker, call, clock, core)
            except BaseException:
                self.give_back(worker)
                raise

    def call_on[Result](self, worker: Worker, call: Callable[[], Result]) -> Result:
        clock = self._clock()
        with self._turn(lambda: worker, clock.excuse) as (_, core):
            return self._call(worker, call, clock, core)

    def give_back(self, worker: Worker) -> None:
        with self._state:
            worker.users -= 1

    def close(self) -> None:
        """Idle workers get a moment to close their environments, and to run their `atexit` hooks."""
        self._is_closed = True
        if self._loop:
            self._loop.wait_if_idle(_EXIT_SECONDS)
        with self._state:
            processes = [(worker.process, worker.is_busy) for worker in self._workers if worker.process]
        endings = []
        for process in (process for process, is_busy in processes if not is_busy):
            with suppress(CallFailed):  # It has ended already.
                endings.append(process.start(atexit._run_exitfuncs))
        wait(endings, _EXIT_SECONDS)
        for process, _ in processes:
            process.close()

    def _clock(self, deadline: Deadline | None = None) -> Clock:
        return Clock(self._timeout, "env.timeout", deadline)

    @contextmanager
    def _turn(self, choose: Callable[[], Worker], while_waiting: Callable[[], None]) -> Iterator[tuple[Worker, Report]]:
        """A worker and a core. `choose` is asked until it names a worker that is free."""
        with ExitStack() as held:
            # The core first, or each call that waits for one would start a worker.
            core = held.enter_context(self._cores.turn(while_waiting))
            with self._state:
                if was_queued := (worker := choose()).is_busy:
                    core(False)
                    self._queued += 1
                    try:
                        while (worker := choose()).is_busy:
                            while_waiting()
                            self._state.wait(POLL_SECONDS)
                    finally:
                        self._queued -= 1
                worker.is_busy = True
            held.callback(self._release, worker)
            yield worker, held.enter_context(self._cores.turn(while_waiting)) if was_queued else core

    def _release(self, worker: Worker) -> None:
        with self._state:
            worker.is_busy = False
            self._state.notify_all()

    @contextmanager
    def _for_loop(self) -> Iterator[Process]:
        """Always the same worker, whose module may hold a client or a semaphore that is bound to its loop."""

        def choose() -> Worker:
            return self._loop_worker if self._loop_worker and self._loop_worker in self._workers else self._any_free()

        with self._turn(choose, lambda: None) as (worker, core):
            self._loop_worker = worker
            process = worker.process if worker.process and worker.process.is_alive() else self._start(worker, core)
            core(False)
            yield process

    def _any_free(self) -> Worker:
        worker = min(self._workers, key=lambda worker: (worker.is_busy, worker.users))
        return (worker.is_busy and self._new_worker()) or worker

    def _one_more_user(self) -> Worker:
        worker = min(self._workers, key=lambda worker: worker.users)
        worker = (worker.users > 0 and self._new_worker()) or worker
        worker.users += 1
        return worker

    def _new_worker(self) -> Worker | None:
        # Until a fork has been measured, the first worker stands for it, though that holds all its libraries too.
        size = max((other.own_bytes for other in self._workers[1:]), default=0) or self._workers[0].own_bytes
        if (count := len(self._workers)) >= self._most_workers or (count + 1) * size > self._most_bytes:
            return None
        self._workers.append(worker := Worker())
        return worker

    def _call[Result](self, worker: Worker, call: Callable[[], Result], clock: Clock, core: Report) -> Result:
        before = worker.process
        process = before if before and before.is_alive() else self._start(worker, core)
        clock.excuse()
        result = process.run(call, clock, core)
        if process is not before:
            worker.own_bytes = process.own_bytes()  # With what a constructor, or a first call, has loaded.
        return result

    def _start(self, worker: Worker, core: Report) -> Process:
        """The first worker proved the code, so a failure here is no fault of the episode that is waiting."""
        if worker.process:
            worker.process.close()
        try:
            if not self._is_closed:
                worker.process = Process(self._imports)
            if self._is_closed or not worker.process:
                raise RuntimeError("the workers have been closed")
            worker.process.run(self._load, Clock(START_SECONDS), core)
        except (CallFailed, InputError, OSError, RuntimeError) as error:
            self._give_up(worker, error)
            raise CallFailed(Failure("raised", "its worker did not start", str(error), is_collateral=True)) from None
        worker.own_bytes = worker.process.own_bytes()
        return worker.process

    def _give_up(self, worker: Worker, error: Exception) -> None:
        """Perhaps the code takes a port or a GPU, and cannot run twice."""
        if worker.process:
            worker.process.close()
        with self._state:
            if not self._is_closed and worker in self._workers[1:]:
                self._workers.remove(worker)
                self._most_workers = len(self._workers)
                log.warning(f"another worker for your code did not start, so {self._most_workers} must do: {error}")
