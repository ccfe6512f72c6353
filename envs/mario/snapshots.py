"""A level as a function from presses to outcomes, with a bounded cache.

The game is deterministic, and a policy's episodes mostly begin alike, so most turns need no emulator.
"""

import threading
from collections import OrderedDict
from dataclasses import dataclass

from envs.mario.console import Console, Ending, ending, position
from envs.mario.view import View, look

_OUTCOMES_PER_SNAPSHOT = 25  # A snapshot takes 259 KB, and an outcome under 1 KB.
_LOCKS = 251


@dataclass(frozen=True)
class Outcome:
    """The game after a turn."""

    view: View
    text: str
    position: tuple[int, int]
    ending: Ending | None
    frames: bytes
    """The buttons in each frame of the turn."""

    @staticmethod
    def read(console: Console, frames: bytes) -> "Outcome":
        view = look(console.ram)
        return Outcome(view, str(view), position(console.ram), ending(console.ram), frames)


class _Recent[Value]:
    """Keeps the most recently used entries. Safe to share among threads."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: OrderedDict[bytes, Value] = OrderedDict()
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: bytes) -> Value | None:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def put(self, key: bytes, value: Value) -> None:
        with self._lock:
            self._entries[key] = value
            if len(self._entries) > self._capacity:
                self._entries.popitem(last=False)


class CachedLevel:
    """Shared by a process's episodes. What the cache holds changes how long a turn takes, never its outcome."""

    def __init__(self, level: tuple[int, int], snapshots: int) -> None:
        self._level = level
        console = Console(level, screen=False)
        self.start = Outcome.read(console, b"")
        self._start_state = console.save(), 0
        self._idle_consoles = [console]
        self.snapshots: _Recent[tuple[object, int]] = _Recent(snapshots)  # With the buttons held at that moment.
        self.outcomes: _Recent[Outcome] = _Recent(snapshots * _OUTCOMES_PER_SNAPSHOT)
        self._locks = [threading.Lock() for _ in range(_LOCKS)]

    def after(self, presses: bytes) -> Outcome:
        """The outcome of the last of `presses`, which has one byte of buttons for each turn."""
        with self._locks[hash(presses) % _LOCKS]:  # Threads that want the same turn emulate it once.
            self.snapshots.get(presses)  # A turn that is still visited is where the next new one will branch.
            outcome = self.outcomes.get(presses)
            if outcome is None:
                outcome = self._emulate(presses)
                self.outcomes.put(presses, outcome)
            return outcome

    def _emulate(self, presses: bytes) -> Outcome:
        known = len(presses) - 1
        while (state := self.snapshots.get(presses[:known]) if known else self._start_state) is None:
            known -= 1
        try:
            console = self._idle_consoles.pop()
        except IndexError:
            console = Console(self._level, screen=False)
        snapshot, held = state
        console.load(snapshot)
        for turn in range(known, len(presses)):
            frames = console.press(presses[turn], held)
            held = frames[-1]
            self.snapshots.put(presses[: turn + 1], (console.save(), held))
        outcome = Outcome.read(console, frames)
        self._idle_consoles.append(console)
        return outcome
