"""Ctrl-C and SIGTERM during training, which wait for an update that has begun."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from nibble.core.errors import Collapsed
from nibble.core.progress import log

_ECHO_SECONDS = 1.0  # A launcher may pass on a signal that its process group has already had.


class Interruption:
    """Either signal becomes a KeyboardInterrupt. A second one is never put off."""

    def __init__(self) -> None:
        self._received_at: float | None = None
        self._is_put_off = False
        self.is_urgent = False

    @contextmanager
    def listening(self) -> Iterator["Interruption"]:
        """A handler that the caller of the library has set stays as it is."""
        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        usual = signal.SIG_DFL, signal.default_int_handler
        before = {number: handler for number in numbers if (handler := signal.getsignal(number)) in usual}
        for number in before:
            signal.signal(number, self._receive)
        try:
            yield self
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    @contextmanager
    def put_off(self) -> Iterator[None]:
        self._is_put_off = True
        try:
            yield
        except Exception as error:
            if self._received_at is None or isinstance(error, Collapsed):
                raise
            log.warning(f"the step did not end: {error}")  # Most likely the signal reached the actors too.
        finally:
            self._is_put_off = False
        if self._received_at is not None:
            raise KeyboardInterrupt

    def _receive(self, number: int, frame: Any) -> None:
        if self._received_at is not None:
            if time.monotonic() - self._received_at > _ECHO_SECONDS:
                self.is_urgent = True
                raise KeyboardInterrupt
            return
        self._received_at = time.monotonic()
        if not self._is_put_off:
            raise KeyboardInterrupt
        log.warning("stopping once this step is saved. Interrupt again to stop now, at the last checkpoint")
