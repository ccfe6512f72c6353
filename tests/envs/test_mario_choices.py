"""The arguments that make Mario easier to learn: the window, the gauges, the lookahead, slips, starts and stretches."""

import hashlib
import math

import pytest

from nibble.envs.mario.game import cached_game, start_of
from nibble.envs.mario.levels import LEVELS
from nibble.envs.mario.lookahead import Lookahead
from nibble.envs.mario.presses import read_presses, write_presses
from tests.envs.test_mario import (
    assert_replays_in_the_unmodified_game,
    make,
    play,
    teacher_episode,
    unmodified_game,
    winning_replies,
)
from tests.envs.test_mario_map import cells_of

CAREFUL = {"view": "map", "teacher": "search", "lookahead": 7, "pace": "walk", "presses": 1}


def test_the_default_map_and_search_are_those_that_users_adapters_learned():
    """The digest is that of the environment before it had any of these arguments."""
    env, seen = make(view="map", teacher="search", search_noise=0.1, start_delay=60, level=["1-1", "1-4"]), []
    for seed in (0, 1):
        text, info = env.reset(seed=seed)
        seen += [info["system_prompt"], text]
        while "ending" not in info:
            text, reward, _, _, info = env.step(reply := env.unwrapped.teacher())
            seen += [reply, text, reward]
    assert hashlib.sha256(repr(seen).encode()).hexdigest()[:16] == "686e06b39db91cf0"


@pytest.mark.parametrize(("columns", "rows", "behind", "above"), [(8, 8, 1, 3), (9, 11, 1, 5)])
def test_a_window_shows_the_maps_tiles_around_mario(columns, rows, behind, above):
    replies = winning_replies("1-1")
    for (whole, *_), (window, *_) in zip(play(replies), play(replies, columns=columns, rows=rows), strict=True):
        cells, lines = cells_of(whole), window.splitlines()[1:]
        assert [len(line) for line in lines] == [columns] * rows and lines[above][behind] == "M"
        column, row = max(cell for cell, symbol in cells.items() if symbol == "M")
        for down, line in enumerate(lines):
            # Over the screen is air, and under it the last row goes on.
            at = row - above + down
            wanted = ["." if at < 2 else cells[column - behind + n, min(at, 14)] for n in range(columns)]
            assert line == "".join(wanted), (whole, window)


def test_the_gauges_agree_with_the_unmodified_game():
    game, seen = unmodified_game("1-1"), []
    for text, *_, info in play(["walk x3", "jump", "jump", "jump", "walk", "walk"], gauges=["rise", "y", "offset"]):
        for buttons in info["buttons"]:
            *_, real = game.step(buttons)
        rise, y, offset = (float(word.partition(":")[2]) for word in text.splitlines()[0].split())
        assert y == pytest.approx((176 - real["y_pixel"]) / 16, abs=0.1)
        assert offset == int((real["x_pos"] + 8) % 16 / 1.6)
        seen.append((rise > 0) - (rise < 0))
    assert seen == [0, 1, 1, 1, -1, -1]


def test_the_rules_name_the_gauges_that_are_shown_and_can_be_left_out():
    rules = make(view="map", gauges=["y", "motion"], rows=8).reset()[1]["system_prompt"]
    assert "Mario's height above the floor in tiles, his motion, and a map" in rules and "moves with him" in rules
    assert "system_prompt" not in make(view="map", rules=False).reset()[1]


@pytest.mark.parametrize("presses", [1, 3])
def test_with_a_lookahead_the_teacher_walks_to_the_flag_in_replies_of_that_length(presses):
    env, replies = make(**CAREFUL | {"presses": presses}), []
    infos = [env.reset(seed=0)[1]]
    while "ending" not in infos[-1]:
        replies.append(env.unwrapped.teacher())
        infos.append(env.step(replies[-1])[4])
    assert infos[-1]["is_success"] and {len(read_presses(reply)) for reply in replies[:-1]} == {presses}
    assert sum("run" in reply for reply in replies) < 5


def test_the_lookahead_jumps_a_press_before_it_must():
    """At the first Goomba of 1-1: one more step still leaves time to jump, and two do not."""
    env, steps = make(**CAREFUL), 0
    env.reset(seed=0)
    while (reply := env.unwrapped.teacher()) == "walk":
        steps += 1
        env.step(reply)
    assert reply == "jump"

    def survives(late):
        return not any(step[2] for step in play(["walk"] * (steps + late) + ["jump"] * 2 + ["walk"] * 2))

    assert [survives(late) for late in range(3)] == [True, True, False]


def test_the_teacher_keeps_its_clearance_from_the_goombas_of_the_unmodified_game():
    def nearest(clearance):
        *steps, last = teacher_episode(make(**CAREFUL, clearance=clearance), 0)
        assert last[4]["is_success"]
        game, gaps = unmodified_game("1-1"), []
        for *_, info in steps[:100]:
            for buttons in info["buttons"]:
                *_, real = game.step(buttons)
            for slot in range(5):
                used, kind, state, page, x, y = (int(game.ram[at + slot]) for at in (15, 22, 30, 0x6E, 0x87, 0xCF))
                if (used, kind, state) == (1, 6, 0) and abs(y - real["y_pixel"]) <= 8:
                    gaps.append(page * 256 + x - real["x_pos"])
        return min(gap for gap in gaps if gap > 0)

    assert nearest(0) < 48 <= nearest(48)


