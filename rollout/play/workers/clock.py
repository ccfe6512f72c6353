"""A call's time limit."""

import time

from nibble.core.user.callers import Deadline
from nibble.core.user.failures import CallFailed, Failure

POLL_SECONDS = 0.1


class Clock:
    """Tells whether a call is late. It stands still while the call waits for a core, a worker or the event loop."""

    def __init__(self, seconds: float, name: str = "", deadline: Deadline | None = None) -> None:
        """`deadline` replaces `seconds`. `name` is the key that sets them."""
        began = self._looked = time.monotonic()
        self._deadline = deadline or (lambda: began + seconds)
        self._limit = f"{name}{'=' * bool(name)}{seconds:g} seconds"
        self._end, self._excused = None if deadline else began + seconds, 0.0

    def is_late(self, was_held_up: bool = False) -> bool:
        """`was_held_up` excuses the time since the last look, unless the deadline has been set anew."""
        end, now = self._deadline(), time.monotonic()
        self._excused = self._excused + was_held_up * (now - self._looked) if end == self._end else 0.0
        self._looked, self._end = now, end
        return end + self._excused <= now

    def excuse(self) -> None:
        """For a call that has not begun. Raises if it has been aborted."""
        if self.is_late(was_held_up=True):
            raise CallFailed(self.failure())

    def failure(self, stack: str = "") -> Failure:
        return Failure("hung", f"a call did not return within {self._limit}", stack)
