"""The search teacher."""

import re

import pytest

from nibble.envs.mario.game import after
from nibble.envs.mario.presses import ACTIONS
from nibble.envs.mario.search import SearchFailed
from nibble.rl.recipe.loading import load_recipe, shipped_recipes
from tests.envs.test_mario import (
    assert_replays_in_the_unmodified_game,
    make,
    play,
    teacher_episode,
    unmodified_game,
    winning_replies,
)
from tests.support.paths import ROOT

_MANUAL = (ROOT / "docs" / "mario.md").read_text()
CLEARED = re.findall(r"\d-\d", re.search(r"^\| cleared \|.*", _MANUAL, re.MULTILINE)[0])


@pytest.mark.slow
@pytest.mark.parametrize("level", ["1-1", "1-2", "1-4"])
def test_its_buttons_clear_the_unmodified_game(level):
    infos = [step[4] for step in play(winning_replies(level), level=level)]
    assert assert_replays_in_the_unmodified_game(infos)["flag_get"] and infos[-1]["invalid_actions"] == 0
    assert infos[-1]["distance"] - infos[-2]["distance"] < 120  # The goal is where the level really ends.


@pytest.mark.accept
@pytest.mark.parametrize("level", CLEARED)
def test_it_clears_each_level_that_the_manual_lists(level):
    """Positions on the way are not compared: with the screen on, a busy frame can end before Mario is moved."""
    game = unmodified_game(level)
    game._did_step = lambda done: None  # It would cut the passage through a pipe short.
    frames = b"".join(step[4]["buttons"] for step in play(winning_replies(level), level=level))
    assert [game.step(buttons)[4]["flag_get"] for buttons in frames] == [False] * (len(frames) - 1) + [True]


def test_the_recipes_ask_it_only_for_levels_that_it_clears():
    envs = [load_recipe(name).env for name in shipped_recipes() if not name.startswith("mario-tiny")]
    envs = [env for env in envs if env.id == "nibble/Mario-v0"]
    assert len(envs) == 9 and len(CLEARED) >= 8
    for env in envs:
        assert (env.args["view"], env.args["teacher"]) == ("map", "search")
        assert set(env.args["level"]) <= set(CLEARED)


@pytest.mark.parametrize(
    "seeds",
    [pytest.param((0, 10), marks=pytest.mark.slow), pytest.param(range(20), marks=pytest.mark.accept)],
    ids=["1-1", "every level"],
)
def test_the_flagships_teacher_wins_by_another_route_each_time(seeds):
    env = make(**load_recipe("glm-5.2-mario").env.args | {"start_delay": 0})
    episodes = [[step[4] for step in teacher_episode(env, seed)] for seed in seeds]
    assert {infos[-1]["ending"] for infos in episodes} == {"flag"}
    assert len({b"".join(info["buttons"] for info in infos) for infos in episodes}) == len(seeds)


def test_it_goes_on_from_where_another_player_left_off():
    env, (*most, _, _, _, _) = make(view="map", teacher="search"), winning_replies("1-1")
    env.reset(seed=0)
    for reply in most:
        env.step(reply)
    env.unwrapped.teacher()  # A plan, which the next reply leaves.
    info = env.step("left x5, wait")[4]
    while "ending" not in info:
        info = env.step(env.unwrapped.teacher())[4]
    assert info["ending"] == "flag"


@pytest.mark.slow
def test_with_ten_words_it_replies_with_one_of_their_actions():
    steps = teacher_episode(make(teacher="search", start_delay=20), seed=0)
    assert steps[-1][4]["ending"] == "flag" and steps[-1][4]["invalid_actions"] == 0
    assert {step[4]["buttons"][-1] for step in steps[:-1]} <= set(ACTIONS.values())


def test_a_search_that_runs_out_of_tries_raises(monkeypatch):
    env, presses = make(view="map", teacher="search", search_tries=20), []
    monkeypatch.setattr(env.unwrapped, "_game", lambda now, press: presses.append(press) or after(now, press))
    env.reset(seed=0)
    with pytest.raises(
        SearchFailed, match=r"did not clear 1-1 in 20 tries, and got to \d+ of 3161: raise search_tries"
    ):
        env.unwrapped.teacher()
    assert len(presses) == 20


def test_it_raises_where_every_way_is_stuck():
    env = make(teacher="search")
    env.reset(seed=0)
    for action in ["left"] * 4 + ["wait"] * 7:  # One turn is left, and too far to go in it.
        env.step(action)
    with pytest.raises(SearchFailed, match="every way from here dies or is stuck"):
        env.unwrapped.teacher()
