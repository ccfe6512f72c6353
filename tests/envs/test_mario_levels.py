"""The 32 levels: which one is played, where each ends, and what finishing is worth."""

import math

import pytest
from gym_super_mario_bros._roms import smb1_rom_path

from nibble.envs.mario.console import RIGHT, B, Console, ending
from nibble.envs.mario.levels import LEVELS
from nibble.envs.mario.presses import PRESSES, read_presses, write_presses
from nibble.envs.mario.progress import Progress
from tests.envs.test_mario import assert_replays_in_the_unmodified_game, make, play, unmodified_game, winning_replies


def last_object_in_the_rom(world, stage):
    """The kind and the column of a level's flagpole, axe or last sideways pipe."""
    with open(smb1_rom_path(), "rb") as file:
        memory = bytes(0x8000) + file.read()[16:]
    skips_a_cutscene = world in (1, 2, 4, 7) and stage > 1
    area = memory[0x9CBC + memory[0x9CB4 + world - 1] + stage - 1 + skips_a_cutscene]
    number = memory[0x9D28 + (area >> 5 & 3)] + (area & 31)
    address, page, found = memory[0x9D2C + number] + 256 * memory[0x9D4E + number] + 2, 0, None
    while memory[address] != 0xFD:
        (column, row), (turns_page, kind) = divmod(memory[address], 16), divmod(memory[address + 1], 128)
        page = kind if row == 13 and kind < 64 else page + turns_page
        if row == 13 and kind in (0x41, 0x42):
            found = "end", page * 16 + column
        elif (row == 15 and kind >> 4 == 4) or (row < 12 and kind == 9):
            found = "pipe", page * 16 + column
        address += 2
    return found


def test_each_goal_is_where_the_rom_puts_it():
    assert len(LEVELS) == 32 and LEVELS["1-1"].goal == 3161
    for level in LEVELS.values():
        kind, column = last_object_in_the_rom(level.world, level.stage)
        assert level.goal == column * 16 - 7 + (kind == "pipe") * (3161 - 2816), level


@pytest.mark.parametrize("level", LEVELS.values(), ids=str)
def test_the_worst_finish_scores_above_the_furthest_failure(level):
    first, yard, side_room = (3, 9), (1, 5), (2, 2)
    start = failure = Progress(level, first, {first: 40})
    for area in (first, yard, side_room):
        failure = failure.after_press(area, 65_535, None)
    assert failure.score == 1 and start.after_press(first, 41, "flag").score == 1.5


def test_a_mario_whom_a_maze_sends_back_earns_only_what_he_covered():
    """The lower path of 4-4 is the wrong one. At x = 1,024 it sends him back by as much, here to just before 0."""
    presses = bytes.fromhex(
        "82838282408383838340408283828282828282828282828282828282828282"
        "82838383828282828282828282828282828282824040838240408340408383"
    )
    env = make(level="4-4", view="map")
    env.reset(seed=0)
    steps = [env.step(write_presses(bytes([press]))) for press in presses]
    assert -64 < min(step[4]["position"][0] for step in steps) < 0
    assert sum(step[1] for step in steps) == pytest.approx(1024 / LEVELS["4-4"].goal, abs=0.01)


def test_the_seed_picks_the_level():
    env = make(level=["1-1", "1-4", "1-2"])
    assert [env.reset(seed=seed)[1]["level"] for seed in (0, 1, 2, 3, 301)] == ["1-1", "1-4", "1-2", "1-1", "1-4"]
    assert {env.reset()[1]["level"] for _ in range(30)} == {"1-1", "1-4", "1-2"}


def test_the_seed_picks_the_delay_and_the_game_runs_through_it():
    env, other = (make(level="3-2", view="map", start_delay=40) for _ in range(2))
    starts = [env.reset(seed=seed)[1] for seed in range(8)]
    delays = [len(info["buttons"]) for info in starts]
    assert len(set(delays)) > 4 and max(delays) <= 40
    assert delays == [len(other.reset(seed=seed)[1]["buttons"]) for seed in range(8)]
    start, infos = env.reset(seed=delays.index(max(delays)))[1], []
    while not infos or "ending" not in infos[-1]:  # Into a Koopa that has walked since the level began.
        infos.append(env.step("run x8")[4])
    assert assert_replays_in_the_unmodified_game([start, *infos])["death"]
    assert infos[-1]["distance"] < play(["run x8"] * len(infos), level="3-2")[-1][4]["distance"]


