"""The experiments: that each recipe changes only what it is about, and that the fault is really injected."""

from types import SimpleNamespace

import pytest

from benchmarks.findings import map_choices
from benchmarks.findings.corrections import corrected
from benchmarks.findings.figures import table
from benchmarks.findings.plots import plot
from benchmarks.findings.runs import RECIPES, train
from nibble.envs.mario.env import MarioEnv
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
        return {
            key for name in first | second for key in differences(first.get(name), second.get(name), f"{prefix}{name}.")
        }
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


def test_each_choice_of_the_map_differs_from_its_baseline_only_in_what_it_tests():
    recipes = {name: load_recipe("mario-map", keys).model_dump() for name, keys in map_choices.CHOICES.items()}
    baselines = {name: recipes["stretches" if recipe["dapo"]["steps"] else "clone"] for name, recipe in recipes.items()}
    changed = {
        name: {key.rpartition(".")[2] for key in differences(baselines[name], recipes[name])} for name in recipes
    }
    assert changed == {
        "clone": set(),
        "whole-search": {"lookahead", "pace", "slips", "search_noise"},
        "run": {"pace"},
        "clearance": {"clearance"},
        "no-slips": {"slips"},
        "corrections": {"data"},
        "three-gauges": {"gauges"},
        "screen": {"columns", "rows"},
        "one-press": {"presses"},
        "four-presses": {"presses", "max_tokens"},
        "history": {"history"},
        "stretches": set(),
        "entropy": {"entropy"},
        "anywhere": {"groups", "stretch"},
        "whole-levels": {"groups", "stretch", "start_anywhere"},
        "turn-credit": {"groups", "stretch", "start_anywhere", "discount"},
    }
    shipped = load_recipe("mario-map")
    assert not {*map_choices.OTHER_LEVELS} & {*shipped.env.args["level"], *shipped.eval.args["level"]}


def test_a_learner_who_walks_into_the_first_goomba_is_told_to_jump():
    env = MarioEnv(view="map", teacher="search", lookahead=7, pace="walk", presses=1)
    (observation, info), turns = env.reset(seed=0), []
    while "ending" not in info:
        turns.append({"observation": observation, "action": "walk"})
        observation, *_, info = env.step("walk")
    lessons = list(corrected(env, [SimpleNamespace(seed=0, turns=turns)]))
    assert [seen for seen, _ in lessons] == [turn["observation"] for turn in turns[: len(lessons)]]
    assert lessons[0][1] == "walk" and any(said == "jump" and "M" in seen and "E" in seen for seen, said in lessons)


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
