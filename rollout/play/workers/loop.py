"""The pool's side of async calls: sending them to one worker's event loop, and finding the cause of its loss."""

import itertools
import logging
import pickle
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, suppress
from queue import SimpleQueue
from typing import Any

from nibble.core.user.failures import CallFailed, Failure
from nibble.rollout.play.workers.clock import POLL_SECONDS, Clock
from nibble.rollout.play.workers.loop_inside import STOP, serve
from nibble.rollout.play.workers.process import Process

_LONG_STEP, _ANSWER_SECONDS, _WARNING_SECONDS = 0.002, 2.0, 10.0
_numbers = itertools.count(1)

log = logging.getLogger("nibble")


class LoopLost(Exception):
    """The event loop's process ended while this call was one of several in it. Any of them may be the cause."""


class SharedLoop:
    """One stretch of a worker's event loop. It is over when the process is lost, or when it is idle and wanted."""

    def __init__(
        self, worker: AbstractContextManager[Process], is_wanted: Callable[[], bool], longest_step: float
    ) -> None:
        self._is_wanted, self._longest_step = is_wanted, longest_step
        self._calls: dict[int, Future[bytes]] = {}
        self._outbox = SimpleQueue[tuple[int, bytes | None]]()
        self._lock, self._is_over, self._has_warned = threading.Lock(), False, False
        self._process: Process | None = None
        self._stuck: tuple[int, Clock] | None = None
        self._keeper = threading.Thread(target=self._keep, args=[worker], name="async calls", daemon=True)

    def submit(self, call: bytes) -> tuple[int, Future[bytes]] | None:
        """None if this stretch is over."""
        with self._lock:
            if self._is_over:
                return None
            answer = self._calls[number := next(_numbers)] = Future()
            self._outbox.put((number, call))
            if not self._keeper.ident:
                self._keeper.start()
            return number, answer

    def result(self, number: int, answer: Future[bytes], clock: Clock) -> Any:
        while not wait([answer], POLL_SECONDS).done:
            if clock.is_late(self._holds_up(number)):
                self._cancel(number, answer, clock)
                break
        kind, value = pickle.loads(answer.result())
        if kind == "returned":
            return value
        raise value if kind == "raised" else CallFailed(clock.failure(value))

    def wait_if_idle(self, seconds: float) -> None:
        if self._keeper.ident and not self._calls:
            self._keeper.join(seconds)

    def _step(self) -> tuple[int, float]:
        """The call whose code the loop is running, and for how long that has not yielded."""
        number, since = self._process.line.step[:] if self._process else (0, 0)
        return int(number), since and time.monotonic() - since

    def _holds_up(self, number: int) -> bool:
        running, seconds = self._step()
        return not self._process or (running != number and seconds > _LONG_STEP)

    def _cancel(self, number: int, answer: Future[bytes], clock: Clock) -> None:
        self._outbox.put((number, None))
        patience = time.monotonic() + _ANSWER_SECONDS
        while not wait([answer], POLL_SECONDS / 2).done:
            if self._holds_up(number):
                self._settle(number, CallFailed(clock.failure()))
            elif time.monotonic() > patience:
                self._stuck = self._stuck or (number, clock)

    def _settle(self, number: int, outcome: bytes | Exception) -> None:
        if answer := self._calls.pop(number, None):
            answer.set_result(outcome) if isinstance(outcome, bytes) else answer.set_exception(outcome)

    def _keep(self, worker: AbstractContextManager[Process]) -> None:
        error: Exception = LoopLost()
        try:
            with worker as process:
                self._serve(process)
        except Exception as not_started:
            error = not_started
        finally:
            self._end()
            for number in list(self._calls):
                self._settle(number, error)

    def _serve(self, process: Process) -> None:
        serving, self._process = process.start(serve), process
        threading.Thread(target=self._send, args=[process], name="async calls out", daemon=True).start()
        is_blocked = False
        with suppress(EOFError, OSError):
            while not (serving.done() or self._stuck or (is_blocked := self._is_blocked_by_none())):
                if process.line.end.poll(POLL_SECONDS / 2):
                    self._settle(*process.line.end.recv())
                elif self._is_wanted():
                    self._end(only_if_idle=True)
        if self._is_over and serving.done() and not serving.exception():
            return
        self._end()
        number, clock = self._stuck or (next(iter(self._calls.copy()), 0), None)
        # A thread of any call can end the process, or hold the GIL in the middle of another call's step.
        if clock:
            is_guilty = self._step()[0] == number and not process.has_busy_threads()
        else:
            is_guilty = len(self._calls) == 1 and not is_blocked
        stack = process.kill(serving)
        if is_guilty:
            failure = clock.failure(stack) if clock else Failure("raised", "its process died", stack)
            self._settle(number, CallFailed(failure))

    def _is_blocked_by_none(self) -> bool:
        """By a task that has outlived its call, and so has no clock."""
        running, seconds = self._step()
        if seconds > _WARNING_SECONDS and len(self._calls) > 1 and not self._has_warned:
            self._has_warned = True
            log.warning(
                f"an async function has blocked its event loop for {seconds:.0f} seconds, and all other calls wait: "
                "await what is slow, or make it a plain function, whose calls get a process each"
            )
        return running not in self._calls and seconds > self._longest_step

    def _end(self, only_if_idle: bool = False) -> None:
        with self._lock:
            if not (self._is_over or (only_if_idle and self._calls)):
                self._is_over = True
                self._outbox.put(STOP)

    def _send(self, process: Process) -> None:
        """A blocked loop reads nothing, so this thread alone may wait for it."""
        with suppress(OSError):
            for message in iter(self._outbox.get, STOP):
                process.line.end.send(message)
            process.line.end.send(STOP)