def test_all_levels_share_one_budget_of_snapshots():
    levels = ["1-1", "1-4"]
    envs = [make(level=level, view="map", snapshots=5) for level in levels]
    for env, level in zip(envs, levels, strict=True):
        env.reset(seed=0)
        assert env.step("run x8") == play(["run x8"], level=level)[0]
    (game,) = {env.unwrapped._game for env in envs}
    assert game.cache_info().currsize == 5


@pytest.mark.slow
def test_every_level_starts_and_outlasts_the_longest_delay():
    env = make(level="all", view="map")
    for seed in range(32):
        assert env.reset(seed=seed)[1]["level"] == f"{seed // 4 + 1}-{seed % 4 + 1}"
        env.step("wait x8")
        text, _, terminated, _, info = env.step("wait x7")
        assert not terminated and info["distance"] == 40 and " ground" in text and "M" in text


@pytest.mark.slow
@pytest.mark.parametrize("level", ["1-1", "1-4"])
def test_the_end_is_seen_on_its_frame_wherever_that_falls_in_a_press(level):
    frames = b"".join(step[4]["buttons"] for step in play(winning_replies(level), level=level))
    console, last = Console(tuple(map(int, level.split("-")))), frames[-1]
    game = unmodified_game(level)
    console.play(frames[:-8])
    for buttons in frames[:-8]:
        game._frame_advance(buttons)
    assert [game.step(buttons)[4]["flag_get"] for buttons in frames[-8:]] == [False] * 7 + [True]
    for played in range(8):
        before = console.save()
        pressed = console.press(last, held=0)
        assert (ending(console.ram), len(pressed)) == ("flag", 8 - played)
        console.load(before)
        console.play(bytes([frames[played - 8]]))


@pytest.mark.parametrize("level", ["1-1", "1-4"])
def test_the_end_is_seen_wherever_it_falls_in_a_reply(level):
    presses = b"".join(map(read_presses, winning_replies(level)))
    for before in range(8):
        head, tail = presses[: -1 - before], presses[-1 - before :] + bytes([PRESSES["left"]]) * (7 - before)
        replies = [write_presses(head[start : start + 8]) for start in range(0, len(head), 8)]
        steps = play([*replies, write_presses(tail)], level=level)
        *_, terminated, truncated, info = steps[-1]
        assert (terminated, truncated, info["is_success"], info["ending"]) == (True, False, True, "flag")
        assert 8 * before < len(info["buttons"]) <= 8 * before + 8
        assert math.fsum(step[1] for step in steps) == 1.5


def test_the_flag_counts_when_the_castle_has_no_flag_of_its_own():
    """gym-super-mario-bros looks for the castle's flag among the enemies, where it gets a slot only if one is free."""
    frames = b"".join(step[4]["buttons"] for step in play(winning_replies("1-1")))
    console = Console((1, 1))
    console.play(frames[:-4])
    console.ram[0x0F:0x14], console.ram[0x16:0x1B] = bytes(5), bytes(5)
    assert len(console.press(RIGHT | B, held=0)) == 4 and ending(console.ram) == "flag"


def test_distance_goes_on_through_the_pipe_at_the_end_of_1_2():
    steps = play(winning_replies("1-2"), level="1-2")
    (pipe,) = [number for number, step in enumerate(steps) if len(step[4]["buttons"]) > 32]
    before, after, last = (steps[number][4] for number in (pipe - 1, pipe, -1))
    assert 0 < after["distance"] - before["distance"] < 200
    assert (last["position"][0], last["distance"], last["ending"]) == (3161, 166 * 16 - 7 + 345, "flag")
