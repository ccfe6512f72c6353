"""Trainer and engine against stock transformers and PEFT."""

import json

import pytest
import torch
import torch.nn.functional as F
from typer.testing import CliRunner

from nibble.core.messages import Sample
from nibble.policy.lora.files import read_adapter
from nibble.policy.settings import TARGETS
from nibble.rl.commands.cli import app
from nibble.rl.loop import dapo_update
from nibble.rl.watch.pass_metrics import GAP
from nibble.rollout.engines.interface import Request, Sampling
from nibble.trainer.settings import DapoUpdateSettings
from tests.support.builders import (
    engine_like,
    gradients_of,
    leave_gradient,
    make_trainer,
    model_settings,
    tiny_glm,
    whole,
)
from tests.support.models.oracle import TOP_K, logprobs_of, random_ids, stock_model_of

LENGTHS = [2, 7, TOP_K, TOP_K + 1, TOP_K + 2, 45, 50, 1, 131]
SEQUENCES = [random_ids(length, seed=length) for length in LENGTHS]


def check_score(tmp_path, side, model, *overrides):
    tokens = tmp_path / "tokens.jsonl"
    tokens.write_text("".join(json.dumps({"input_ids": ids}) + "\n" for ids in SEQUENCES))
    command = ["score", "mario-tiny", "--tokens", str(tokens), "--with", side, "model.lora={}", "model.dtype=fp32"]
    result = CliRunner().invoke(app, [*command, "trainer.token_budget=150", *overrides], catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    for line, ids in zip(result.stdout.splitlines(), SEQUENCES, strict=True):
        torch.testing.assert_close(
            torch.tensor(json.loads(line)["logprobs"]), logprobs_of(model, ids), atol=1e-4, rtol=0
        )


@pytest.mark.parametrize("side", ["trainer", "engine"])
class TestScore:
    def test_base(self, oracle, tmp_path, side):
        check_score(tmp_path, side, oracle.stock, f"model.base={oracle.base}")

    def test_peft_adapter(self, oracle, tmp_path, side):
        assert (logprobs_of(oracle.peft, SEQUENCES[-1]) - logprobs_of(oracle.stock, SEQUENCES[-1])).abs().mean() > 0.1
        check_score(tmp_path, side, oracle.peft, f"model.base={oracle.base}", f"model.warm_start={oracle.adapter}")

    def test_tiny_glm(self, tmp_path, side):
        check_score(tmp_path, side, stock_model_of(tiny_glm()))

    def test_first_layers(self, oracle, tmp_path, side):
        truncated = stock_model_of(oracle.base)
        del truncated.model.layers[2:]
        check_score(tmp_path, side, truncated, f"model.base={oracle.base}", "model.layers=2")


@pytest.mark.parametrize("dtype", ["fp32", "auto"])
def test_lora_gradients_match_peft(oracle, tmp_path, dtype):
    sequences = [ids for ids in SEQUENCES if len(ids) > 1]

    def mean_cross_entropy(model):
        logits = [model(torch.tensor([ids]), use_cache=False).logits[0, :-1] for ids in sequences]
        return F.cross_entropy(torch.cat(logits), torch.tensor([token for ids in sequences for token in ids[1:]]))

    expected_loss = oracle.save_gradient_as_adapter(mean_cross_entropy, tmp_path)
    trainer = make_trainer(model_settings(oracle.base, oracle.adapter, dtype=dtype))
    assert leave_gradient(trainer, [whole(ids) for ids in sequences]) == pytest.approx(expected_loss, abs=1e-5)
    expected, found = read_adapter(tmp_path), gradients_of(trainer)
    assert found.keys() == expected.keys()
    for name in expected:
        assert (found[name] - expected[name]).norm() < 1e-4 * expected[name].norm(), name


def test_shared_outer_is_per_expert_with_equal_outer_factors(oracle):
    shared_settings = model_settings(oracle.base, dtype="fp32", lora={"experts": "shared_outer"})
    shared, separate = make_trainer(shared_settings), make_trainer(model_settings(oracle.base, dtype="fp32"))
    shared.load_canary(TARGETS)
    factors = shared.adapter.parameters()
    assert {name.split("experts.")[1] for name, factor in factors.items() if len(factor) == 1} == {
        "gate_proj.lora_A.weight",
        "up_proj.lora_A.weight",
        "down_proj.lora_B.weight",
    }
    separate.load_adapter({n: factors[n].expand_as(f) for n, f in separate.adapter.parameters().items()}, "copy")

    ids = SEQUENCES[-1]
    for scored in (shared.score([ids])[0], engine_like(shared, shared_settings).score(ids, "v1")):
        assert scored == pytest.approx(separate.score([ids])[0], abs=1e-4)
    for trainer in (shared, separate):
        leave_gradient(trainer, [whole(ids)])
    for name, gradient in gradients_of(separate).items():
        torch.testing.assert_close(factors[name].main_grad, gradient.sum_to_size(factors[name].shape))


@pytest.mark.parametrize("temperature", [0.05, 0.7, 1.0, 2.5])
def test_sampled_log_probabilities_agree_at_any_temperature(oracle, temperature):
    """Uneven prompts in one batch, decoded with the KV cache to past index_topk, with a bf16 adapter."""
    settings = model_settings(oracle.base, oracle.adapter)
    trainer = make_trainer(settings)
    requests = [Request(random_ids(length, seed=length), seed) for seed, length in enumerate([1, 5, 5, 14, 30, 30])]
    replies = engine_like(trainer, settings).generate(requests, Sampling(temperature, 12, frozenset(range(8))), "v1")

    samples = []
    for request, reply in zip(requests, replies, strict=True):
        ids, start = request.prompt + reply.ids, len(request.prompt)
        expected = logprobs_of(oracle.peft, ids, temperature)[start - 1 :]
        torch.testing.assert_close(torch.tensor(reply.logprobs), expected, atol=1e-4 / min(temperature, 1), rtol=0)
        samples.append(Sample(ids, tuple(range(start, len(ids))), reply.logprobs, advantage=1.0))
    assert dapo_update(trainer, samples, DapoUpdateSettings(), temperature, step=1)[GAP] < 1e-3


def test_bf16_activations_stay_near_fp32(oracle):
    settings = model_settings(oracle.base, oracle.adapter, dtype="bf16")
    trainer, ids = make_trainer(settings), SEQUENCES[2]
    for scored in (trainer.score([ids])[0], engine_like(trainer, settings).score(ids, "v1")):
        assert 0 < (torch.tensor(scored) - logprobs_of(oracle.peft, ids)).abs().mean() < 0.05
    trainer.check_gradients()
