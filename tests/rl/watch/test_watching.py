"""Evaluation at intervals, validation loss, norms by kind, and what wandb is shown."""

import json

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import nibble
from nibble.rl.data.sft_data import read_sft_data
from nibble.rl.loop import run_dapo, run_sft
from nibble.rl.recipe.loading import load_recipe
from nibble.rl.run import Run
from nibble.rl.store.run_folder import RunFolder
from nibble.rl.watch.display import StepDisplay
from nibble.rl.watch.tracking import wandb_tracker
from tests.support.builders import make_trainer, model_settings, tiny_glm
from tests.support.local import SMALL, LocalTrainer, local_rollouts
from tests.support.toy_envs import env_id
from tests.support.wandb_files import wandb_history, wandb_records

KEYS = [SMALL, "dapo.steps=5", "sft={steps: 5, data: x, validate_every: 2, lr: 1.0e-3}", "wandb.mode=offline"]
KEYS += [f"env.id={env_id('Shown')}", "eval={episodes: 3, every: 2, at_start: true, args: {reward: 7}}"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "data.jsonl"
    path.write_text("".join(json.dumps({"prompt": f"{n} >", "completion": "run" * (n % 3)}) + "\n" for n in range(60)))
    return read_sft_data(path, tiny_glm(), 100)


def train(run_dir, data, *keys):
    recipe = load_recipe("mario-tiny", [f"run_dir={run_dir}", *KEYS, *keys])
    model, folder = model_settings(lora={"rank": 8, "alpha": 16}), RunFolder(recipe)
    trainer = LocalTrainer(make_trainer(model))
    with (
        local_rollouts(model, recipe.rollout, env=recipe.env, eval_envs=recipe.eval_envs) as rollouts,
        folder.opened(),
        wandb_tracker(recipe, folder) as tracker,
    ):
        run = Run(recipe, folder, trainer, rollouts, StepDisplay(), tracker)
        run_sft(run, trainer, data, recipe.sft, 0)
        run_dapo(run, trainer, rollouts, recipe.dapo, recipe.rollout, 0)
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory, data):
    return train(tmp_path_factory.mktemp("run"), data)


def steps_with(folder, name):
    return [f"{row['stage']}-{row['step']}" for row in folder.rows if name in row]


def test_evaluations_come_at_the_start_at_intervals_and_at_the_ends_with_their_own_args(folder):
    assert steps_with(folder, "start_eval/reward") == ["sft-1"]
    assert steps_with(folder, "eval/reward") == ["sft-5", "dapo-2", "dapo-4", "dapo-5"]
    assert folder.rows[0]["start_eval/reward"] == folder.rows[-1]["eval/reward"] == 3 * 7
    assert all(row["rollout/kept_groups"] for row in folder.rows[5:])  # So training's reward is not the constant.
    for name in ("start", "sft", "dapo-000002", "dapo-000004", "dapo"):
        lines = (folder.path / "episodes" / f"{name}-eval.jsonl").read_text().splitlines()
        first, *others = (json.loads(line)["seed"] for line in lines)
        assert others == [first + 1, first + 2] and folder.video_path(name).exists()
    assert (folder.path / "checkpoints" / "dapo-000004").exists()


def test_watching_does_not_change_what_is_learnt(folder, data, tmp_path):
    unwatched = train(tmp_path, data, "eval={episodes: 0}", "sft.validate_every=9", "wandb.mode=disabled")
    first, second = (run.path / "adapter" / "adapter.safetensors" for run in (folder, unwatched))
    assert first.read_bytes() == second.read_bytes()


def test_the_validation_loss_is_transformers_on_the_held_out_rows(folder, data, tmp_path):
    assert steps_with(folder, "val/loss") == ["sft-1", "sft-2", "sft-4", "sft-5"] and len(data.validation) == 3
    run = train(tmp_path, data, "dapo.steps=0", "eval={episodes: 0}", "wandb.mode=disabled")
    model, losses = nibble.load("tiny-glm", adapter=run.path / "adapter"), []
    for row in data.validation:
        ids, at = torch.tensor(row.ids), torch.tensor(row.targets)
        losses += F.cross_entropy(model(ids[None]).logits[0, at - 1], ids[at], reduction="none").tolist()
    assert run.rows[-1]["val/loss"] == pytest.approx(sum(losses) / len(losses), rel=1e-4)


def test_the_norms_by_kind_are_those_of_the_stored_adapter(folder):
    tensors = load_file(folder.path / "adapter" / "adapter.safetensors")
    del tensors["model.layers.1.mlp.experts.up_proj.lora_A.weight"]  # It is gate's.
    marks = {"attention": ".self_attn.", "mlp": ".0.mlp.", "shared_experts": ".shared_experts.", "experts": ".experts."}
    for kind, mark in marks.items():
        for letter in "AB":
            values = torch.cat([t.double().flatten() for n, t in tensors.items() if mark in n and f"_{letter}." in n])
            assert folder.rows[-1][f"adapter/{kind}/{letter.lower()}_norm"] == pytest.approx(float(values.norm()))


def test_wandb_has_an_axis_for_each_stage(folder):
    (path,) = folder.path.glob("wandb/offline-run-*/*.wandb")
    axes = {record.metric.name: record.metric.step_metric for record in wandb_records(path)}
    assert axes["sft/train/loss"] == axes["val/loss"] == "sft/step" and axes["train/loss"] == "run_step"
    assert axes["dapo/train/loss"] == axes["dapo/eval/reward"] == axes["rollout/raw_reward"] == "dapo/step"
    history = list(wandb_history(path))
    for stage in ("sft", "dapo"):
        curve = [(line[f"{stage}/step"], line[f"{stage}/train/loss"]) for line in history if f"{stage}/step" in line]
        assert curve == [(row["step"], row["train/loss"]) for row in folder.rows if row["stage"] == stage]


def test_wandb_has_tables_of_episodes_and_replays(folder):
    (path,) = folder.path.glob("wandb/offline-run-*/*.wandb")
    history, files = list(wandb_history(path)), path.parent / "files"
    assert [line["run_step"] for line in history if "rollout/episodes.path" in line] == [6]
    assert [line["run_step"] for line in history if "eval/replay.path" in line] == [5, 7, 9, 10]
    assert (files / history[-1]["eval/replay.path"]).read_bytes() == folder.video_path("dapo").read_bytes()
    table = json.loads((files / history[-1]["eval/episodes.path"]).read_text())
    stored = map(json.loads, (folder.path / "episodes" / "dapo-eval.jsonl").read_text().splitlines())
    for (seed, reward, *_, transcript), episode in zip(table["data"], stored, strict=True):
        assert (seed, reward) == (episode["seed"], 21) and transcript.endswith(episode["turns"][-1]["action"])
