"""The 32 levels, and how far along one a place is."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nibble.envs.mario.console import Area

# For each world, the column of each level's flagpole, axe or exit pipe, as the game's level data has it.
_LAST_COLUMNS = (
    (198, 166, 152, 141),
    (200, 189, 225, 141),
    (200, 209, 151, 141),
    (225, 187, 147, 173),
    (199, 200, 152, 141),
    (186, 216, 167, 141),
    (179, 189, 225, 205),
    (376, 216, 214, 301),
)
# These end in a pipe, which comes out in the last pages of 1-1.
_PIPE_EXITS = {"1-2", "2-2", "4-2", "7-2"}
_YARD, _YARD_START, _YARD_FLAG = (1, 5), 11 * 256, 3161


@dataclass(frozen=True)
class Level:
    world: int
    stage: int

    def __str__(self) -> str:
        return f"{self.world}-{self.stage}"

    @property
    def goal(self) -> int:
        """The distance of the flag or the axe, in pixels."""
        return self._end + (_YARD_FLAG - _YARD_START if str(self) in _PIPE_EXITS else 0)

    @property
    def _end(self) -> int:
        return _LAST_COLUMNS[self.world - 1][self.stage - 1] * 16 - 7  # Where Mario hangs on a pole.

    def distance(self, first_area: Area, area: Area, x: int) -> int:
        """Going past the pole, or past the exit to a warp zone, gains nothing. Nor does a side room."""
        if area == first_area:
            return min(x, self._end)
        if area == _YARD and str(self) in _PIPE_EXITS:
            return self._end + min(x, _YARD_FLAG) - _YARD_START
        return 0


LEVELS = {str(level): level for level in (Level(world, stage) for world in range(1, 9) for stage in range(1, 5))}


def parse_levels(value: object) -> tuple[Level, ...]:
    if value == "all":
        return tuple(LEVELS.values())
    names: Sequence[Any] = value if isinstance(value, Sequence) and not isinstance(value, str) else [value]
    if not names or not all(isinstance(name, str) and name in LEVELS for name in names):
        raise ValueError(f"level is {value!r}: give a world and a stage from 1-1 to 8-4, a list of those, or all")
    return tuple(LEVELS[name] for name in names)
