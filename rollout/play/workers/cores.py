"""Letting a call begin only when a core is free. Calls that shared one could slow each other into a timeout."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from nibble.rollout.play.workers.clock import POLL_SECONDS

Report = Callable[[bool], None]
"""Tells whether the call is computing now. One that waits leaves its core to another."""


class Cores:
    def __init__(self) -> None:
        self._count, self._state = os.process_cpu_count() or 1, threading.Condition()
        self._computing: set[object] = set()

    @contextmanager
    def turn(self, while_waiting: Callable[[], None]) -> Iterator[Report]:
        def report(is_computing: bool) -> None:
            with self._state:
                (self._computing.add if is_computing else self._computing.discard)(report)
                if len(self._computing) < self._count:
                    self._state.notify()

        with self._state:
            while not self._state.wait_for(lambda: len(self._computing) < self._count, POLL_SECONDS):
                while_waiting()
            report(True)
        try:
            yield report
        finally:
            report(False)
