"""The game as a function from presses to outcomes, with one bounded cache for all levels.

The game is deterministic, and a policy's episodes mostly begin alike, so most presses need no emulator.
"""

import threading
from collections import OrderedDict
from dataclasses import dataclass

from envs.mario.console import Area, Console, Ending, area, ending, position, velocity
from envs.mario.levels import Level
from envs.mario.text_map import draw
from envs.mario.view import View, look

_OUTCOMES_PER_SNAPSHOT = 25  # A snapshot takes 259 KB, and an outcome about 1 KB.
_LOCKS = 251
_START_BYTES = 3


def start_of(level: Level, delay: int) -> bytes:
    """The path of an episode that has waited `delay` frames. Each press adds its byte of buttons."""
    return bytes([level.world, level.stage, delay])


@dataclass(frozen=True, slots=True)
class Outcome:
    """The game after a press."""

    view: View
    words: str
    map: str
    area: Area
    position: tuple[int, int]
    velocity: tuple[int, int]
    ending: Ending | None
    frames: bytes
    """The buttons in each frame of the press."""

    @staticmethod
    def read(console: Console, frames: bytes) -> "Outcome":
        ram = console.ram
        view = look(ram)
        return Outcome(view, str(view), draw(ram), area(ram), position(ram), velocity(ram), ending(ram), frames)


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


class CachedGame:
    """Shared by a process's episodes. What the cache holds changes how long a press takes, never its outcome."""

    def __init__(self, snapshots: int) -> None:
        self._level_starts: dict[tuple[int, int], object] = {}
        self._idle_consoles: list[Console] = []
        self.snapshots: _Recent[tuple[object, int]] = _Recent(snapshots)  # With the buttons held at that moment.
        self.outcomes: _Recent[Outcome] = _Recent(snapshots * _OUTCOMES_PER_SNAPSHOT)
        self._locks = [threading.Lock() for _ in range(_LOCKS)]

    def after(self, path: bytes) -> Outcome:
        """The outcome of the last press of `path`, or of its start if it has none."""
        with self._locks[hash(path) % _LOCKS]:  # Threads that want the same press emulate it once.
            self.snapshots.get(path)  # A press that is still visited is where the next new one will branch.
            outcome = self.outcomes.get(path)
            if outcome is None:
                outcome = self._emulate(path)
                self.outcomes.put(path, outcome)
            return outcome

    def _emulate(self, path: bytes) -> Outcome:
        try:
            console = self._idle_consoles.pop()
        except IndexError:
            console = Console((1, 1), screen=False)  # Any console can load any level's snapshot.
        known, held = self._restore(console, path)
        frames = bytes(path[_START_BYTES - 1])  # The delay's, if no press follows.
        for index in range(known, len(path)):
            frames = console.press(path[index], held)
            held = frames[-1]
            self.snapshots.put(path[: index + 1], (console.save(), held))
        outcome = Outcome.read(console, frames)
        self._idle_consoles.append(console)
        return outcome

    def _restore(self, console: Console, path: bytes) -> tuple[int, int]:
        """Load the last known state before the end of `path`. Returns its path's length, and the buttons held."""
        for known in reversed(range(_START_BYTES, len(path))):
            if state := self.snapshots.get(path[:known]):
                console.load(state[0])
                return known, state[1]
        world, stage, delay = start = path[:_START_BYTES]
        if (world, stage) not in self._level_starts:
            maker = Console((world, stage), screen=False)
            self._level_starts[world, stage] = maker.save()
            self._idle_consoles.append(maker)  # It must stay alive: without it, loading its snapshot crashes nes-py.
        console.load(self._level_starts[world, stage])
        console.play(bytes(delay))
        self.snapshots.put(start, (console.save(), 0))
        return _START_BYTES, 0
