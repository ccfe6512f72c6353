"""Our processor against nes-py, the whole emulator: after every frame, all 2 KB of the game's memory are the same."""

import random

import pytest

from nibble.envs.mario.console import Console
from nibble.envs.mario.levels import LEVELS
from nibble.envs.mario.presses import PRESSES
from tests.envs.test_mario import play, unmodified_game, winning_replies
from tests.envs.test_mario_search import CLEARED


def assert_same_memory(level, frames, is_screen_on):
    console, game = Console((LEVELS[level].world, LEVELS[level].stage)), unmodified_game(level)
    flags = (game.ram[0x774], game.ram[0x722]) if is_screen_on else (1, 0)
    game.ram[0x774], game.ram[0x722] = console.ram[0x774], console.ram[0x722] = tuple(map(int, flags))
    assert len(frames) > 200
    for number, buttons in enumerate(frames):
        assert bytes(console.ram) == game.ram.tobytes(), f"before frame {number}"
        console.play(bytes([buttons]))
        game._frame_advance(buttons)


def winning_frames(level):
    return b"".join(step[4]["buttons"] for step in play(winning_replies(level), level=level))


@pytest.mark.parametrize("is_screen_on", [False, True])
def test_through_a_level_with_a_pipe(is_screen_on):
    assert_same_memory("1-2", winning_frames("1-2"), is_screen_on)


@pytest.mark.parametrize("level", ["2-2", "4-4", "8-3"])
def test_under_random_buttons_and_through_death(level):
    presses = random.Random(0).choices(list(PRESSES.values()), [8, 8, 1, 1, 1, 1, 1, 1], k=100)
    assert_same_memory(level, b"".join(bytes([press]) * 8 for press in presses), is_screen_on=False)


@pytest.mark.accept
@pytest.mark.parametrize("is_screen_on", [False, True])
@pytest.mark.parametrize("level", CLEARED)
def test_through_every_level_that_the_search_clears(level, is_screen_on):
    assert_same_memory(level, winning_frames(level), is_screen_on)
