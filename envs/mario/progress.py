"""An episode's score, and when it ends. The environment and the search keep the same tally."""

from dataclasses import dataclass, replace
from typing import Literal

from nibble.envs.mario.console import Area, Ending
from nibble.envs.mario.levels import Level

MAX_TURNS, MAX_IDLE_TURNS = 400, 12
_FLAG_BONUS = 0.5
_REWARD_GRID = 2**20  # Rewards on this grid add up exactly, so episodes that get equally far tie exactly.


@dataclass(frozen=True)
class Progress:
    level: Level
    first_area: Area
    furthest: dict[Area, int]
    """The greatest x in each area. A new one counts against being stuck even where it adds no distance."""
    game_ending: Ending | None = None
    turns: int = 0
    last_gain: int = 0
    """The number of the last turn that got further."""

    def after_press(self, area: Area, x: int, ending: Ending | None) -> "Progress":
        if x <= self.furthest.get(area, -1):
            return replace(self, game_ending=ending)
        return replace(self, game_ending=ending, furthest=self.furthest | {area: x}, last_gain=self.turns + 1)

    def after_turn(self) -> "Progress":
        return replace(self, turns=self.turns + 1)

    @property
    def distance(self) -> int:
        if self.game_ending == "flag":
            return self.level.goal  # An axe can be touched from a few pixels before it.
        return max(self.level.distance(self.first_area, area, x) for area, x in self.furthest.items())

    @property
    def score(self) -> float:
        share = round(self.distance / self.level.goal * _REWARD_GRID) / _REWARD_GRID
        return share + _FLAG_BONUS * (self.game_ending == "flag")

    @property
    def ending(self) -> Literal["dead", "flag", "stuck", "turns"] | None:
        if self.game_ending == "warp":
            return "stuck"  # Mario has left the level, so its flag is out of reach.
        if self.game_ending:
            return self.game_ending
        if self.turns - self.last_gain >= MAX_IDLE_TURNS:
            return "stuck"
        return "turns" if self.turns >= MAX_TURNS else None
