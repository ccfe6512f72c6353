"""Taking requests as they come, for either kind of engine."""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field

from nibble.rollout.engines.interface import Aborted, Generate, Reply, Request, until_paused, without_stragglers

_QUIET_SECONDS = 0.25
"""How long a batch waits for one more request, while an asker is still busy elsewhere."""
_PASSES_TO_JOIN = 4


@dataclass(frozen=True)
class _Waiting:
    request: Request
    generate: Generate
    reply: Future[Reply] = field(default_factory=Future)


class RequestQueue:
    """Any thread may `ask`, while one thread runs `serve`.

    An engine that batches continuously gets each request at once. Any other gets, on the serving thread, all that
    came since it last paused.
    """

    def __init__(self, batches_continuously: bool, askers: int | None = None) -> None:
        """With a number of `askers`, a batch waits a little for a request from each, and it closes after the last."""
        self._is_continuous, self._state = batches_continuously, threading.Condition()
        self._waiting: list[_Waiting] = []
        self._askers, self._in_flight, self._changed_at, self._is_closed = askers or 0, 0, 0.0, askers == 0
        self.error: BaseException | None = None
        """The first. Every later request gets it too."""
        self.failed_at: float | None = None

    @contextmanager
    def asker(self) -> Iterator[None]:
        """Around the work of one of them. An error there ends the others' too."""
        try:
            if self.error:
                raise self.error
            yield
        except BaseException as error:
            self.fail(error)
            raise
        finally:
            with self._changing():
                self._askers -= 1
                self._is_closed = not self._askers

    def ask(self, request: Request, generate: Generate) -> Reply:
        waiting = _Waiting(request, generate)
        with self._changing():
            if self.error or self._is_closed:
                raise self.error or Aborted
            self._in_flight += 1
            if not self._is_continuous:
                self._waiting.append(waiting)
        if self._is_continuous:
            self._run([waiting])
        return waiting.reply.result()

    def serve(self) -> None:
        """Until it is closed or the engine fails, and the engine has nothing of it left. Raises the engine's error."""
        try:
            while batch := self._next_batch():
                for generate in dict.fromkeys(one.generate for one in batch):
                    self._run([one for one in batch if one.generate is generate])
        except BaseException as error:  # Ctrl-C, while it waited.
            self.fail(error)
            self._run(self._take())
        if self.error:
            raise self.error

    def fail(self, error: BaseException) -> None:
        """Ends the work of all. The first error is the one that `serve` raises."""
        with self._changing():
            if not self.error:
                self.error, self.failed_at = error, time.monotonic()

    def _next_batch(self) -> list[_Waiting]:
        with self._state:
            self._state.wait_for(lambda: self._waiting or ((self._is_closed or self.error) and not self._in_flight))
            while len(self._waiting) < self._askers and not self.error:
                if not self._state.wait(self._changed_at + _QUIET_SECONDS - time.monotonic()):
                    break
            return self._take()

    def _take(self) -> list[_Waiting]:
        """In an order that does not depend on timing, and that keeps equal prompts together."""
        with self._state:
            batch, self._waiting = self._waiting, []
        return sorted(batch, key=lambda one: (one.request.prompt, one.request.seed))

    def _run(self, batch: list[_Waiting]) -> None:
        try:
            if self.error or self._is_closed:
                raise self.error or Aborted
            pause = without_stragglers(len(batch)) if self._askers > 0 else _for_newcomers
            replies = until_paused(batch[0].generate, [one.request for one in batch], pause)
            for one, reply in zip(batch, replies, strict=True):
                if reply:
                    one.reply.set_result(reply)
        except BaseException as error:
            if not (self._is_closed and isinstance(error, Aborted)):
                self.fail(error)
            for one in batch:
                one.reply.set_exception(error)
        with self._changing():
            self._waiting += (going_on := [one for one in batch if not one.reply.done()])
            self._in_flight -= len(batch) - len(going_on)

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with self._state:
            yield
            self._changed_at = time.monotonic()
            self._state.notify_all()


def _for_newcomers(ended: int, passes: int) -> bool:
    return bool(ended) or passes >= _PASSES_TO_JOIN
