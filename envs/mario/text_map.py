"""The view for language models: a map with a character for each tile, and the rules that explain it."""

from dataclasses import dataclass
from itertools import dropwhile
from typing import Any

from nibble.envs.mario.console import is_in_water, motion, position, screen_left, velocity
from nibble.envs.mario.presses import MAX_PRESSES
from nibble.envs.mario.progress import MAX_IDLE_TURNS
from nibble.envs.mario.scene import FLOOR, PASSABLE, ROWS, STATUS_BAR, TILE, Kind, column_of_tiles, things, tile

WIDTHS, HEIGHTS = range(4, 16), range(3, ROWS + 1)
_LOADED = 20  # Columns from the screen's left edge that memory always holds.
GAUGES = {
    "x": "x in tiles",
    "offset": "offset within his tile, in tenths",
    "y": "height above the floor in tiles",
    "speed": "speed (4 is a full run, below 0 is leftwards)",
    "rise": "upward speed (5 is a running jump, below 0 is downwards)",
    "motion": "motion",
}

_RULES = f"""\
You are playing Super Mario Bros. Go right, and reach the flag or the axe alive.

Each turn shows Mario's {{gauges}}, and a map with one character for each tile. {{rows}}
M Mario
. air
# solid
~ pit or lava: falling in kills
= moving lift
E enemy: land on it or avoid it
X enemy that cannot be stomped
* fire or hammer
? block with a prize
o coin
+ power-up
S spring: start a jump while it is pressed down
v pipe that goes down
> pipe to walk into
F flag
A axe

Reply with 1 to {MAX_PRESSES} presses, such as: run x2, jump x3, run
Each lasts 8 frames, in which a full run covers 1.25 tiles.
run: run right
walk: walk right
jump: jump while running right. Repeat it to go higher: four in a row make a full jump. In water each is a stroke.
hop: jump with no direction
back: jump to the left
left: walk left, or brake
down: duck, or enter the v pipe that you stand on
wait: press nothing

The screen never scrolls back. In some castles a wrong path leads back to an earlier place. \
The game ends after {MAX_IDLE_TURNS} turns without getting further."""

_TILES = {
    code: symbol
    for symbol, codes in {
        ".": PASSABLE,
        "o": (0xC2, 0xC3),
        "?": (0xC0, 0xC1),
        "v": (0x10, 0x11),
        ">": (0x1F, 0x6C),
        "S": (0x67, 0x68),
        "F": (0x24, 0x25),
        "A": (0xC5,),
    }.items()
    for code in codes
}
_SYMBOLS = "".join(_TILES.get(code, "#") for code in range(256))
# Where two share a tile, the later one shows.
_THINGS: dict[Kind, str] = {"prize": "+", "lift": "=", "enemy": "E", "plant": "X", "spiky": "X", "fire": "*"}


@dataclass(frozen=True)
class MapView:
    columns: int = 13
    rows: int | None = None
    """A window that moves up and down with Mario. None is the screen, from its first row that is not empty."""
    gauges: tuple[str, ...] = ("x", "speed", "motion")

    @property
    def rules(self) -> str:
        rows = "It moves with him." if self.rows else "Empty rows at the top are left out."
        return _RULES.format(gauges=", his ".join(GAUGES[name] for name in self.gauges), rows=rows)

    def draw(self, ram: Any) -> str:
        x, y = position(ram)
        column, edge = (x + TILE // 2) // TILE, screen_left(ram) // TILE
        behind = min(max(self.columns - 10, 1), 3)
        first = min(max(column - behind, edge), edge + _LOADED - self.columns)
        grid = _scenery(ram, range(first, first + self.columns))
        is_tall = ram[0x754] == 0 and not ram[0x714]  # Big, and not ducking.
        for down in (8, 24) if is_tall else (24,):
            feet = min(max(_row(y + down), 0), ROWS - 1)
            grid[feet][min(max(column - first, 0), self.columns - 1)] = "M"
        rows = ["".join(row) for row in grid]
        if self.rows:  # A pit and the ground go on below the screen.
            top, below = feet - (self.rows - 1) // 2, rows[-1].replace("M", "~")
            shown = range(top, top + self.rows)
            rows = ["." * self.columns if row < 0 else rows[row] if row < ROWS else below for row in shown]
        else:
            rows = list(dropwhile(lambda row: not row.strip("."), rows))
        return "\n".join([self._status(ram), *rows])

    def _status(self, ram: Any) -> str:
        (x, y), (speed, fall) = position(ram), velocity(ram)
        tenths = (x + TILE // 2) * 10 // TILE  # Rounded down, so that the whole part is M's column.
        values = {"x": tenths / 10, "offset": tenths % 10, "y": (FLOOR - y) * 10 // TILE / 10}
        values |= {"speed": int(speed / 10), "rise": -fall}
        words = (motion(ram) if name == "motion" else f"{name}:{values[name]}" for name in self.gauges)
        return " ".join(words) + " in water" * is_in_water(ram)


def _scenery(ram: Any, columns: range) -> list[list[str]]:
    by_column = [column_of_tiles(ram, column).decode("latin-1").translate(_SYMBOLS) for column in columns]
    grid = [list(row) for row in zip(*by_column, strict=True)]
    grid[-1] = ["~" if symbol == "." else symbol for symbol in grid[-1]]
    for thing in sorted(things(ram), key=lambda thing: list(_THINGS).index(thing.kind)):
        row, column = _row(thing.y), thing.x // TILE
        is_in_pipe = thing.kind == "plant" and tile(ram, column, row) not in PASSABLE
        if 0 <= row < ROWS and column in columns and not is_in_pipe:
            grid[row][column - columns.start] = _THINGS[thing.kind]
    return grid


def _row(y: int) -> int:
    return (y - STATUS_BAR) // TILE