def test_where_no_plan_keeps_the_clearance_the_teacher_presses_as_it_would_without():
    now, game = start_of(LEVELS["5-1"], 0), cached_game(1000)
    plain, wary = Lookahead(game, 7, "walk"), Lookahead(game, 7, "walk", 48)
    while wary.gets_through(now, clearance=48):
        now = game(now, plain.press(now))
    assert not now.ending and wary.press(now) == plain.press(now) is not None


def test_the_teacher_slips_and_recovers_and_a_player_never_slips():
    env, replies, infos = make(**CAREFUL, slips=0.5), [], []
    env.reset(seed=0)
    while not infos or "ending" not in infos[-1]:
        replies.append(env.unwrapped.teacher())
        infos.append(env.step(replies[-1])[4])
    pressed = [write_presses(info["buttons"][-1:]) for info in infos[:-1]]
    assert infos[-1]["is_success"] and 0.1 < sum(map(str.__ne__, replies, pressed)) / len(pressed) < 0.5
    env.reset(seed=0)
    assert [env.step(reply)[4] for reply in pressed] == infos[:-1]


def test_a_start_from_anywhere_is_picked_by_the_seed_and_reached_in_the_unmodified_game():
    env, other = (make(view="map", teacher="search", start_anywhere=True) for _ in range(2))
    starts = [env.reset(seed=seed) for seed in range(30)]
    assert starts == [other.reset(seed=seed) for seed in range(30)]
    assert {info["distance"] // 800 for _, info in starts} == {0, 1, 2, 3}
    assert all(" ground" in text for text, _ in starts)
    assert_replays_in_the_unmodified_game([min((info for _, info in starts if info["distance"] > 500), key=str)])


def test_from_the_middle_only_the_rest_of_the_level_is_paid():
    env = make(view="map", teacher="search", start_anywhere=True)
    start = env.reset(seed=1)[1]["distance"]
    assert start > 100
    assert math.fsum(step[1] for step in teacher_episode(env, 1)) == pytest.approx(1.5 - start / 3161, abs=1e-5)


def test_all_who_finish_a_stretch_tie_and_a_death_earns_its_share():
    for replies in (["run"] * 9, ["walk"] * 12, ["run x3", "jump x4", "run x4"]):
        steps = play(replies, stretch=100)
        end = next(number for number, step in enumerate(steps) if step[2])
        text, *_, info = steps[end]
        assert (info["ending"], info["is_success"]) == ("stretch", False) and " ground" in text
        assert math.fsum(step[1] for step in steps[: end + 1]) == 1.5
    *_, last = steps = play(["run x8"] * 2, stretch=1000)
    assert last[4]["ending"] == "dead"
    assert math.fsum(step[1] for step in steps) == pytest.approx((last[4]["distance"] - 40) / 1000, abs=1e-5)


def test_a_stretch_ends_at_the_flag_if_that_comes_first():
    steps = play(winning_replies("1-1"), stretch=5000)
    assert steps[-1][4]["ending"] == "flag" and math.fsum(step[1] for step in steps) == 1.5


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"columns": 17}, "columns is 17: give a whole number from 4 to 15"),
        ({"rows": 0}, "rows is 0: give a whole number from 3 to 13, or null"),
        ({"gauges": "x"}, "gauges is 'x': give a list of x, offset"),
        ({"gauges": ["x", "z"]}, "gauges is .*: give a list of"),
        ({"rules": "no"}, "rules is 'no': give true or false"),
        ({"start_anywhere": 0.5}, "start_anywhere is 0.5: give true or false"),
        ({"stretch": 0}, "stretch is 0: give a whole number of at least 1"),
        ({"presses": 9}, "presses is 9: give a whole number from 1 to 8"),
        ({"clearance": -1}, "clearance is -1: give a whole number from 0 to 48"),
        ({"view": "map", "teacher": "search", "clearance": 28}, "clearance is 28: give a lookahead too"),
        ({"pace": "fly"}, "pace is 'fly': give run or walk"),
        ({"rows": 8}, "rows is 8: give view: map too"),
        ({"view": "map", "lookahead": 7}, "lookahead is 7: give view: map and teacher: search too"),
        ({"view": "map", "teacher": "search", "slips": 0.1}, "slips is 0.1: give a lookahead too"),
        (
            {"view": "map", "lookahead": 7, "pace": "walk", "slips": 0.3},
            'or set lookahead: null, pace: "run", slips: 0.0',
        ),
        ({"start_anywhere": True}, "start_anywhere is True: give teacher: search too"),
        ({"colums": 8}, "colums"),
    ],
)
def test_a_wrong_or_idle_argument_is_named(args, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make(**args)


def test_a_wider_map_shows_more_of_what_lies_ahead():
    """The first pipe of 1-1 is at column 28."""

    def first_sight(columns):
        steps = play(
            [write_presses([press]) for reply in winning_replies("1-1")[:6] for press in read_presses(reply)],
            columns=columns,
        )
        return next(step[4]["position"][0] for step in steps if cells_of(step[0]).get((28, 11)) == "#")

    assert first_sight(15) < first_sight(13) < first_sight(8) < 28 * 16
