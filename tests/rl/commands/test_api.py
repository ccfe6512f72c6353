"""`nibble.train` and `nibble.evaluate`, and recipes that are dicts."""

import copy
import dataclasses
import functools
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml

import nibble
from nibble.core.user.functions import find_function
from nibble.rl.recipe.loading import load_recipe
from tests.support.commands import read_metrics
from tests.support.without_ray import files_with

pytest_plugins = ["tests.support.without_ray"]

SMALLEST = {"run_dir": "run", "model": {"base": "tiny-glm"}}
SCRIPT = """
from nibble.core.user.functions import find_function
from nibble.rl.recipe.dicts import read_dict

def reward(reply):
    return len(reply)

if {guard}:
    {inside}
    found = find_function(read_dict({{"reward": reward}})["reward"], "reward function")
"""


def with_args(**args):
    return SMALLEST | {"env": {"id": "nibble/Prompts-v0", "args": args}}


def test_a_dict_trains_resumes_and_is_evaluated_with_its_secret_hidden(task, capsys):
    recipe = yaml.safe_load(Path("recipe.yaml").read_text()) | {"run_dir": Path("run"), "sft": None}
    recipe["env"]["args"]["api_key"] = "fixture-literal-key"
    given = copy.deepcopy(recipe)
    first = nibble.train(recipe, "dapo.steps=1")
    assert (first.run_dir, first.adapter) == (Path("run").absolute(), Path("run/adapter").absolute())
    assert first.metrics == read_metrics(first.run_dir) and (first.adapter / "adapter.safetensors").exists()
    with pytest.raises(dataclasses.FrozenInstanceError):
        first.adapter = None

    second = nibble.train(recipe, "dapo.steps=2")
    assert [row["step"] for row in second.metrics] == [1, 2] and second.metrics[:1] == first.metrics
    assert yaml.safe_load(Path("run/changes.jsonl").read_text())["changes"] == ["dapo.steps was 1, and is now 2"]
    assert nibble.train(recipe, "dapo.steps=2") == second and len(task.started) == 2

    last = {name: value for name, value in second.metrics[-1].items() if name.startswith(("eval/", "noise/"))}
    assert nibble.evaluate(recipe) == last
    assert nibble.evaluate(recipe, checkpoint=second.adapter, episodes=1)["noise/eval"] == 0 != last["noise/eval"]
    assert recipe == given
    assert not files_with("fixture-literal-key", "run") and "fixture-literal-key" not in str(capsys.readouterr())


@pytest.mark.parametrize("episodes", [0, -1, 1.5, True])
def test_evaluate_refuses_what_is_no_count(episodes):
    with pytest.raises(nibble.InputError, match=r"eval\.episodes"):
        nibble.evaluate("mario-tiny", checkpoint="base", episodes=episodes)


def test_a_dicts_values_become_those_of_a_file(monkeypatch):
    monkeypatch.setenv("LEVEL", "1-2")
    args = {"data": (Path("a.jsonl"), np.str_("007")), "size": np.int64(3), "level": "${oc.env:LEVEL}", "seen": False}
    recipe = load_recipe(with_args(**args) | {"dapo": {"lr": np.float32(0.5)}}, ["env.args.size=4"])
    assert recipe.env.args == {"data": ["a.jsonl", "007"], "size": 4, "level": "1-2", "seen": False}
    assert recipe.dapo.lr == 0.5


def test_a_function_is_named_by_its_package_or_its_file(monkeypatch):
    Path("graders_of_mine.py").write_text("async def judge(reply): return 1\nclass Game: ...")
    monkeypatch.syspath_prepend(".")
    module, file = __import__("graders_of_mine"), Path("graders_of_mine.py").absolute()
    args = load_recipe(with_args(reward=[{"function": module.judge}], tools=(read_metrics,), game=module.Game)).env.args
    monkeypatch.delitem(sys.modules, "graders_of_mine")
    assert args["reward"] == [{"function": f"{file}:judge"}] and args["game"] == f"{file}:Game"
    assert find_function(args["tools"][0], "tool").call is read_metrics


def run_script(guard="__name__ == '__main__'", inside=""):
    Path("script.py").write_text(SCRIPT.format(guard=guard, inside=inside))
    return runpy.run_path(str(Path("script.py").absolute()), run_name="__main__")


def test_a_scripts_function_is_found_again_if_importing_the_script_is_safe(monkeypatch):
    monkeypatch.setattr("sys.path", [*sys.path])
    assert run_script()["found"].call("four") == 4
    with pytest.raises(nibble.InputError, match="defines inside a block"):
        run_script(inside="def reward(reply): return 0")


def test_a_script_that_would_start_the_run_again_is_told_to_guard_it(monkeypatch):
    monkeypatch.setattr("sys.path", [*sys.path])
    with pytest.raises(nibble.InputError, match=r"script\.py, line 10.*starts the run again.*__main__"):
        run_script(guard="True")


def test_a_notebooks_function_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", notebook := type(sys)("__main__"))
    exec("def reward(reply): return 1", vars(notebook))
    with pytest.raises(nibble.InputError, match=r"env\.args\.reward is reward, which a notebook.*move it to a \.py"):
        load_recipe(with_args(reward=notebook.reward))


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (with_args(reward=lambda reply: 1), "env.args.reward has no name"),
        (with_args(tools=[functools.partial(read_metrics)]), "env.args.tools.0 has no name"),
        (with_args(reward="text".count), "env.args.reward has no name"),
        (with_args(data=np.zeros(2)), "env.args.data is a ndarray"),
        (SMALLEST | {"dapo.lr": 1}, "in a dict, nest them"),
        (SMALLEST | {"sft": {"lr": "fast"}}, "the dict: sft.lr is 'fast'"),
        ({}, "run_dir is required"),
    ],
)
def test_a_bad_dict_is_refused_with_its_key(recipe, message):
    with pytest.raises(nibble.InputError) as raised:
        nibble.train(recipe)
    assert message in str(raised.value)
