"""What lies ahead of Mario, read from the game's memory and put in ten words."""

from dataclasses import dataclass
from typing import Any

from nibble.envs.mario.console import motion, position, screen_left, velocity, x_of
from nibble.envs.mario.scene import PASSABLE, ROWS, STATUS_BAR, TILE, is_beaten, tile

_SIGHT = 7  # Tiles.
_GROUND_ROW = 10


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
    column = (x + TILE // 2) // TILE
    row = min((y + 24 - STATUS_BAR) // TILE, _GROUND_ROW)  # y is the top of tall Mario; small Mario is 24 lower.
    edge = screen_left(ram) // TILE
    columns = range(column, min(column + _SIGHT, edge + 16) + 1)  # Tiles past the screen are not loaded.

    wall = next((c for c in columns[1:] if _is_solid(ram, c, row)), None)
    gap = next((c for c in columns if not any(_is_solid(ram, c, r) for r in range(row, ROWS))), None)
    foes = _foes_ahead(ram, x, y)
    speed, _ = velocity(ram)
    return View(
        speed=-1 if speed < 0 else min(speed // 10, 4),
        motion=motion(ram),
        height=min(_GROUND_ROW - row, 9),
        wall=None if wall is None else wall - column,
        wall_height=None if wall is None else next((h for h in (1, 2, 3) if not _is_solid(ram, wall, row - h)), 4),
        gap=None if gap is None else gap - column,
        foe=foes[0][0] if foes else None,
        foe_place=foes[0][1] if foes else None,
        next_foe=foes[1][0] if len(foes) > 1 else None,
    )


def _is_solid(ram: Any, column: int, row: int) -> bool:
    return tile(ram, column, row) not in PASSABLE


def _foes_ahead(ram: Any, x: int, y: int) -> list[tuple[int, str]]:
    """The distance and the place of each live enemy, nearest first."""
    offsets = []
    for slot in range(5):
        is_enemy = ram[0x0F + slot] and ram[0x16 + slot] < 0x24  # Higher kinds are lifts, flags and the like.
        ahead = x_of(ram[0x6E + slot], ram[0x87 + slot]) - x
        if is_enemy and not is_beaten(ram, slot) and -TILE // 2 <= ahead < (_SIGHT + 1) * TILE:
            offsets.append((ahead, ram[0xCF + slot] - 8 - y))
    return [
        (max(ahead, 0) // TILE, "above" if below < -20 else "below" if below > 20 else "level")
        for ahead, below in sorted(offsets)
    ]
