"""The game as a function from presses to outcomes, with one bounded cache for all levels.

The game is deterministic, and a policy's episodes mostly begin alike, so most presses need no emulator. Episodes
that have parted often meet again, as many presses do nothing in the air, and then they share what follows too.
"""

import hashlib
import threading
from collections import OrderedDict
from dataclasses import dataclass

from nibble.envs.mario.console import A, Area, Console, Ending, area, ending, position, velocity
from nibble.envs.mario.levels import Level
from nibble.envs.mario.text_map import draw
from nibble.envs.mario.view import View, look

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
    state: bytes
    """A digest of all that the next press depends on: the game's whole memory, and whether A is held."""

    @staticmethod
    def read(console: Console, frames: bytes) -> "Outcome":
        ram, held = console.ram, frames[-1] if frames else 0
        view, state = look(ram), hashlib.sha256(bytes(ram) + bytes([held & A])).digest()
        return Outcome(view, str(view), draw(ram), area(ram), position(ram), velocity(ram), ending(ram), frames, state)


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
        self.snapshots: _Recent[object] = _Recent(snapshots)  # By state.
        self.outcomes: _Recent[Outcome] = _Recent(snapshots * _OUTCOMES_PER_SNAPSHOT)  # By path.
        self._moves: _Recent[Outcome] = _Recent(snapshots * _OUTCOMES_PER_SNAPSHOT)  # By state and press.
        self._locks = [threading.Lock() for _ in range(_LOCKS)]

    def after(self, path: bytes) -> Outcome:
        """The outcome of the last press of `path`, or of its start if it has none."""
        if (outcome := self.outcomes.get(path)) is None:
            before = self.outcomes.get(path[:-1])
            move = before.state + path[-1:] if before else path
            with self._locks[hash(move) % _LOCKS]:  # Threads that want the same press emulate it once.
                self._moves.put(move, outcome := self._moves.get(move) or self._emulate(path))
            self.outcomes.put(path, outcome)
        self.snapshots.get(outcome.state)  # A state that is still visited is where the next new press will branch.
        return outcome

    def _emulate(self, path: bytes) -> Outcome:
        try:
            console = self._idle_consoles.pop()
        except IndexError:
            console = Console((1, 1), screen=False)  # Any console can load any level's snapshot.
        known, outcome = self._restore(console, path)
        for buttons in path[known:]:
            outcome = self._keep(console, console.press(buttons, outcome.frames[-1] if outcome.frames else 0))
        self._idle_consoles.append(console)
        return outcome

    def _restore(self, console: Console, path: bytes) -> tuple[int, Outcome]:
        """Load the last known state before the end of `path`. Returns its path's length, and its outcome."""
        for known in reversed(range(_START_BYTES, len(path))):
            if (outcome := self.outcomes.get(path[:known])) and (snapshot := self.snapshots.get(outcome.state)):
                console.load(snapshot)
                return known, outcome
        world, stage, delay = path[:_START_BYTES]
        if (world, stage) not in self._level_starts:
            maker = Console((world, stage), screen=False)
            self._level_starts[world, stage] = maker.save()
            self._idle_consoles.append(maker)  # It must stay alive: without it, loading its snapshot crashes nes-py.
        console.load(self._level_starts[world, stage])
        console.play(bytes(delay))
        return _START_BYTES, self._keep(console, bytes(delay))

    def _keep(self, console: Console, frames: bytes) -> Outcome:
        outcome = Outcome.read(console, frames)
        if self.snapshots.get(outcome.state) is None:
            self.snapshots.put(outcome.state, console.save())
        return outcome
