"""`--checkpoint`, for `eval` and `export`."""

import json
import re
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.rl.store.test_run_folder import damage
from tests.support.builders import nibble_command
from tests.support.commands import read_metrics

pytest_plugins = ["tests.support.without_ray"]

FACTOR = "model.layers.0.self_attn.o_proj.lora_B.weight"


def exported_step(*arguments):
    """Which of the checkpoints of `run` the export holds, and the log."""
    shutil.rmtree("out", ignore_errors=True)
    log = nibble_command("export", arguments[0], "out", "--as", "peft", *arguments[1:]).stderr
    found = load_file("out/adapter_model.safetensors")[f"base_model.model.{FACTOR}"]
    stored = Path("run").glob("checkpoints/*/adapter/adapter.safetensors")
    (name,) = (path.parts[2] for path in stored if load_file(path)[FACTOR].equal(found))
    return name, log


@pytest.mark.parametrize("by", ["evaluation", "training reward"])
def test_best_is_the_checkpoint_that_train_names(task, released, by):
    *rows, second, third = read_metrics(released)
    expected = second["eval/reward"]
    if by == "evaluation":
        rows += [second | {"eval/reward": 9}, third]
    else:
        rows += [second, *(third | {"step": step, "rollout/raw_reward": 0.4} for step in range(3, 10))]
        rows = [{name: value for name, value in row.items() if name != "eval/reward"} for row in rows]
        (released / "checkpoints/dapo-000003").rename(released / "checkpoints/dapo-000009")
    (released / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (named,) = re.findall("the best checkpoint is not the newest, but (.*)", task.train().stderr)
    assert named == str(released / "checkpoints/dapo-000002")
    assert exported_step("run", "--checkpoint", "best")[0] == exported_step(named)[0] == "dapo-000002"
    assert task.evaluate("--checkpoint", "best")["eval/reward"] == pytest.approx(expected)


def test_a_checkpoint_is_found_by_its_name_or_its_folder(released):
    assert exported_step("run")[0] == exported_step("run", "--checkpoint", "last")[0] == "dapo-000003"
    for name in ("dapo-000002", "run/checkpoints/dapo-000002/", "run/checkpoints/dapo-000002/adapter"):
        assert exported_step("run", "--checkpoint", name)[0] == "dapo-000002"
    (released / "checkpoints/dapo-000003").rename(released / "checkpoints/dapo-000003.collapsed")
    assert exported_step("run", "--checkpoint", "dapo-000003.collapsed")[0] == "dapo-000003.collapsed"
    for name in ("dapo-000001", "base"):
        refusal = nibble_command("export", "run", "other", "--as", "peft", "--checkpoint", name, status=2).stderr
        assert "give --checkpoint one of dapo-000002" in refusal


@pytest.mark.parametrize("kind", ["stale", "a bit flipped", "cut short"])
def test_a_wrong_copy_in_adapter_is_passed_over(released, kind):
    if kind == "stale":
        shutil.copytree(released / "checkpoints/dapo-000002/adapter", released / "adapter", dirs_exist_ok=True)
    else:
        damage(released, kind)
    name, log = exported_step("run")
    assert name == "dapo-000003" and "adapter is stale or damaged" in log


@pytest.mark.parametrize("kind", ["a bit flipped", "cut short", "no state"])
def test_a_damaged_checkpoint_is_refused_and_the_others_are_named(released, kind):
    damage(released / "checkpoints/dapo-000003", kind)
    for command in (["export", "run", "out", "--as", "peft"], ["eval", "recipe.yaml"]):
        refusal = nibble_command(*command, status=2).stderr
        assert re.search("dapo-000003 is damaged .*: give --checkpoint one of dapo-000002$", refusal)


def test_base_needs_no_run_and_is_what_training_starts_from(task):
    measured = task.evaluate("--checkpoint", "base")["eval/reward"]
    assert not Path("run").exists()
    task.train("sft.steps=1", "dapo=null", "eval.at_start=true")
    assert read_metrics(Path("run"))[0]["start_eval/reward"] == pytest.approx(measured)


def test_a_warm_start_is_evaluated_only_when_it_is_asked_for(task, released):
    expected = read_metrics(released)[-2]["eval/reward"]
    nibble_command("export", "run", "other", "--as", "peft", "--checkpoint", "dapo-000002")
    refusal = nibble_command("eval", "recipe.yaml", "model.warm_start=other", status=2).stderr
    assert f"add --checkpoint {Path('other').absolute()} to evaluate that adapter" in refusal
    assert task.evaluate("--checkpoint", "other", "run_dir=none")["eval/reward"] == pytest.approx(expected)

    keys = "model.warm_start=other", "run_dir=next"
    task.train(*keys, "dapo=null", "sft.lr=0.1")
    assert task.evaluate(*keys)["eval/reward"] == read_metrics(Path("next"))[-1]["eval/reward"] != expected
