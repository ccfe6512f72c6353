"""Where an episode starts: at the level's beginning, or at a place that the teacher passes on its way to the flag."""

import functools
import threading
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from nibble.envs.mario.arguments import MarioArguments
from nibble.envs.mario.game import Moment, cached_game, start_of
from nibble.envs.mario.levels import Level
from nibble.envs.mario.progress import Progress
from nibble.envs.mario.search import SearchFailed
from nibble.envs.mario.search_teacher import SearchTeacher

ROUTES = 16
"""Of each level. With few, a policy learns the moments that they happen to have, and fails between them."""
_DOOMED = 4  # The last starts of a route that fails are left out.
_finding = threading.Lock()  # The episodes of a group all ask for the same route at once.


@dataclass(frozen=True)
class Start:
    now: Moment
    progress: Progress
    frames: bytes
    """The buttons that lead there."""

    @staticmethod
    def of(level: Level, delay: int) -> "Start":
        now = start_of(level, delay)
        return Start(now, Progress(level, now.area, {now.area: now.position[0]}), now.frames)


def starts_along(level: Level, route: int, arguments: MarioArguments) -> list[Start]:
    """The level's own start, and each later turn of that episode of the teacher's which begins on the ground."""
    with _finding:
        return _starts_along(level, route, arguments)


@functools.lru_cache(maxsize=32 * ROUTES)
def _starts_along(level: Level, route: int, arguments: MarioArguments) -> list[Start]:
    game, random = cached_game(arguments.snapshots), np.random.default_rng([level.world, level.stage, route])
    teacher = SearchTeacher(game, arguments, random)
    first = Start.of(level, int(random.integers(arguments.start_delay + 1)))
    now, progress, frames, later = first.now, first.progress, first.frames, []
    with suppress(SearchFailed):
        while not progress.ending:
            for press in teacher.slip(now, teacher.reply(now, progress)):
                now = game(now, press)
                progress, frames = progress.after_press(now.area, now.position[0], now.ending), frames + now.frames
            progress = progress.after_turn()
            if now.motion == "ground" and not progress.ending and progress.distance < level.goal:
                later.append(Start(now, replace(progress, turns=0, last_gain=0), frames))
    return [first, *(later if progress.ending == "flag" else later[:-_DOOMED])]
