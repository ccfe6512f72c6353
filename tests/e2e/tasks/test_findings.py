"""The experiments: that each recipe changes only what it is about, and that the fault is really injected."""

import pytest

from benchmarks.findings.figures import table
from benchmarks.findings.plots import plot
from benchmarks.findings.runs import RECIPES, train
from nibble.rl.recipe.loading import load_recipe
from nibble.rl.report.stored_run import StoredRun
from tests.support.commands import read_metrics
from tests.support.paid_env import PAID
from tests.support.paths import ROOT

FOLDER = ROOT / "benchmarks/findings" / "recipes"
WARM = {"sft", "model.warm_start", "model.quant"}
GRPO = {"dapo.clip_high", "dapo.dynamic_sampling"}


def differences(first, second, prefix=""):
    if isinstance(first, dict) and isinstance(second, dict):
        return {key for name in first for key in differences(first[name], second[name], f"{prefix}{name}.")}
    return set() if first == second else {prefix[:-1]}


def test_each_recipe_differs_from_the_demo_only_in_what_it_tests():
    recipes = {name: load_recipe(str(FOLDER / f"{name}.yaml"), ["run_dir=x"]).model_dump() for name in RECIPES}
    assert {name: differences(recipes["nvfp4"], recipe) for name, recipe in recipes.items()} == {
        "nvfp4": set(),
        "unquantized": {"model.quant"},
        "nf4": {"model.quant"},
        "stale-master": WARM | {"dapo.steps"},
        "dapo-entropy": WARM | {"dapo.entropy"},
        "grpo": WARM | GRPO,
        "grpo-entropy": WARM | GRPO | {"dapo.entropy"},
    }
    watching = {"eval.episodes", "checkpoint.keep", "guard.patience", "wandb.mode"}
    demo = load_recipe("mario-tiny", ["run_dir=x"]).model_dump()
    assert differences(demo, recipes["nvfp4"]) == watching | {"model.quant", "dapo.steps", "dapo.target"}


def test_the_figures_are_means_of_the_last_steps_with_their_range(tmp_path):
    def run(seed, rewards):
        rows = [
            {"stage": "dapo", "step": step, "rollout/raw_reward": reward, "guard/unhealthy_steps": seed * step}
            for step, reward in enumerate(rewards, start=1)
        ]
        return StoredRun("", tmp_path, {"seed": seed}, rows)

    runs = [run(0, [9, 1, 2, 3, 4, 5]), run(1, [9, 0, 0, 0, 0, 5])]
    assert table({"a": runs}).splitlines()[-1] == "| `a` |  | 2.00 (1.00 to 3.00) |  |  |  | 1 of 2 |"
    plot(tmp_path / "a.png", {"a": runs}, [("dapo", "rollout/raw_reward")])
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_stale_masters_erase_the_adapter_in_one_step(tmp_path):
    keys = ["model.warm_start=null", "sft={steps: 10, lr: 5.0e-3}", f"env.id={PAID}", "dapo.steps=1"]
    train(tmp_path, "stale-master", 0, *keys, "rollout.temperature=3")
    *_, cloned, first = read_metrics(tmp_path / "stale-master-0")
    assert first["adapter/b_norm"] < cloned["adapter/b_norm"] / 10 and first["guard/unhealthy_steps"] == 1
