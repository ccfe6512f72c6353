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
    stretch: range | None = None
    """The distances that the episode is to cover, if not those up to the flag."""
    has_landed: bool = False
    """Beyond the stretch."""

    def after_press(self, area: Area, x: int, ending: Ending | None) -> "Progress":
        if x <= self.furthest.get(area, -1):
            return replace(self, game_ending=ending)
        return replace(self, game_ending=ending, furthest=self.furthest | {area: x}, last_gain=self.turns + 1)

    def after_turn(self, is_on_ground: bool = False) -> "Progress":
        has_landed = bool(self.stretch and is_on_ground and self.distance >= self.stretch.stop)
        return replace(self, turns=self.turns + 1, has_landed=has_landed and not self.game_ending)

    def for_stretch(self, pixels: int) -> "Progress":
        return replace(self, stretch=range(self.distance, min(self.distance + pixels, self.level.goal)))

    @property
    def distance(self) -> int:
        if self.game_ending == "flag":
            return self.level.goal  # An axe can be touched from a few pixels before it.
        return max(self.level.distance(self.first_area, area, x) for area, x in self.furthest.items())

    @property
    def score(self) -> float:
        way = self.stretch or range(self.level.goal)
        share = round(min((self.distance - way.start) / len(way), 1) * _REWARD_GRID) / _REWARD_GRID
        return share + _FLAG_BONUS * (self.game_ending == "flag" or self.has_landed)

    @property
    def ending(self) -> Literal["dead", "flag", "stretch", "stuck", "turns"] | None:
        if self.game_ending == "warp":
            return "stuck"  # Mario has left the level, so its flag is out of reach.
        if self.game_ending:
            return self.game_ending
        if self.has_landed:
            return "stretch"
        if self.turns - self.last_gain >= MAX_IDLE_TURNS:
            return "stuck"
        return "turns" if self.turns >= MAX_TURNS else None
