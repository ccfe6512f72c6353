"""The examples that wrap reasoning-gym, TextArena and verifiers, each run from a copy of its folder."""

import json
import re
import runpy
import shutil
import subprocess
import sys
from contextlib import closing, contextmanager
from pathlib import Path

import pyarrow.parquet
import pytest

from nibble.core.turns import assistant, tool_call
from nibble.rl.recipe.loading import load_recipe
from nibble.rollout.play.agents.runner import AgentRunner
from nibble.rollout.play.episodes import EpisodeSeeds
from nibble.rollout.play.runner import EpisodeRunner
from tests.rollout.agents.scripted import Scripted, sampled_ids, trained_ids
from tests.support.commands import read_metrics
from tests.support.models.guessing_base import guessing_base, stored_episodes
from tests.support.paths import ROOT

pytest_plugins = ["tests.support.without_ray"]
pytestmark = pytest.mark.slow  # Only `make test-slow` installs the extra `examples`.

SEEDS = [EpisodeSeeds(number, number) for number in range(4)]
OTHER_ENVIRONMENTS = {
    "shipped_with_verifiers": """
from verifiers.envs.integrations.reasoninggym_env import ReasoningGymEnv as load_environment
""",
    "broken_sandbox": """
import stockroom, verifiers

def load_environment():
    async def env_response(messages, state):
        raise verifiers.SandboxError("the sandbox is gone")

    env = stockroom.load_environment()
    env.env_response = env_response
    return env
""",
}


def copy_example(name):
    shutil.copytree(ROOT / "examples" / name, ".", dirs_exist_ok=True)


@contextmanager
def playing(*overrides):
    """Gives a function that plays the recipe's environment with a script."""
    recipe, policy = load_recipe("recipe.yaml", ["env.workers=1", *overrides]), Scripted(Path("scripted").absolute())
    kind = AgentRunner if recipe.env.agent else EpisodeRunner
    with closing(kind(recipe.env, policy.template, recipe.rollout, recipe.trainer.token_budget, {})) as runner:

        def play(script, seeds=SEEDS):
            policy.script = script
            return runner.play(seeds, policy)

        yield play


def rewards(episodes):
    assert [episode.failure for episode in episodes] == [None] * len(episodes)
    return [episode.reward for episode in episodes]


def take_a_step(task, replies, *overrides):
    """Returns the step's episodes."""
    task.train(*guessing_base(replies), "run_dir=run", "dapo.steps=1", "eval.episodes=2", *overrides)
    logged = {name: value for line in read_metrics(Path("run")) for name, value in line.items()}
    assert logged["train/grad_norm"] > 0 and logged["rollout/dropped_ratio"] == 0 and "eval/is_success" in logged
    return stored_episodes("run")


def chain_sum(prompt):
    return sum(map(int, re.findall(r"[+-]?\d+", re.search(r"problem: (.*) =", prompt)[1].replace(" ", ""))))


def test_reasoning_gym_pays_the_right_sum_in_its_tags():
    copy_example("reasoning-gym")
    with playing() as play:
        right = play(lambda prompt: f"Adding up. <answer>{chain_sum(prompt)}</answer>")
        assert rewards(right) == [1] * 4 and len({episode.turns[0].observation for episode in right}) == 4
        assert rewards(play(lambda prompt: f"<answer>{chain_sum(prompt) + 1}</answer>")) == [0] * 4
        assert rewards(play(lambda prompt: str(chain_sum(prompt)))) == [0] * 4


def test_reasoning_gyms_held_out_puzzles_are_other_ones():
    copy_example("reasoning-gym")
    recipe, puzzles = load_recipe("recipe.yaml"), runpy.run_path("puzzles.py")["Puzzles"]
    args = recipe.env.args | {"min_digits": 9, "max_digits": 9}  # Short sums also repeat by chance.
    trained, held_out = (
        {env.reset(seed=seed)[0] for seed in range(env.task_count)}
        for env in (puzzles(**args), puzzles(**args | recipe.eval.args))
    )
    assert (len(trained), len(held_out)) == (10_000, 200) and not trained & held_out


def test_reasoning_gyms_recipe_takes_a_step(task):
    copy_example("reasoning-gym")
    replies = [f"<answer>{digit}</answer>" for digit in range(10)]
    for one in take_a_step(task, replies, "env.args={name: chain_sum, size: 50, max_terms: 2, max_digits: 1}"):
        (turn,) = one["turns"]
        assert (one["reward"] == 1) == (turn["action"] == f"<answer>{chain_sum(turn['observation'])}</answer>")


