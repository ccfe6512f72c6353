"""A player that looks ahead: best-first search over the emulator's snapshots."""

import heapq
import itertools
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field

from nibble.envs.mario.console import WATER
from nibble.envs.mario.game import Game, Moment
from nibble.envs.mario.presses import PRESSES
from nibble.envs.mario.progress import Progress
from nibble.envs.mario.text_map import MapView

_REGION = 32  # Pixels, both ways.
_PIXELS_PER_TRY = 6
LOST_BELOW = 200  # Mario stands at y = 176 on the lowest floor.


class SearchFailed(RuntimeError):
    """The search found no way to the flag."""


@dataclass(frozen=True)
class _Node:
    presses: bytes
    now: Moment
    progress: Progress


@dataclass
class _Region:
    """A square of the level, with the presses that are still to be tried from it."""

    worth: float = 0
    untried: list[tuple[tuple[int, ...], int, _Node]] = field(default_factory=list)


class _Frontier:
    """Offers a press from the furthest region. Each try costs a region some of its lead, so dead ends are left."""

    def __init__(self, buttons: Collection[int], strays: Callable[[], bool]) -> None:
        self._buttons, self._strays = buttons, strays
        self._regions: dict[Hashable, _Region] = {}
        self._seen: set[Hashable] = set()
        self._numbers = itertools.count()

    def add(self, node: _Node) -> None:
        now, progress = node.now, node.progress
        (x, y), (speed, fall) = now.position, now.velocity
        is_waiting = (speed, now.motion) == (0, "ground")  # Perhaps for a lift, which takes long to show.
        tiles = MapView().draw(now.ram).partition("\n")[2]
        state = now.area, x // 4, y // 4, speed // 8, fall, tiles, len(node.presses) if is_waiting else None
        if state in self._seen:
            return
        self._seen.add(state)
        distance = progress.level.distance(progress.first_area, now.area, x) or progress.distance + x
        region = self._regions.setdefault((now.area, x // _REGION, y // _REGION), _Region(distance))
        names = _useful_presses(now, tiles)
        if self._strays():
            names[:2] = names[1], names[0]
        for rank, name in enumerate(names):
            if PRESSES[name] in self._buttons:
                # Running and jumping come first, then a start from the ground, then a fast one, then the newest.
                order = rank // 2, now.motion != "ground", -speed // 8, rank, -next(self._numbers)
                heapq.heappush(region.untried, (order, PRESSES[name], node))

    def pop(self) -> tuple[_Node, int] | None:
        open_regions = (region for region in self._regions.values() if region.untried)
        if (region := max(open_regions, key=lambda region: region.worth, default=None)) is None:
            return None
        region.worth -= _PIXELS_PER_TRY
        _, buttons, node = heapq.heappop(region.untried)
        return node, buttons


def _useful_presses(now: Moment, tiles: str) -> list[str]:
    """The likeliest first. Without `down`, it takes no short cut that a learner could not see the end of."""
    can_jump = now.motion != "falling" or now.area[0] == WATER or "S" in tiles  # S is a spring.
    names = ["run", "jump", "left", "wait", "hop", "back"] if can_jump else ["run", "left", "wait"]
    if now.motion == "rising":
        names[:2] = "jump", "run"
    return names


def search(
    game: Game,
    start: Moment,
    progress: Progress,
    buttons: Collection[int],
    per_turn: int,
    tries: int,
    strays: Callable[[], bool],
    reach: int | None = None,
) -> bytes:
    """Presses from `start` to the flag, which keep within an episode's limits when played `per_turn` to a turn.

    With `reach`, they lead only to ground that is so many pixels further.
    Wherever `strays` says so, the second likeliest press is tried first.
    """
    frontier = _Frontier(buttons, strays)
    frontier.add(_Node(b"", start, progress))
    furthest, tried = progress.distance, 0
    while tried < tries and (choice := frontier.pop()):
        tried += 1
        parent, press = choice
        now, longer = game(parent.now, press), parent.presses + bytes([press])
        if now.ending == "flag":
            return longer
        after = parent.progress.after_press(now.area, now.position[0], now.ending)
        if len(longer) % per_turn == 0:
            after = after.after_turn()
        furthest = max(furthest, after.distance)
        if not after.ending and now.position[1] < LOST_BELOW:
            if reach and now.motion == "ground" and after.distance >= progress.distance + reach:
                return longer
            frontier.add(_Node(longer, now, after))
    more = "set lookahead to null" if reach else "raise search_tries"  # A near search has a limit of its own.
    mend = f"{more}, or leave the level out" if tried == tries else "every way from here dies or is stuck"
    raise SearchFailed(
        f"the search did not clear {progress.level} in {tried} tries, and got to {furthest} of "
        f"{progress.level.goal}: {mend}"
    )
