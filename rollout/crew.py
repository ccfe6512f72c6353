"""Threads that call the environment, so that a call that raises or hangs costs only its own episode."""

import ctypes
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
from queue import SimpleQueue
from typing import Any

from policy.errors import InputError
from rollout.drops import EnvironmentFailed
from rollout.episodes import Failure

MAX_HUNG_THREADS = 128

Call = Callable[[], Any]


class HungThreads:
    """Those that were given up. Each holds an instance of the environment until its call returns."""

    def __init__(self) -> None:
        self._failures: dict[threading.Thread, Failure] = {}

    def add(self, thread: threading.Thread, failure: Failure) -> None:
        self._failures[thread] = failure
        # This ends a loop in Python, which would hold the GIL half the time. A blocked call meets it on waking.
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit))

    def check(self) -> None:
        for thread in self._failures.copy():
            if not thread.is_alive():
                self._failures.pop(thread, None)
        if len(failures := list(self._failures.copy().values())) >= MAX_HUNG_THREADS:
            raise EnvironmentFailed(
                f"{len(failures)} calls to the environment still hang, and each holds a thread: give what they wait "
                f"for a timeout of its own. The last: {failures[-1]}"
            )


@dataclass
class _Batch:
    size: int
    waiting: deque[tuple[int, Call]]
    running: dict[int, tuple[threading.Thread, float]] = field(default_factory=dict)
    """With the time by which each must return."""
    results: dict[int, Any] = field(default_factory=dict)
    done: threading.Event = field(default_factory=threading.Event)

    def settle(self, index: int, result: Any) -> None:
        del self.running[index]
        self.results[index] = result
        if len(self.results) == self.size:
            self.done.set()


class Crew:
    """Serves one caller. Its threads are daemons: Python would wait at exit for a `ThreadPoolExecutor`'s."""

    def __init__(self, timeout: float, hung: HungThreads) -> None:
        self._timeout, self._hung = timeout, hung
        self._tickets: SimpleQueue[_Batch | None] = SimpleQueue()  # Each puts one thread to work on a batch.
        self._size, self._lock = 0, threading.Lock()

    def run(self, calls: Sequence[Call], threads: int = 1) -> list[Any]:
        """Each call's result, or its `Failure`. They start in order, and each has `timeout` from its own start."""
        if not calls:
            return []
        batch = _Batch(len(calls), deque(enumerate(calls)))
        self._put_to_work(batch, threads := min(threads, len(calls)), threads)
        patience = self._timeout
        while not batch.done.wait(patience):
            with self._lock:
                now = time.monotonic()
                late = {index: thread for index, (thread, deadline) in batch.running.items() if deadline <= now}
                for index, thread in late.items():
                    self._hung.add(thread, failure := self._hang_of(thread))
                    batch.settle(index, failure)
                patience = min((deadline - now for _, deadline in batch.running.values()), default=self._timeout)
            # Two for one, so that n calls that all hang take log n timeouts, and not n.
            self._size, threads = self._size - len(late), threads + len(late)
            if late and batch.waiting:
                self._put_to_work(batch, 2 * len(late), threads)
        results = [batch.results[index] for index in range(len(calls))]
        if refusal := next((result for result in results if isinstance(result, InputError)), None):
            raise refusal
        return results

    def close(self) -> None:
        for _ in range(self._size):
            self._tickets.put(None)

    def _put_to_work(self, batch: _Batch, tickets: int, size: int) -> None:
        while self._size < size:
            threading.Thread(target=self._serve, name="environment", daemon=True).start()
            self._size += 1
        for _ in range(tickets):
            self._tickets.put(batch)

    def _serve(self) -> None:
        thread = threading.current_thread()
        with suppress(SystemExit):
            while batch := self._tickets.get():
                while True:
                    with self._lock:
                        if not batch.waiting:
                            break
                        index, call = batch.waiting.popleft()
                        batch.running[index] = thread, time.monotonic() + self._timeout
                    result = _attempt(call)
                    with self._lock:
                        if index not in batch.running:  # It was given up, and this thread has been replaced.
                            return
                        batch.settle(index, result)

    def _hang_of(self, thread: threading.Thread) -> Failure:
        frames = traceback.walk_stack(sys._current_frames()[thread.ident or 0])
        inner = list(takewhile(lambda frame: frame[0].f_code is not _attempt.__code__, frames))
        stack = "".join(traceback.StackSummary.extract(reversed(inner)).format())
        cause = f"a call did not return within env.timeout={self._timeout:g} seconds"
        return Failure("hung", cause, f"Traceback (most recent call last):\n{stack}".rstrip())


def _attempt(call: Call) -> Any:
    try:
        return call()
    except InputError as error:
        return error
    except BaseException as error:  # Code that an environment runs may call sys.exit.
        own = traceback.TracebackException(type(error), error, error.__traceback__ and error.__traceback__.tb_next)
        cause = next(own.format_exception_only()).strip().partition("\n")[0]
        return Failure("raised", f"it raised {cause:.200}", "".join(own.format()).rstrip())
