"""The game as a function from a moment and a press to the next moment."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

from nibble.envs.mario.console import A, Area, Console, Ending, area, ending, motion, position, velocity
from nibble.envs.mario.levels import Level


@dataclass(frozen=True, slots=True)
class Moment:
    """The game after a press. Two that are equal have the same future."""

    ram: bytes = field(repr=False)
    """A snapshot of the console, which begins with the game's memory."""
    held: int
    """Whether A is down."""
    frames: bytes = field(compare=False)
    """The buttons in each frame of the press."""
    area: Area = field(compare=False)
    position: tuple[int, int] = field(compare=False)
    velocity: tuple[int, int] = field(compare=False)
    motion: str = field(compare=False)
    ending: Ending | None = field(compare=False)

    @staticmethod
    def read(console: Console, frames: bytes) -> "Moment":
        ram, held = console.save(), frames[-1] & A if frames else 0
        return Moment(ram, held, frames, area(ram), position(ram), velocity(ram), motion(ram), ending(ram))


Game = Callable[[Moment, int], Moment]


def start_of(level: Level, delay: int) -> Moment:
    """After `delay` frames with no button."""
    console = Console((level.world, level.stage))
    console.play(bytes(delay))
    return Moment.read(console, bytes(delay))


def after(now: Moment, buttons: int) -> Moment:
    console = Console((1, 1))  # A snapshot brings its own level.
    console.load(now.ram)
    return Moment.read(console, console.press(buttons, now.held))


@functools.lru_cache(maxsize=4)
def cached_game(snapshots: int) -> Game:
    """Shared by a process's episodes. Those of a group begin alike, and a teacher looks at a press many times."""
    return functools.lru_cache(snapshots)(after)
