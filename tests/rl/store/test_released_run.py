"""A run folder that the release 1f5d826 wrote."""

import datetime
import json
import os
import re
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file
from transformers import AutoTokenizer

from nibble.rl.recipe.loading import load_recipe
from nibble.rl.store.stored_split import read_run_data
from tests.support.builders import nibble_command, tiny_glm
from tests.support.commands import read_metrics
from tests.support.without_ray import files_with

pytest_plugins = ["tests.support.without_ray"]


def test_it_resumes_with_its_optimizer_its_history_and_its_id(task, released):
    before, run_id = read_metrics(released), json.loads((released / "run.json").read_text())["id"]
    updates = load_file(released / "checkpoints/dapo-000003/optimizer.safetensors")
    os.utime(released / "recipe.yaml", (noon := datetime.datetime(2026, 3, 4, 12).timestamp(), noon))
    log = task.train("dapo.steps=4").stderr

    assert f"going on from {released}/checkpoints/dapo-000003" in log
    assert read_metrics(released)[:-1] == before and read_metrics(released)[-1]["step"] == 4
    after = load_file(released / "checkpoints/dapo-000004/optimizer.safetensors")
    assert {(updates[name].item(), after[name].item()) for name in after if name.endswith(".step")} == {(3, 4)}
    assert json.loads((released / "changes.jsonl").read_text().splitlines()[-1])["changes"] == [
        "dapo.steps was 3, and is now 4",
        "trainer.recompute was True, and is now auto",
    ]
    assert json.loads((released / "run.json").read_text())["id"] == run_id
    assert task.started[-1].chat.date == datetime.date(2026, 3, 4)
    assert "fixture-" not in log and not files_with("fixture-", released)


@pytest.mark.parametrize(("top_p", "is_new"), [(1, False), (0.9, True)])
def test_top_p_makes_another_task_of_it(task, released, top_p, is_new):
    task.train("dapo.steps=4", f"rollout.top_p={top_p}")
    history = json.loads((released / "checkpoints/dapo-000004/history.json").read_text())
    assert (len(history["rows"]) - 1 in history["task_starts"]) == is_new


def test_it_evaluates_to_the_rewards_that_it_stored(task, released):
    second, third = (row["eval/reward"] for row in read_metrics(released)[-2:])
    assert task.evaluate()["eval/reward"] == pytest.approx(third) != second
    assert task.evaluate("--checkpoint", "dapo-000002")["eval/reward"] == pytest.approx(second)


def test_it_exports_and_reports_without_the_keys_that_it_holds(released, monkeypatch):
    monkeypatch.delenv("JUDGE_KEY")
    nibble_command("export", released, "merged", "--as", "merged-bf16")
    nibble_command("export", released, "peft", "--as", "peft")
    name = "model.layers.0.self_attn.o_proj.lora_B.weight"
    exported = load_file("peft/adapter_model.safetensors")[f"base_model.model.{name}"]
    assert exported.equal(load_file(released / "adapter/adapter.safetensors")[name])

    other = Path(shutil.copytree(released, "other"), "recipe.yaml")
    other.write_text(other.read_text().replace("second", "other"))
    nibble_command("report", released, "other")
    page = Path("report.html").read_text()
    assert "env.args.api_key has changed; dapo.steps was 2" in page and "fixture-" not in page


@pytest.mark.parametrize("is_copy", [True, False])
def test_a_copy_of_it_gets_an_id_of_its_own(task, released, is_copy):
    run_id = json.loads((released / "run.json").read_text())["id"]
    (shutil.copytree if is_copy else shutil.move)(released, "other")
    task.train("run_dir=other")
    assert (json.loads(Path("other/run.json").read_text())["id"] != run_id) == is_copy


@pytest.mark.parametrize("is_resumed", [False, True])
def test_having_trained_on_every_row_it_holds_none_out_by_default(task, released, is_resumed):
    stored = released / "recipe.yaml"
    stored.write_text(re.sub(r" validation: .*", " validation: 0.0", stored.read_text()))
    rows = "".join(json.dumps({"prompt": f"wall:{n} >", "completion": "wait"}) + "\n" for n in range(40))
    Path("rows.jsonl").write_text(rows)
    if is_resumed:
        task.train("dapo.steps=4", "sft.validation=null")
    assert "40 samples, and holds out 0" in task.train("sft.validation=null").stderr


def test_it_keeps_the_rows_that_it_held_out_even_when_more_are_added(task, released):
    def held_out(*overrides):
        recipe = load_recipe("recipe.yaml", overrides)
        data = read_run_data(Path(recipe.run_dir), recipe.sft, recipe.model, recipe.chat, 100)
        return sorted(tokenizer.decode(sample.ids) for sample in data.validation)

    tokenizer, by_the_release = AutoTokenizer.from_pretrained(tiny_glm()), ["gap:0 >jump<eos>", "gap:6 >run<eos>"]
    assert held_out() == by_the_release != held_out("run_dir=new")
    task.train("dapo.steps=4")
    more = "".join(json.dumps({"prompt": f"wall:{n} >", "completion": "wait"}) + "\n" for n in range(8))
    Path("rows.jsonl").write_text(Path("rows.jsonl").read_text() + more)
    assert held_out() == by_the_release and len(held_out("sft.validation=0.5")) == 8
    Path("rows.jsonl").write_text(more)
    assert len(held_out()) == 2
