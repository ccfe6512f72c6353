"""The map, against what the unmodified game draws: its pixels, and the sprites that it hands to the picture chip."""

from collections import Counter

import numpy as np
import pytest

from nibble.envs.mario.console import Console
from tests.envs.test_mario import make, play, unmodified_game, winning_replies

TERRAIN = "#?v>S"
# Which tiles of the game's sprite sheet show what.
SPRITES = {
    "E": [*range(0x69, 0x74), *range(0xA0, 0xAA)],  # Koopas and Goombas.
    "X": [0xE5, 0xE6, 0xEB, 0xEC, 0xED, 0xEE, *range(0xBE, 0xCB)],  # Plants and Bowser.
    "*": [0x51, 0x52, 0x53, 0x64, 0x65],  # Bowser's flame, and the balls of a fire bar.
    "=": [0x5B],
}


def cells_of(text):
    """The symbol at each column of the level and row of the screen."""
    status, *rows = text.splitlines()
    rows = ["." * 13] * (13 - len(rows)) + rows
    first = int(float(status.split()[0].removeprefix("x:"))) - next(row.index("M") for row in rows if "M" in row)
    return {(first + across, 2 + down): symbol for down, row in enumerate(rows) for across, symbol in enumerate(row)}


def left_edge(ram):
    return int(ram[0x71A]) * 256 + int(ram[0x71C])


def sprites_in(ram):
    table = ram[0x204:0x300].reshape(-1, 4).tolist()
    return [(left_edge(ram) + x + 4, y + 4, tile) for y, tile, _, x in table if y < 240]


def scenes(level):
    """For each turn but the last: the map's text, the picture, the x of its left edge, and two sets of sprites.

    A busy frame can end while the game is placing them. With the screen off it is done sooner, but leaves old ones
    behind. So the first set may lack some, and the second may have too many.
    """
    game, quick = unmodified_game(level), Console(tuple(map(int, level.split("-"))))
    waiting = None
    for text, *_, info in play(winning_replies(level), level=level):
        for buttons in info["buttons"]:
            game._frame_advance(buttons)
            if waiting:  # The picture is a frame behind the memory.
                yield waiting[0], game.screen.astype(int), *waiting[1:]
                waiting = None
        quick.play(info["buttons"])
        quick._turn_screen_off()
        waiting = text, left_edge(game.ram), sprites_in(game.ram), sprites_in(np.asarray(quick.ram))


def looks_solid(pixels, is_overground):
    red, green, blue = pixels.transpose(2, 0, 1)
    if not is_overground:
        is_lava = (red > 200) & (green < 80)
        return ((pixels.sum(2) > 0) & ~is_lava).mean() > 0.55
    # Hills and bushes are green too, but only a pipe has the same stripes in both greens all the way down.
    is_light, is_dark = (green > 200) & (blue < 100) & (red < green), (red < 50) & (green > 100) & (blue < 100)
    is_pipe = is_light[5:12].all(0).any() and is_dark[5:12].all(0).any()
    return is_pipe or ((red > green) & (green > blue)).mean() > 0.5


def is_near(cell, x, y):
    """A thing gets the tile of its middle, so its parts reach into the tiles around."""
    return abs(cell[0] * 16 + 8 - x) <= 20 and abs(cell[1] * 16 + 8 - y) <= 22


@pytest.mark.slow
@pytest.mark.parametrize(
    ("level", "last_column", "symbols"), [("1-1", 197, "#?v~E"), ("1-2", 168, "#?~EX="), ("1-4", 140, "#~X*=")]
)
def test_the_map_shows_what_the_screen_shows(level, last_column, symbols):
    """Past `last_column` is scenery that looks like a wall."""
    checked = Counter()
    for text, picture, left, surely_drawn, sprites in scenes(level):
        cells = cells_of(text)
        for (column, row), symbol in cells.items():
            if not (left <= column * 16 <= left + 240 and column <= last_column):
                continue
            if symbol == "*" and column * 16 > left + 192:
                continue  # The game draws no part of a fire bar until its pivot is on the screen.
            near = {tile for x, y, tile in sprites if is_near((column, row), x, y)}
            if symbol in SPRITES:
                assert near & set(SPRITES[symbol]), (text, column, row)
            elif symbol == "M":
                assert any(tile < 0x50 or tile in range(0x90, 0x94) for tile in near) or row == 2, text
            elif not near and symbol in ".~" + TERRAIN:
                pixels = picture[row * 16 : row * 16 + 16, column * 16 - left : column * 16 - left + 16]
                assert looks_solid(pixels, level == "1-1") == (symbol in TERRAIN), (text, column, row)
            else:
                continue
            checked[symbol] += 1

        for x, y, tile in surely_drawn:
            around = {symbol for cell, symbol in cells.items() if is_near(cell, x, y)}
            is_inside = all((x // 16 + step, y // 16) in cells for step in (-1, 1))
            for symbol in (symbol for symbol, tiles in SPRITES.items() if tile in tiles and is_inside):
                is_in_pipe = symbol == "X" and cells[x // 16, y // 16] in TERRAIN
                assert around & {symbol, "M"} or is_in_pipe, (text, x, y, tile)
    assert checked["."] > 1500 and checked["#"] > 500 and all(checked[symbol] for symbol in symbols), checked


@pytest.mark.slow
@pytest.mark.parametrize("level", ["1-1", "1-4"])
def test_mario_stands_on_what_the_map_calls_solid(level):
    standing = [cells_of(step[0]) for step in play(winning_replies(level), level=level) if " ground" in step[0]]
    assert len(standing) > 8
    for cells in standing:
        column, row = max(cell for cell, symbol in cells.items() if symbol == "M")
        assert {cells[column + step, row + 1] for step in (-1, 0, 1)} & set(TERRAIN + "="), cells


def test_the_map_has_the_landmarks_of_the_levels():
    """From the levels' maps. The second pit of 1-1 is three tiles wide, and its fourth pipe leads down."""
    for level, landmarks in {
        "1-1": {(16, 9): "?", (28, 11): "#", (57, 9): "v", (85, 14): "#", (86, 14): "~", (88, 14): "~", (198, 5): "F"},
        "1-2": {(166, 9): ">"},
        "1-4": {(13, 14): "~", (141, 8): "A"},
    }.items():
        seen = {item for step in play(winning_replies(level), level=level) for item in cells_of(step[0]).items()}
        assert seen >= landmarks.items()


def test_the_rules_explain_every_symbol_that_a_map_shows():
    rules = make(view="map").reset()[1]["system_prompt"]
    for level in ("1-1", "1-4"):
        shown = {symbol for step in play(winning_replies(level), level=level) for symbol in cells_of(step[0]).values()}
        assert all(f"\n{symbol} " in rules for symbol in shown)
