"""What lies ahead of Mario, read from the game's memory and put in ten words."""

from dataclasses import dataclass
from typing import Any

from envs.mario.console import is_on_ground, position

_TILE = 16
_SIGHT = 7  # Tiles.
_ROWS, _GROUND_ROW, _STATUS_BAR = 13, 10, 32
_PASSABLE = {0x00, 0x24, 0x25, 0x26, 0x5F, 0x60, 0xC2, 0xC3}  # Air, the flagpole, vines, hidden blocks and coins.


@dataclass(frozen=True)
class View:
    """Distances and heights are in tiles, and None where there is nothing in sight."""

    speed: int
    motion: str
    height: int
    wall: int | None
    wall_height: int | None
    gap: int | None
    foe: int | None
    foe_place: str | None
    next_foe: int | None

    def __str__(self) -> str:
        named = {
            "y": self.height,
            "wall": self.wall,
            "high": self.wall_height,
            "gap": self.gap,
            "foe": self.foe,
            "at": self.foe_place,
            "next": self.next_foe,
        }
        words = (f"{name}:{'-' if value is None else value}" for name, value in named.items())
        return f"speed:{self.speed} {self.motion} {' '.join(words)} >"


def look(ram: Any) -> View:
    x, y = position(ram)
    column = (x + _TILE // 2) // _TILE
    row = min((y + 24 - _STATUS_BAR) // _TILE, _GROUND_ROW)  # y is the top of tall Mario; small Mario is 24 lower.
    screen_left = (ram[0x71A] * 256 + ram[0x71C]) // _TILE
    columns = range(column, min(column + _SIGHT, screen_left + 16) + 1)  # Tiles past the screen are not loaded.

    wall = next((c for c in columns[1:] if _is_solid(ram, c, row)), None)
    gap = next((c for c in columns if not any(_is_solid(ram, c, r) for r in range(row, _ROWS))), None)
    foes = _foes_ahead(ram, x, y)
    speed, fall = _signed(ram[0x57]), _signed(ram[0x9F])
    return View(
        speed=-1 if speed < 0 else min(speed // 10, 4),
        motion="ground" if is_on_ground(ram) else "rising" if fall < 0 else "falling",
        height=min(_GROUND_ROW - row, 9),
        wall=None if wall is None else wall - column,
        wall_height=None if wall is None else next((h for h in (1, 2, 3) if not _is_solid(ram, wall, row - h)), 4),
        gap=None if gap is None else gap - column,
        foe=foes[0][0] if foes else None,
        foe_place=foes[0][1] if foes else None,
        next_foe=foes[1][0] if len(foes) > 1 else None,
    )


def _is_solid(ram: Any, column: int, row: int) -> bool:
    page, offset = divmod(column, 16)  # Memory holds two pages of 13 x 16 tiles, used in turn.
    return 0 <= row < _ROWS and ram[0x500 + (page % 2 * _ROWS + row) * 16 + offset] not in _PASSABLE


def _foes_ahead(ram: Any, x: int, y: int) -> list[tuple[int, str]]:
    """The distance and the place of each live enemy, nearest first."""
    offsets = []
    for slot in range(5):
        kind, state = ram[0x16 + slot], ram[0x1E + slot]
        is_enemy = ram[0x0F + slot] and kind < 0x24  # Higher kinds are lifts, flags and the like.
        is_beaten = state & 0x20 or (kind, state) == (6, 4)  # Knocked out, or a flattened Goomba.
        ahead = ram[0x6E + slot] * 256 + ram[0x87 + slot] - x
        if is_enemy and not is_beaten and -_TILE // 2 <= ahead < (_SIGHT + 1) * _TILE:
            offsets.append((ahead, ram[0xCF + slot] - 8 - y))
    return [
        (max(ahead, 0) // _TILE, "above" if below < -20 else "below" if below > 20 else "level")
        for ahead, below in sorted(offsets)
    ]


def _signed(byte: int) -> int:
    return byte - 256 if byte > 127 else byte
