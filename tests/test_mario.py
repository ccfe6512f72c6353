import math
import random
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import pytest
from gym_super_mario_bros import SuperMarioBrosEnv
from gymnasium.utils.env_checker import check_env
from transformers import AutoTokenizer

import nibble  # noqa: F401
from envs.mario.env import ACTIONS
from tests.builders import tiny_glm

WINNING_SEED = 9


def make(**args):
    return gymnasium.make("nibble/Mario-v0", **args)


def teacher_episode(env, seed):
    """The result of each step."""
    env.reset(seed=seed)
    steps = [env.step(env.unwrapped.teacher())]
    while not (steps[-1][2] or steps[-1][3]):
        steps.append(env.step(env.unwrapped.teacher()))
    return steps


def assert_replays_in_the_unmodified_game(infos):
    """Returns the game's last info."""
    game = SuperMarioBrosEnv(target=(1, 1))
    game.reset()
    for info in infos:
        for buttons in info["buttons"]:
            *_, real = game.step(buttons)  # It raises if the game has already ended.
        assert (real["x_pos"], real["y_pixel"]) == (info["position"][0], info["position"][1] % 256)
    assert real["flag_get"] == info["is_success"]
    return real


def test_passes_gymnasiums_checker():
    check_env(make().unwrapped)


@pytest.mark.parametrize(("seed", "ending"), [(WINNING_SEED, "flag_get"), (6, "death"), (1, "death")])
def test_an_episodes_buttons_give_the_same_positions_in_the_unmodified_game(seed, ending):
    steps = teacher_episode(make(), seed)
    real = assert_replays_in_the_unmodified_game([info for *_, info in steps])
    assert real[ending] and steps[-1][2]
    assert math.fsum(step[1] for step in steps) == pytest.approx(
        real["x_pos_max"] / 3161 + 0.5 * real["flag_get"], abs=1e-3
    )


@pytest.mark.parametrize("seed", range(3))
def test_so_do_those_of_random_actions(seed):
    env, actions = make(), random.Random(seed).choices(list(ACTIONS), weights=[3, 4, 1, 1, 1], k=60)
    env.reset()
    infos = []
    for action in actions:
        _, _, terminated, truncated, info = env.step(action)
        infos.append(info)
        if terminated or truncated:
            break
    assert assert_replays_in_the_unmodified_game(infos)["x_pos_max"] > 200


def test_the_cache_is_bounded_and_never_changes_an_outcome():
    seeds = [1, 2, 3, 1]
    expected = [teacher_episode(make(snapshots=5000), seed) for seed in seeds]
    small = [make(snapshots=6) for _ in seeds]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(teacher_episode, small, seeds)) == expected
    level = small[0].unwrapped._level
    assert len(level.snapshots) == 6 and len(level.outcomes) <= 150


def test_a_repeated_episode_runs_no_frames(monkeypatch):
    env = make()
    first = teacher_episode(env, 0)
    monkeypatch.delattr("envs.mario.console.Console.play")
    assert teacher_episode(env, 0) == first


def test_an_invalid_reply_is_a_counted_no_op():
    replies = ["", "fly", "run jump", "\ufffd\x00", None, "x" * 10_000]
    invalid, waiting = make(), make()
    for env in (invalid, waiting):
        env.reset()
        env.step(" Run\n")
    for count, reply in enumerate(replies, start=1):
        *result, info = invalid.step(reply)
        *expected, expected_info = waiting.step("wait")
        assert result == expected
        assert info == expected_info | {"invalid_actions": count}


def test_an_episode_ends_after_twelve_turns_without_progress():
    env = make()
    env.reset()
    assert [env.step("wait")[3] for _ in range(12)] == [False] * 11 + [True]


def test_the_words_describe_world_1_1():
    """From the level's map: the first pipe is 2 tiles high at column 28, and the first pit starts at column 69."""
    seen = set()
    for text, *_, info in teacher_episode(make(), WINNING_SEED):
        column, words = (info["position"][0] + 8) // 16, text.split()
        if 22 <= column < 28 and "y:0" in words:
            assert {f"wall:{28 - column}", "high:2"} <= set(words)
            seen.add("pipe")
        if 63 <= column < 69:
            assert f"gap:{69 - column}" in words
            seen.add("pit")
    assert seen == {"pipe", "pit"}


def test_tiny_glm_has_a_token_for_each_word():
    tokenizer = AutoTokenizer.from_pretrained(tiny_glm())
    env = make()
    texts = {step[0] for seed in (WINNING_SEED, 6, 1) for step in teacher_episode(env, seed)}
    assert all(len(tokenizer.encode(text)) == 10 and text in env.observation_space for text in texts)
    assert all(len(tokenizer.encode(action)) == 1 for action in ACTIONS)


def test_pictures_are_the_unmodified_games():
    env, game = make(render_mode="rgb_array"), SuperMarioBrosEnv(target=(1, 1))
    env.reset()
    game.reset()
    for _ in range(5):
        for buttons in env.step("jump")[4]["buttons"]:
            screen, *_ = game.step(buttons)
    assert (env.render() == screen).all() and screen.std() > 10


@pytest.mark.parametrize("args", [{"level": "9-1"}, {"snapshots": 0}])
def test_a_wrong_argument_is_named(args):
    with pytest.raises(ValueError, match=next(iter(args))):
        make(**args)
