"""From other tools' files, through real runs, and back out."""

import shutil

import pytest
from peft import PeftModel
from transformers import AutoTokenizer

import nibble
from tests.support.builders import nibble_command, same_bits, tiny_glm
from tests.support.commands import Command, read_metrics
from tests.support.engines.agreement import assert_same_logits
from tests.support.models.oracle import stored_in
from tests.support.models.stock_models import make_stock, with_peft
from tests.support.toy_envs import env_id

pytest_plugins = ["tests.support.without_ray"]
pytestmark = pytest.mark.slow


def save_base(kind, folder):
    model = make_stock(kind, vocab_size=448)
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(tiny_glm()).save_pretrained(folder)
    return model


def train(folder, *overrides, on_ray=True):
    keys = [f"run_dir={folder / 'run'}", f"model.base={folder / 'base'}", "model.lora={}", f"env.id={env_id('Echo')}"]
    sizes = ["rollout.max_tokens=2", "sft.teacher_episodes=4", "sft.steps=3", "eval.episodes=2", "dapo.target=null"]
    arguments = "train", "mario-tiny", *keys, *sizes, "dapo.group_size=4", *overrides
    return Command(*arguments).finish() if on_ray else nibble_command(*arguments, "wandb.mode=disabled")


def test_an_irregular_peft_adapter_on_granite_in_nf4_is_kept_trained_resumed_and_exported(task, tmp_path):
    model = save_base("granitemoe", tmp_path / "base")
    adapted = with_peft(model, target_modules=["q_proj", "v_proj"], rank_pattern={"v_proj": 2}, use_rslora=True)
    adapted.save_pretrained(tmp_path / "peft", save_embedding_layers=False)
    keys, given = ["model.quant=nf4", f"model.warm_start={tmp_path / 'peft'}", "sft.lr=0"], stored_in(tmp_path / "peft")

    assert "quantizing 4/4" in train(tmp_path, *keys, "dapo.steps=0", on_ray=False).stderr
    nibble_command("export", tmp_path / "run", tmp_path / "same", "--as", "peft")
    assert same_bits({name: tensor.float() for name, tensor in stored_in(tmp_path / "same").items()}, given)

    shutil.rmtree(tmp_path / "peft")
    assert "quantizing" not in train(tmp_path, *keys, "dapo.steps=2", "dapo.dynamic_sampling=false").stderr
    assert read_metrics(tmp_path / "run")[-1]["train/train_rollout_logprob_abs_diff"] < 1e-3
    nibble_command("export", tmp_path / "run", tmp_path / "trained", "--as", "peft")
    assert stored_in(tmp_path / "trained").keys() == given.keys()
    ours = nibble.load(tmp_path / "base", "none", tmp_path / "run" / "adapter")
    assert_same_logits(PeftModel.from_pretrained(model, tmp_path / "trained"), ours)


def test_a_llama_trains_unquantized_on_the_targets_that_it_has(tmp_path):
    save_base("llama", tmp_path / "base")
    log = train(tmp_path, "sft.warmup_steps=0", "dapo.steps=1").stderr
    assert "nothing is quantized" in log and "gets a gradient: attention, mlp\n" in log
    assert read_metrics(tmp_path / "run")[2]["train/loss"] < read_metrics(tmp_path / "run")[0]["train/loss"]
