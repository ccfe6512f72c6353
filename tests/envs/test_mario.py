import functools
import hashlib
import math
import random
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import pytest
from gym_super_mario_bros import SuperMarioBrosEnv
from gymnasium.utils.env_checker import check_env
from transformers import AutoTokenizer

import nibble  # noqa: F401
from nibble.envs.mario.presses import ACTIONS
from tests.support.builders import tiny_glm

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


@functools.cache
def winning_replies(level):
    """The search teacher's, for the map view."""
    env, replies, info = make(level=level, view="map", teacher="search"), [], {}
    env.reset(seed=0)
    while "ending" not in info:
        replies.append(env.unwrapped.teacher())
        info = env.step(replies[-1])[4]
    return tuple(replies)


def play(replies, **args):
    """The result of each step, with the map view."""
    env = make(view="map", **args)
    env.reset(seed=0)
    return [env.step(reply) for reply in replies]


def unmodified_game(level):
    game = SuperMarioBrosEnv(target=tuple(map(int, level.split("-"))))
    game.reset()
    return game


def assert_replays_in_the_unmodified_game(infos):
    """Returns the game's last info."""
    game = unmodified_game(infos[0]["level"])
    game._did_step = lambda done: None  # It would cut the passage through a pipe short.
    for info in infos:
        for buttons in info["buttons"]:
            *_, real = game.step(buttons)  # It raises if the game has already ended.
        assert (real["x_pos"], real["y_pixel"]) == (info["position"][0], info["position"][1] % 256)
    assert real["flag_get"] == info["is_success"]
    return real


@pytest.mark.parametrize("args", [{}, {"view": "map", "level": ["1-1", "1-4"], "start_delay": 3}])
def test_passes_gymnasiums_checker(args):
    check_env(make(**args).unwrapped, skip_render_check=bool(args))


def test_the_default_game_is_the_one_that_users_adapters_learned():
    """The digest is that of the environment when it had only this view, this level and this teacher."""
    env, seen = make(), []
    for seed in (WINNING_SEED, 6, 1, 100, 101):
        noise, is_over = random.Random(seed), False
        env.reset(seed=seed)
        while not is_over:
            action = env.unwrapped.teacher()
            if seed >= 100 and noise.random() < 0.2:
                action = noise.choice(["walk", "wait", "left", "down", "run jump"])
            text, *result, info = env.step(action)
            numbers = [info[name] for name in ("distance", "is_success", "invalid_actions", "position", "buttons")]
            seen.append((action, text, result, numbers))
            is_over = result[1] or result[2]
    assert hashlib.sha256(repr(seen).encode()).hexdigest()[:16] == "9299c6f8c7d636a8"


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "ending"), [(WINNING_SEED, "flag_get"), (6, "death"), (1, "death")])
def test_an_episodes_buttons_give_the_same_positions_in_the_unmodified_game(seed, ending):
    steps = teacher_episode(make(), seed)
    real = assert_replays_in_the_unmodified_game([info for *_, info in steps])
    assert real[ending] and steps[-1][2]
    assert [step[4].get("ending") for step in steps[-2:]] == [None, {"flag_get": "flag", "death": "dead"}[ending]]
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
    assert small[0].unwrapped._game.cache_info().currsize == 6


def test_a_repeated_episode_runs_no_frames(monkeypatch):
    env = make()
    first = teacher_episode(env, 0)
    monkeypatch.delattr("nibble.envs.mario.console.Console.press")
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
    steps = [env.step("wait") for _ in range(12)]
    assert [step[3] for step in steps] == [False] * 11 + [True] and steps[-1][4]["ending"] == "stuck"


def test_an_episode_ends_at_the_limit_of_turns(monkeypatch):
    monkeypatch.setattr("nibble.envs.mario.progress.MAX_TURNS", 3)
    steps = play(["run x2"] * 3)
    assert [step[3] for step in steps] == [False, False, True] and steps[-1][4]["ending"] == "turns"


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


@pytest.mark.parametrize(
    "args",
    [
        *({"level": level} for level in ("9-1", [], ["1-1", "1-5"], [["1-1"]], 11, None)),
        *({"start_delay": frames} for frames in (-1, 121, 1.5, True)),
        {"snapshots": 0},
        {"search_tries": 0},
        {"search_noise": 2},
        {"view": "pixels"},
        {"teacher": "human"},
    ],
)
def test_a_wrong_argument_is_named(args):
    with pytest.raises(ValueError, match=f"{next(iter(args))} is .*: give"):
        make(**args)
