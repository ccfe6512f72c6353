"""The view for language models: a map with a character for each tile, and the rules that explain it."""

from typing import Any

from nibble.envs.mario.console import is_in_water, is_on_ground, position, screen_left, velocity
from nibble.envs.mario.presses import MAX_PRESSES
from nibble.envs.mario.progress import MAX_IDLE_TURNS
from nibble.envs.mario.scene import PASSABLE, ROWS, STATUS_BAR, TILE, Kind, things, tile

WIDTH, _BEHIND = 13, 3
_LOADED = 20  # Columns from the screen's left edge that memory always holds.

RULES = f"""\
You are playing Super Mario Bros. Go right, and reach the flag or the axe alive.

Each turn shows Mario's x in tiles, his speed (4 is a full run, below 0 is leftwards), his motion, and a map with one \
character for each tile. Empty rows at the top are left out.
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
# Where two share a tile, the later one shows.
_THINGS: dict[Kind, str] = {"prize": "+", "lift": "=", "enemy": "E", "plant": "X", "spiky": "X", "fire": "*"}


def draw(ram: Any) -> str:
    x, y = position(ram)
    column, edge = (x + TILE // 2) // TILE, screen_left(ram) // TILE
    first = min(max(column - _BEHIND, edge), edge + _LOADED - WIDTH)
    grid = [[_TILES.get(tile(ram, first + across, row), "#") for across in range(WIDTH)] for row in range(ROWS)]
    grid[-1] = ["~" if symbol == "." else symbol for symbol in grid[-1]]

    for thing in sorted(things(ram), key=lambda thing: list(_THINGS).index(thing.kind)):
        row, across = _row(thing.y), thing.x // TILE - first
        is_in_pipe = thing.kind == "plant" and tile(ram, first + across, row) not in PASSABLE
        if 0 <= row < ROWS and 0 <= across < WIDTH and not is_in_pipe:
            grid[row][across] = _THINGS[thing.kind]

    is_tall = ram[0x754] == 0 and not ram[0x714]  # Big, and not ducking.
    for down in (8, 24) if is_tall else (24,):
        grid[min(max(_row(y + down), 0), ROWS - 1)][min(max(column - first, 0), WIDTH - 1)] = "M"
    rows = ["".join(row) for row in grid]
    top = next(number for number, row in enumerate(rows) if row.strip("."))
    return "\n".join([_status(ram), *rows[top:]])


def _row(y: int) -> int:
    return (y - STATUS_BAR) // TILE


def _status(ram: Any) -> str:
    speed, fall = velocity(ram)
    motion = "ground" if is_on_ground(ram) else "rising" if fall < 0 else "falling"
    tenths = (position(ram)[0] + TILE // 2) * 10 // TILE  # Rounded down, so that the whole part is M's column.
    return f"x:{tenths / 10} speed:{int(speed / 10)} {motion}" + " in water" * is_in_water(ram)
