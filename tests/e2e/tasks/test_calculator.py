"""`examples/calculator`: an agent on the real client. Its learning run downloads 2.7 GB."""

import json
import os
import runpy
import shutil
import time
from contextlib import closing
from pathlib import Path

import pytest

from nibble.core.turns import assistant, tool_call
from nibble.rl.recipe.loading import load_recipe
from nibble.rollout.play.agents.runner import AgentRunner
from nibble.rollout.play.episodes import EpisodeSeeds
from tests.rollout.agents.scripted import Scripted
from tests.support.commands import Command, read_metrics
from tests.support.paths import ROOT


@pytest.fixture
def held_out():
    shutil.copytree(ROOT / "examples" / "calculator", ".", dirs_exist_ok=True)
    runpy.run_path("make_tasks.py", run_name="__main__")
    return [json.loads(line) for line in Path("test.jsonl").read_text().splitlines()]


def test_the_agent_runs_the_calculator_and_pays_only_for_the_product(held_out, tmp_path):
    a, b = (int(word) for word in held_out[0]["question"].rstrip(".?").split() if word.isdigit())
    assert held_out[0]["answer"] == str(a * b) and f" {a} " not in Path("train.jsonl").read_text()
    call = assistant("", calls=[tool_call("calculator", {"expression": f"{a} * {b}"})])
    policy = Scripted(tmp_path, script=[call, f"It is {a * b:,}.", f"It is {a * b + 1}.", f"{a * b} or 7"])
    recipe = load_recipe("recipe.yaml", ["env.args.data=test.jsonl"])
    with closing(AgentRunner(recipe.env, policy.template, recipe.rollout.changed(max_tokens=200), 2048, {})) as runner:
        right, *wrong = (runner.play([EpisodeSeeds(0, number)], policy)[0] for number in range(3))
    assert [episode.reward for episode in (right, *wrong)] == [1, 0, 0] and right.turns[1].observation == str(a * b)


@pytest.mark.accept
@pytest.mark.timeout(3600)
def test_granite_learns_to_use_the_calculator(held_out, tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")  # It has the machine to itself.
    start, variables = time.perf_counter(), os.environ | {"HF_HUB_OFFLINE": "0", "HF_HOME": str(tmp_path / "hub")}
    Command("train", "recipe.yaml", env=variables).finish(timeout=3000)
    first, *_, last = steps = read_metrics(Path("runs/calculator"))
    seconds, before, after = time.perf_counter() - start, first["start_eval/reward"], last["eval/reward"]
    print(f"\ncalculator: {before:.1%} before, {after:.1%} after {last['step']} steps, in {seconds:.0f} s")
    assert before < 0.4 and after > 0.8 and seconds <= 30 * 60
    assert all(step["rollout/branches"] == 1 for step in steps)
