"""`granite-moe-arithmetic`, on the real model. It downloads 2.7 GB."""

import json
import os
import time
from importlib import resources
from itertools import batched

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from nibble.recipes.arithmetic import reward
from nibble.rl.recipe.loading import load_recipe
from tests.policy.lora.test_export import in_stock_peft
from tests.support.commands import Command, read_metrics

RECIPE = "granite-moe-arithmetic"


def rows(name):
    return [json.loads(line) for line in (resources.files("nibble.recipes.arithmetic") / name).read_text().splitlines()]


def train(folder, *overrides):
    variables = os.environ | {"HF_HUB_OFFLINE": "0", "HF_HOME": str(folder / "hub")}
    Command("train", RECIPE, f"run_dir={folder / 'run'}", *overrides, env=variables).finish(timeout=3000)
    return read_metrics(folder / "run")


@torch.inference_mode()
def stock_success_rate(model, tokenizer):
    recipe, right = load_recipe(RECIPE), []
    torch.manual_seed(0)
    for batch in batched(rows("test.jsonl"), 50, strict=True):
        system = {"role": "system", "content": recipe.chat.system}
        chats = [[system, {"role": "user", "content": row["prompt"]}] for row in batch]
        inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=recipe.rollout.max_tokens, do_sample=True, top_k=0)
        replies = tokenizer.batch_decode(ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        right += [reward(reply, row["answer"])["reward"] for reply, row in zip(replies, batch, strict=True)]
    return sum(right) / len(right)


def test_the_sums_are_right_and_none_is_in_both_files():
    seen = set()
    for row in (both := rows("train.jsonl") + rows("test.jsonl")):
        terms = sorted(map(int, row["prompt"].split("+")))
        assert row["answer"] == str(sum(terms))
        seen.add(tuple(terms))
    assert len(seen) == len(both) and len(rows("test.jsonl")) == load_recipe(RECIPE).eval.episodes


def test_only_the_sum_alone_is_rewarded():
    replies = ["85", " 85.\n", "850", "8", "84 85", "47 + 38", ""]
    assert [reward(reply, "85")["reward"] for reply in replies] == [True, True] + [False] * 5


@pytest.mark.slow
@pytest.mark.timeout(1500)
def test_two_steps_on_the_real_model(tmp_path):
    first, second = train(tmp_path, "dapo.steps=2", "dapo.groups=1", "dapo.minibatches=1", "eval.episodes=4")
    assert first["rollout/kept_groups"] == 1 and first["train/train_rollout_logprob_abs_diff"] < 1e-4
    assert first["adapter/experts/b_norm"] > 0 and first["adapter/attention/b_norm"] > 0
    assert "start_eval/reward" in first and second["eval/dropped_ratio"] == 0


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Its folder, its steps, and the seconds that it took."""
    folder, start = tmp_path_factory.mktemp("granite"), time.perf_counter()
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("OMP_NUM_THREADS")  # It has the machine to itself.
        return folder, train(folder), time.perf_counter() - start


@pytest.mark.accept
@pytest.mark.timeout(3600)
def test_an_untrained_adapter_learns_the_sums_from_the_trained_one_with_no_reward(trained, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    folder, start = trained[0], time.perf_counter()
    keys = f"dapo.teacher.adapter={folder / 'run' / 'adapter'}", f"run_dir={folder / 'student'}", "seed=1"
    train(folder, *keys, "env.args.reward=null", f"eval.args.reward={load_recipe(RECIPE).env.args['reward']}")
    first, *_, last = steps = read_metrics(folder / "student")
    before, after, divergences = first["start_eval/reward"], last["eval/reward"], [s["train/teacher_kl"] for s in steps]
    print(f"\ndistilled: {before:.1%} before, {after:.1%} after, {divergences}, {time.perf_counter() - start:.0f} s")
    assert all(step["rollout/reward_max"] == 0 for step in steps)
    assert before < 0.3 and after >= 0.85 and divergences[-1] < divergences[0] / 2


@pytest.mark.accept
@pytest.mark.timeout(3600)
def test_dapo_raises_the_held_out_reward_and_stock_peft_shows_it(trained, tmp_path):
    folder, (first, *_, last), seconds = trained
    before, after = first["start_eval/reward"], last["eval/reward"]
    print(f"\nNVFP4: {before:.1%} before, {after:.1%} after {last['step']} steps, in {seconds:.0f} s")
    assert after - before >= 0.2 and seconds <= 30 * 60

    Command("export", folder / "run", tmp_path / "peft", "--as", "peft").finish()
    (base,) = (folder / "hub").glob("hub/models--*/snapshots/*")
    tokenizer = AutoTokenizer.from_pretrained(base, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    before = stock_success_rate(model, tokenizer)
    after = stock_success_rate(in_stock_peft(model, tmp_path / "peft"), tokenizer)
    print(f"stock transformers and PEFT, unquantized: {before:.1%} before, {after:.1%} after")
    assert after - before >= 0.2


@pytest.mark.accept
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("rank", [8, 16])
def test_it_learns_as_a_gpu_would_train_it_in_bf16_on_sglang(tmp_path, monkeypatch, rank):
    monkeypatch.delenv("OMP_NUM_THREADS")
    start = time.perf_counter()
    steps = train(tmp_path, "model.dtype=bf16", "rollout.engine=sglang", f"model.lora.rank={rank}")
    before, after = steps[0]["start_eval/reward"], steps[-1]["eval/reward"]
    gap = max(step.get("train/train_rollout_logprob_abs_diff", 0) for step in steps)
    print(f"\nrank {rank}: {before:.1%} before, {after:.1%} after, gap {gap:.2g}, {time.perf_counter() - start:.0f} s")
    assert before < 0.3 and after >= 0.85