def halving(prompt):
    low, high = 1, 20
    for hint in re.findall(r"number is (higher|lower)", prompt):
        low, high = ((low + high) // 2 + 1, high) if hint == "higher" else (low, (low + high) // 2 - 1)
    return f"[{(low + high) // 2}]"


def test_textarena_pays_the_player_who_halves_the_range():
    copy_example("textarena")
    with playing() as play:
        won, silent = play(halving), play(lambda prompt: "I pass.")
        assert rewards(won) == [1] * 4 and max(len(episode.turns) for episode in won) > 2
        assert all(len(episode.samples()) == 1 for episode in won)
        assert rewards(silent) == [0] * 4 and all(episode.info["invalid_move"] for episode in silent)
        # TextArena pays a lost game by the distance of its last valid guess.
        targets = [int(episode.turns[-1].action.strip("[]")) for episode in won]
        assert rewards(play(lambda prompt: "[1]")) == pytest.approx([1 - (target - 1) / 19 for target in targets])


def test_textarena_games_in_one_process_draw_the_same_tiles_from_one_seed():
    copy_example("textarena")
    games = [runpy.run_path("arena.py")["Arena"]("2048-v0") for _ in range(2)]
    assert len({game.reset(seed=1)[0] for game in games}) == 1
    boards = [{game.step(move)[0] for game in games} for move in ("[left]", "[up]", "[right]", "[down]")]
    assert [len(seen) for seen in boards] == [1] * 4 and len(set.union(*boards)) == 4


def test_textarenas_recipe_takes_a_step(task):
    copy_example("textarena")
    episodes = take_a_step(task, [f"[{number}]" for number in range(1, 21)])
    assert {one["reward"] == 1 for one in episodes} == {True, False}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = shutil.copytree(ROOT / "examples" / "verifiers", tmp_path_factory.mktemp("verifiers") / "example")
    subprocess.run([sys.executable, "bridge.py", "stockroom"], cwd=folder, check=True)
    for name, code in OTHER_ENVIRONMENTS.items():
        (folder / f"{name}.py").write_text(code)
    return folder


def clerk(prompt, error=0):
    """Looks up one item in each turn, and knows no count but from the tool."""
    items = re.search(r"How many (.*) and (.*) do we", prompt).groups()
    counts = list(map(int, re.findall(r"<tool_response>\s*(\d+)", prompt)))
    if len(counts) < 2:
        return assistant("", "", [tool_call("count_stock", {"item": items[len(counts)]})])
    return f"We have {sum(counts) + error}."


def test_a_verifiers_environment_runs_its_own_tool_and_rubric(exported):
    shutil.copytree(exported, ".", dirs_exist_ok=True)
    with playing() as play:
        right = play(clerk)
        assert rewards(right) == [1] * 4
        assert rewards(play(lambda prompt: clerk(prompt, error=1))) == rewards(play(lambda prompt: "")) == [0] * 4
    for episode in right:
        assert episode.info["count_stock_calls"] == 2 and len(episode.turns) == 3 and episode.branches == 1
        assert trained_ids(episode.samples()) == sampled_ids(episode.turns)


def test_a_verifiers_environment_that_breaks_fails_its_episode(exported):
    shutil.copytree(exported, ".", dirs_exist_ok=True)
    with playing("env.args={data: train.parquet, env_id: broken-sandbox}") as play:
        (episode,) = play(clerk, SEEDS[:1])
    assert episode.stop_reason == "raised" and "the sandbox is gone" in episode.failure.cause


def test_an_environment_that_ships_with_verifiers_runs_as_it_is(exported):
    shutil.copytree(exported, ".", dirs_exist_ok=True)
    args = {"gym": ["chain_sum"], "num_train_examples": 4, "num_eval_examples": 1}
    subprocess.run([sys.executable, "bridge.py", "shipped-with-verifiers", json.dumps(args)], check=True)
    with playing(
        f"env.args={json.dumps({'data': 'train.parquet', 'env_id': 'shipped-with-verifiers'} | args)}"
    ) as play:
        assert rewards(play(lambda prompt: f"<answer>{chain_sum(prompt)}</answer>")) == [1] * 4
        assert rewards(play(lambda prompt: "<answer>none</answer>")) == [0] * 4


def test_the_verifiers_recipe_takes_a_step(task, exported):
    shutil.copytree(exported, ".", dirs_exist_ok=True)
    pyarrow.parquet.write_table(rows := pyarrow.parquet.read_table("train.parquet")[:2], "train.parquet")
    episodes = take_a_step(task, [f"Total: {answer}" for answer in rows["answer"].to_pylist()])
    assert all(one["reward"] == (one["turns"][0]["action"] == f"Total: {one['task']['answer']}") for one in episodes)
