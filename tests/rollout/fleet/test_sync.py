"""The proofs of identity and of wiring, between a real trainer and a real engine into which faults are put."""

from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from nibble.core.errors import CheckFailed
from nibble.policy.chat.template import ChatTemplate
from nibble.policy.settings import TARGETS
from nibble.rl.loop import sft_update
from nibble.rollout.engines import embedded
from nibble.rollout.engines.interface import EngineDown
from nibble.rollout.fleet.probes import probe_prompts
from nibble.rollout.play.episodes import EpisodeSeeds
from nibble.rollout.settings import RolloutSettings
from tests.support.builders import make_trainer, model_settings, tiny_glm, whole
from tests.support.local import LocalTrainer, local_rollouts


@contextmanager
def pair(dtype="auto", matmul="auto", **rollout):
    settings = model_settings(dtype=dtype, matmul=matmul)
    with local_rollouts(settings, RolloutSettings(max_tokens=2, **rollout)) as rollouts:
        yield LocalTrainer(make_trainer(settings)), rollouts, rollouts.workers[0].engine


def change_output(engine, ending, change):
    """The LoRA is held and attached, and the model gets `change(a sequence's most new tokens, output)` from it."""
    passes = []
    engine.model.model.register_forward_pre_hook(lambda model, args, kwargs: passes.append(kwargs), with_kwargs=True)

    def changed(lora, inputs, output):
        cache, ids = passes[-1]["cache"], passes[-1]["input_ids"]
        return change(max(span.new for span in cache.spans) if cache else ids.shape[1], output)

    for name, lora in engine.adapter.loras.items():
        if name.endswith(ending):
            lora.register_forward_hook(changed)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "replays"), [("auto", False), ("bf16", False), ("bf16", True)])
def test_an_honest_engine_passes_a_canary_on_each_projection_and_a_long_prompt(monkeypatch, dtype, replays):
    with pair(dtype, routing_replay=replays) as (trainer, rollouts, engine):
        names, load = [], engine.load_adapter
        monkeypatch.setattr(engine, "load_adapter", lambda name, shards: names.append(name) or load(name, shards))
        rollouts.prove_targets(trainer, TARGETS)
    assert len(set(names)) == 6 + 3 * 3 + 4 and {"canary-attention-kv_b_proj", "canary-experts-long"} < set(names)


def test_a_load_that_is_not_done_is_caught_however_small_the_step(monkeypatch):
    with pair() as (trainer, rollouts, engine):
        rollouts.publish(trainer, "v1")
        sft_update(trainer, [whole((1, 2, 3))], lr=1e-12)
        monkeypatch.setattr(engine.adapter, "load_shards", lambda *args: None)
        with pytest.raises(CheckFailed, match="checksum"):
            rollouts.publish(trainer, "v2")
        for name in ("v1", "v2"):
            with pytest.raises(CheckFailed, match="has not proved"):
                rollouts.workers[0].play([EpisodeSeeds(0, 0)], name)


@pytest.mark.parametrize("dropped", [".experts.", ".experts.up", "1.self_attn.kv_b", "0.mlp.down", "layers.1."])
def test_a_factor_that_is_held_and_not_attached_is_caught_even_while_it_is_zero(monkeypatch, dropped):
    def attach_some(attach, model, adapter):
        attach(
            model, SimpleNamespace(loras={name: lora for name, lora in adapter.loras.items() if dropped not in name})
        )

    monkeypatch.setattr(embedded, "attach_adapter", partial(attach_some, embedded.attach_adapter))
    with pair("bf16") as (trainer, rollouts, _), pytest.raises(CheckFailed, match=f"{dropped}.* has no LoRA"):
        rollouts.publish(trainer, "v1")


def test_a_wrong_scale_is_caught_even_while_the_adapter_is_zero():
    with pair("bf16") as (trainer, rollouts, engine):
        engine.adapter.loras["model.layers.1.self_attn.o_proj"].scale /= 2
        with pytest.raises(CheckFailed, match="o_proj is 1, and should be 2"):
            rollouts.publish(trainer, "v1")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "ending", "change", "found"),
    [
        ("bf16", "o_proj", lambda new, y: y / 2, "LoRA to o_proj in attention"),
        ("bf16", "q_b_proj", lambda new, y: y * 0, "LoRA to q_b_proj in attention"),
        ("bf16", "shared_experts.up_proj", lambda new, y: y * 2, "LoRA to up_proj in shared_experts"),
        ("bf16", "kv_a_proj_with_mqa", lambda new, y: y * (new > 1), "in decoding.* to kv_a_proj_with_mqa"),
        ("bf16", "0.mlp.down_proj", lambda new, y: y * (new == 1), "in prefill.* to down_proj in mlp"),
        ("bf16", "0.mlp.down_proj", lambda new, y: y * (new < 32), "to mlp, after 32 tokens"),
        ("fp32", "1.self_attn.o_proj", lambda new, y: y * 0.9, "LoRA to o_proj in attention"),
    ],
)
def test_a_factor_that_is_attached_and_applied_wrongly_is_named(dtype, ending, change, found):
    with pair(dtype, "portable") as (trainer, rollouts, engine):  # The fused kernel would pass the hook by.
        change_output(engine, ending, change)
        with pytest.raises(CheckFailed, match=found):
            rollouts.prove_targets(trainer, [target for target in TARGETS if f" {target}" in found] or ["attention"])


