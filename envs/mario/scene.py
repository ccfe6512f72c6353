"""The tiles and the moving things around Mario, as the game's memory has them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from nibble.envs.mario.console import is_in_water, x_of

TILE, ROWS, STATUS_BAR = 16, 13, 32
FLOOR = 176  # The y of a Mario who stands on the lowest floor.
PASSABLE = {0x00, 0x24, 0x25, 0x26, 0x5F, 0x60, 0xC2, 0xC3}  # Air, the flagpole, vines, hidden blocks and coins.

Kind = Literal["lift", "prize", "enemy", "spiky", "plant", "fire"]

_GOOMBA, _PODOBOO, _PLANT, _SPINY, _FLAME, _BOWSER, _PRIZE, _BULLET = 0x06, 0x0C, 0x0D, 0x12, 0x15, 0x2D, 0x2E, 0x33
_FIRE_BARS, _LONG_FIRE_BAR, _LIFTS, _SMALL_LIFTS = range(0x1B, 0x20), 0x1F, range(0x24, 0x2D), (0x2B, 0x2C)
_LIFT_WIDTHS = {4: 24, 5: 48, 6: 32}  # By the number of its bounding box.


@dataclass(frozen=True)
class Thing:
    """A point of something that moves, in the pixels of `position`. Anything larger than a tile has several."""

    kind: Kind
    x: int
    y: int


def column_of_tiles(ram: Any, column: int) -> bytes:
    page, offset = divmod(column, 16)  # Memory holds two pages of 13 x 16 tiles, used in turn.
    top = 0x500 + page % 2 * ROWS * 16 + offset
    return bytes(ram[top : top + ROWS * 16 : 16])


def tile(ram: Any, column: int, row: int) -> int:
    return column_of_tiles(ram, column)[row] if 0 <= row < ROWS else 0


def is_beaten(ram: Any, slot: int) -> bool:
    """Knocked out, or a flattened Goomba."""
    kind, state = ram[0x16 + slot], ram[0x1E + slot]
    return bool(state & 0x20) or (kind, state) == (_GOOMBA, 4)


def things(ram: Any) -> Iterator[Thing]:
    for slot in range(6):
        if ram[0x0F + slot] == 1:  # Otherwise the slot is free, or only lends its sprites to another.
            yield from _in_slot(ram, slot)
    for slot in range(9):
        if ram[0x2A + slot] & 0x80:  # A hammer, and not a coin.
            x, y = ram[0x7A + slot] * 256 + ram[0x93 + slot], (ram[0xC2 + slot] - 1) * 256 + ram[0xDB + slot]
            yield Thing("fire", x + 8, y + 8)


def _in_slot(ram: Any, slot: int) -> list[Thing]:
    kind = ram[0x16 + slot]
    x, y = x_of(ram[0x6E + slot], ram[0x87 + slot]), (ram[0xB6 + slot] - 1) * 256 + ram[0xCF + slot]
    if kind in _FIRE_BARS:
        angle = ram[0xA0 + slot] * math.tau / 32  # Clockwise from upright.
        radii = range(0, 8 * (12 if kind == _LONG_FIRE_BAR else 6), 8)
        return [Thing("fire", x + 4 + round(r * math.sin(angle)), y + 4 - round(r * math.cos(angle))) for r in radii]
    if kind in _LIFTS:
        tops = (y % 256, (y + 128) % 256) if kind in _SMALL_LIFTS else (y,)  # Small ones come in pairs.
        width = _LIFT_WIDTHS[ram[0x49A + slot]]
        return [Thing("lift", x + along, top + 8) for top in tops for along in range(8, width - 7, 8)]
    if kind == _PRIZE:
        return [Thing("prize", x + 8, y + 16)]
    if kind == _FLAME:
        return [Thing("fire", x + along, y + 4) for along in (4, 20)]
    if is_beaten(ram, slot):
        return []
    if kind == _BOWSER:
        return [Thing("spiky", x + along, y + down) for along in (8, 24) for down in (8, 24)]
    if kind == _PLANT:
        return [Thing("plant", x + 8, y + down) for down in (4, 16)]
    if kind == _PODOBOO:
        return [Thing("fire", x + 8, y + 16)]
    if kind < _FLAME or kind == _BULLET:
        return [Thing("spiky" if kind == _SPINY or is_in_water(ram) else "enemy", x + 8, y + 16)]
    return []
