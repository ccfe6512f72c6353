"""Starts from the middle of a level: places on the search's way to the flag."""

import functools
from dataclasses import dataclass, replace

from nibble.envs.mario.game import Moment, after, start_of
from nibble.envs.mario.levels import Level
from nibble.envs.mario.presses import PRESSES
from nibble.envs.mario.progress import Progress
from nibble.envs.mario.search import SearchFailed, search

ROUTES = 4
"""Of each level. They begin some frames apart, so that enemies are met at other moments."""
_FRAMES_APART, _TRIES = 13, 6000
_SAFE_PRESSES = 2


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


@functools.cache
def starts_along(level: Level, route: int) -> list[Start]:
    """The level's own start, and each later moment at which Mario stands in no danger."""
    starts = [start := Start.of(level, route * _FRAMES_APART)]
    try:
        presses = search(after, start.now, start.progress, set(PRESSES.values()), 4, _TRIES, lambda: False)
    except SearchFailed:
        return starts
    for press in presses[:-1]:
        now = after(start.now, press)
        progress = replace(start.progress.after_press(now.area, now.position[0], None), last_gain=0)
        start = Start(now, progress, start.frames + now.frames)
        if now.motion == "ground" and _is_safe(now):
            starts.append(start)
    return starts


def _is_safe(now: Moment) -> bool:
    for _ in range(_SAFE_PRESSES):
        if (now := after(now, PRESSES["wait"])).ending or now.motion != "ground":
            return False
    return True