@pytest.mark.slow
@pytest.mark.parametrize("size", [0.01, 30])
def test_a_canary_that_is_far_too_small_or_large_for_the_model_is_resized(monkeypatch, size):
    """Noise of a tenth, as a deep model has, hides the small one. The large one makes such a model chaotic."""

    def score(ids, adapter, start):
        noise = 5.0 if adapter and size * sizes[-1] > 20 else 0.1
        return [value + noise * (-1) ** at for at, value in enumerate(honest(ids, adapter, start))]

    monkeypatch.setattr("nibble.policy.lora.adapter._CANARY_RMS", 0.7 * size)
    with pair("bf16") as (trainer, rollouts, engine):
        honest, sizes, load = engine.score, [], trainer.load_canary
        monkeypatch.setattr(engine, "score", score)
        monkeypatch.setattr(trainer, "load_canary", lambda *args: sizes.append(args[2]) or load(*args), raising=False)
        rollouts.prove_targets(trainer, ("mlp",))
    assert max(sizes) > 4 if size < 1 else min(sizes) < 1


def test_a_tie_that_moves_one_token_of_one_draw_stops_nothing(monkeypatch):
    def score(ids, adapter, start):
        scores = honest(ids, adapter, start)
        scores[0] += 2.7 * (adapter not in seen)
        seen[adapter] = True
        return scores

    with pair() as (trainer, rollouts, engine):
        honest, seen = engine.score, {}
        monkeypatch.setattr(engine, "score", score)
        rollouts.prove_targets(trainer, ("mlp",))
    assert len(seen) == 5  # The base, three projections and the long prompt.


def test_another_base_is_caught_with_the_likely_causes_by_the_recipes_limit():
    with pair() as (trainer, rollouts, engine):
        engine.model.lm_head.weight.mul_(1.05)
        causes = r"1\. rounding .*routing_replay.*\n +2\. model.base .*\n.*\n +4\. .*raise rollout.max_gap"
        with pytest.raises(CheckFailed, match=rf"engine 0: with no adapter.* allows 0.02.*\n +{causes}"):
            rollouts.prove_targets(trainer, ())
    with pair("bf16", max_gap=1e-6) as (trainer, rollouts, _), pytest.raises(CheckFailed, match="allows 1e-06"):
        rollouts.prove_targets(trainer, ())


def test_with_replay_a_prefill_that_chooses_other_experts_than_decoding_did_raises_no_alarm(monkeypatch):
    def reread(sample, adapter):
        bias = engine.model.model.layers[1].mlp.gate.e_score_correction_bias
        kept = bias.clone()
        bias += torch.arange(len(bias))
        again = honest(sample, adapter)
        bias.copy_(kept)
        assert again.routes != sample.routes
        return again

    with pair(routing_replay=True) as (trainer, rollouts, engine):
        honest = engine.reread
        monkeypatch.setattr(engine, "reread", reread)
        rollouts.prove_targets(trainer, ("experts",))


def test_an_engine_that_restarts_with_another_base_is_caught_at_the_next_sync(monkeypatch):
    def die(*args):
        raise EngineDown("it died")

    with pair() as (trainer, rollouts, engine):
        rollouts.publish(trainer, "v1")
        monkeypatch.setattr(engine, "advance", die)
        rollouts.play([EpisodeSeeds(0, 0)])
        rollouts.workers[0].engine.model.lm_head.weight.mul_(1.05)
        with pytest.raises(CheckFailed, match=r"with adapter v2.* allows 0.02"):
            rollouts.publish(trainer, "v2")


def test_a_lora_that_is_lost_from_the_keys_alone_is_caught():
    """A GPU's kernels apply the two halves of kv_b_proj apart."""
    with pair("bf16", "portable") as (trainer, rollouts, engine):
        config, load = engine.config, engine.load_adapter

        def load_values_alone(name, shards):
            checksum = load(name, shards)
            for module, lora in engine.adapter.loras.items():
                if module.endswith("kv_b_proj"):
                    lora.b.data.unflatten(0, (config.num_attention_heads, -1))[:, : config.qk_nope_head_dim] = 0
            return checksum

        engine.load_adapter = load_values_alone
        with pytest.raises(CheckFailed, match="LoRA to kv_b_proj's keys"):
            rollouts.prove_targets(trainer, ("attention",))


def test_other_keys_past_index_topk_are_caught_in_bf16():
    with pair("bf16") as (trainer, rollouts, engine):
        for layer in engine.model.model.layers:
            layer.self_attn.indexer.wk.weight.neg_()
        with pytest.raises(CheckFailed, match=r"prompt of 32 tokens.*\n +1\. sparse attention chooses other keys"):
            rollouts.prove_targets(trainer, TARGETS)


@pytest.mark.parametrize(
    ("index_topk", "budget", "long"), [(2048, 32_768, 4096), (2048, 3000, 2988), (2048, 2048, None), (None, 32, None)]
)
def test_the_long_prompt_has_twice_index_topk_as_far_as_the_run_can(index_topk, budget, long):
    prompts = probe_prompts(ChatTemplate(tiny_glm()), index_topk, budget)
    assert {len(ids) for ids in prompts.long} == {long} - {None}
    assert all(len(ids) + 12 <= budget for ids in prompts.short)
