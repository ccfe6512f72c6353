"""The planner, against real ranks, the code that it describes, and arithmetic done by hand."""

import json
import logging
import subprocess
import sys
from unittest import mock

import huggingface_hub
import pytest
import torch
from megatron.core.distributed import param_and_grad_buffer
from transformers import GlmMoeDsaConfig, Qwen3MoeConfig

from nibble.policy.base.prepare import prepare_base
from nibble.policy.layers.experts import SLICE_BYTES
from nibble.policy.layers.sparse_attention import working_bytes
from nibble.rl.loop import sft_update
from nibble.rl.plan import activations, engines, machine, mixers
from nibble.rl.plan.outline import outline_of
from nibble.rl.plan.planner import check_fits, plan_for_a_gpu, tokens_without_recompute
from nibble.rl.plan.ranks import Ranks
from nibble.rl.recipe.job import training_job
from nibble.rl.recipe.loading import load_recipe
from nibble.rollout.engines import running_batch
from nibble.trainer.model import vocabulary
from nibble.trainer.parallel.layout import Layout
from tests.support.builders import make_trainer, model_settings, nibble_command, whole
from tests.support.models.stock_models import make_stock, with_peft
from tests.support.training.ranks import on_ranks

GB = 10**9
TOKEN_BYTES = 78 * (512 + 64) * 2 + 21 * (128 + 4)  # In SGLang's cache: bf16 latents, and FP8 index keys with a scale.


@pytest.fixture(scope="module")
def glm(tmp_path_factory):
    """A folder with nothing but GLM-5.2's config: transformers' defaults, and an indexer in every fourth layer."""
    folder = tmp_path_factory.mktemp("glm")
    indexers = ["full" if layer < 3 or layer % 4 == 2 else "shared" for layer in range(78)]
    GlmMoeDsaConfig(indexer_types=indexers).save_pretrained(folder)
    return folder


def plan(recipe, *overrides):
    return json.loads(nibble_command("plan", recipe, *overrides, "--json").stdout)


def flagship(glm, *overrides):
    return plan("glm-5.2-mario", f"model.base={glm}", *overrides)


def one_node(glm, *overrides):
    return plan("glm-5.2-mario-one-node", f"model.base={glm}", *overrides)


def test_the_flagship_fits_8_b200s_up_to_the_length_that_is_named(glm):
    found = flagship(glm)
    assert (found["parameters"], found["fits"], found["capacity_bytes"]) == (743_377_000_704, True, 180 * GB)
    # An eighth of 407.7 GB of experts, and between a quarter and all of the 37.2 GB in bf16.
    assert 407.7 / 8 + 37.2 / 4 < found["trainer"]["base_bytes"] / GB < 407.7 / 8 + 37.2 / 2
    assert found["trainer"]["total_bytes"] < 180 * GB < found["trainer"]["total_without_recompute_bytes"]
    longest = found["longest_episode"]
    assert flagship(glm, f"trainer.token_budget={longest}")["fits"]
    assert not flagship(glm, f"trainer.token_budget={longest + 1}")["fits"]
    assert f"no longer at {longest + 1:,}" in nibble_command("plan", "glm-5.2-mario", f"model.base={glm}").stdout


def test_with_context_parallelism_one_node_trains_on_episodes_of_128000_tokens(glm):
    alone, shared = (flagship(glm, "trainer.token_budget=128000", f"trainer.cp={cp}") for cp in (1, 2))
    assert shared["fits"] and not alone["fits"]
    assert shared["trainer"]["activation_bytes"] == 79 * 128000 // 8 * 6144 * 2


def test_what_grows_with_the_length_is_as_counted_by_hand(glm):
    found = flagship(glm, "trainer.token_budget=10240")
    assert found["trainer"]["selection_bytes"] == 21 * (10240 - 2048) // 4 * 2048 * 4
    assert found["trainer"]["activation_bytes"] == 79 * 10240 // 4 * 6144 * 2
    assert found["engine"]["kv_cache_bytes"] == (10240 + 3 * 64) * TOKEN_BYTES  # With SGLang's margins, in pages.


@pytest.mark.parametrize(("targets", "experts"), [("[experts]", "shared_outer"), ("[mlp]", "per_expert")])
def test_sglang_has_three_slots_for_every_kind_of_mlp(glm, targets, experts):
    found = flagship(glm, f"model.lora={{rank: 16, experts: shared_outer, targets: {targets}}}")
    plain = 3 * (3 * 6144 + 3 * 12288 // 8) + 75 * (3 * 6144 + 3 * 2048 // 8)
    routed = 75 * (3 * 6144 * (1 if experts == "shared_outer" else 256) + 256 * 3 * 2048 // 8)
    assert found["engine"]["adapter_bytes"] == 3 * 16 * (plain + routed) * 2


def test_one_node_holds_both_phases_and_gives_the_rest_to_the_cache(glm):
    found = one_node(glm)
    trainer, engine, stepping, playing = found["trainer"], found["engine"], *found["colocation"].values()
    assert found["fits"] and found["needed_bytes"] == stepping["total_bytes"]
    assert stepping["total_bytes"] == trainer["total_bytes"] + engine["total_bytes"] - engine["kv_cache_bytes"]
    held = sum(trainer[f"{row}_bytes"] for row in ("base", "adapter", "gradient", "optimizer", "sync"))
    assert playing["trainer_bytes"] == held + 2 * GB + 8 * 484 * 2**20 + 6.6 * GB  # With CUDA and NCCL.
    assert playing["engine_bytes"] == engine["total_bytes"]
    assert engine["kv_cache_bytes"] == found["cache_tokens"] * TOKEN_BYTES
    assert 0 <= 0.95 * 180 * GB - playing["total_bytes"] < 64 * TOKEN_BYTES
    assert found["cache_tokens"] >= 12 * 32768 // 2  # As the recipe says.

    longest = found["longest_episode"]
    assert one_node(glm, f"trainer.token_budget={longest}")["fits"]
    assert not one_node(glm, f"trainer.token_budget={longest + 1}")["fits"]
    table = nibble_command("plan", "glm-5.2-mario-one-node", f"model.base={glm}").stdout
    assert all(words in table for words in ("the trainer steps", "the engine plays", f"{found['cache_tokens']:,}"))


def test_the_two_node_layout_is_too_large_to_colocate(glm):
    found = flagship(glm, "rollout.colocate=true")
    assert not found["fits"] and found["layouts_that_fit"]
    for layout in found["layouts_that_fit"]:
        assert flagship(glm, "rollout.colocate=true", *(f"trainer.{key}={n}" for key, n in layout.items()))["fits"]
    table = nibble_command("plan", "glm-5.2-mario", f"model.base={glm}", "rollout.colocate=true").stdout
    assert "With rollout.colocate=false" in table


def test_a_colocated_cache_is_no_larger_than_its_episodes_can_fill(glm):
    assert one_node(glm, "trainer.token_budget=1024")["cache_tokens"] == 12 * (1024 + 3 * 64)


def test_only_colocation_on_a_gpu_fixes_the_cache(glm):
    for found in (flagship(glm), one_node(glm, "model.device=cpu")):
        assert found["cache_tokens"] is found["colocation"] is None


def test_attached_servers_take_none_of_our_memory(glm):
    found = flagship(glm, "rollout.gpus=1", "rollout.sglang.urls=[http://127.0.0.1:1]")
    assert found["engine"] is None and found["needed_bytes"] == found["trainer"]["total_bytes"]


def test_a_gpu_on_which_sglang_has_no_expert_lora_is_refused(glm):
    error = nibble_command("plan", "glm-5.2-mario", f"model.base={glm}", "plan.gpu=A100", status=2).stderr
    assert "Hopper and Blackwell" in error


def test_the_layouts_that_are_offered_fit(glm):
    found = flagship(glm, "plan.gpu=H100")
    assert not found["fits"] and found["layouts_that_fit"]
    for layout in found["layouts_that_fit"]:
        assert flagship(glm, "plan.gpu=H100", *(f"trainer.{key}={size}" for key, size in layout.items()))["fits"]


def test_an_engine_that_is_too_large_is_named(glm):
    table = nibble_command("plan", "glm-5.2-mario", f"model.base={glm}", "rollout.gpus=2").stdout
    assert "does not fit B200" in table and "The engine alone is too large" in table


def test_layers_format_and_type_are_honoured(glm):
    def base_bytes(*overrides):
        return plan("glm-5.2-5-layers", f"model.base={glm}", "plan.gpu=80", *overrides)["trainer"]["base_bytes"]

    experts = 2 * 256 * 3 * 6144 * 2048
    assert base_bytes("model.quant=none") - base_bytes("model.quant=nf4") == experts * (2 - 9 / 16)
    in_fp32 = (2 * 256 + 3 * 32) * 6144 * 4  # Two routers and three indexers' head weights.
    in_bf16 = base_bytes() - experts * 9 / 16 - in_fp32
    assert base_bytes("model.dtype=fp32") - base_bytes() == pytest.approx(in_bf16, rel=1e-5)


def test_a_warm_start_decides_the_adapters_size(tmp_path):
    stock = make_stock("llama")
    stock.config.save_pretrained(tmp_path / "base")
    (adapted := with_peft(stock, r=3)).save_pretrained(tmp_path / "adapter")
    found = plan("mario-tiny", f"model={{base: {tmp_path / 'base'}, warm_start: {tmp_path / 'adapter'}}}")
    assert found["trainer"]["adapter_bytes"] == 2 * adapted.get_nb_trainable_parameters()[0]


def test_an_impossible_layout_is_refused(glm):
    result = nibble_command("plan", "glm-5.2-mario", f"model.base={glm}", "trainer.ep=3", status=2)
    assert "The nearest that works" in result.stderr


def test_a_run_that_is_too_large_is_refused_with_only_its_config_fetched(glm, tmp_path, monkeypatch):
    asked = []

    def download(repository, revision, allow_patterns, **unused):
        asked.extend(allow_patterns)
        return glm

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.chdir(tmp_path)
    error = nibble_command("train", "glm-5.2-5-layers", "plan.gpu=20", "env=null", "dapo=null", "sft.data=x", status=2)
    assert "does not fit" in error.stderr and "These layouts would fit" in error.stderr
    assert set(asked) == {"config.json", "hf_quant_config.json"}
    assert not list(tmp_path.iterdir())


def test_a_host_that_is_too_small_gets_only_a_warning(glm, monkeypatch):
    warnings = []
    monkeypatch.setattr(logging.getLogger("nibble"), "warning", warnings.append)
    monkeypatch.setattr(machine, "host_ram", lambda: GB)
    check_fits(training_job(load_recipe("glm-5.2-5-layers", [f"model.base={glm}", "model.device=cpu"])))
    assert "does not fit this host's RAM" in warnings[0]


@pytest.mark.parametrize(
    ("engine", "visible", "combine"), [("embedded", "0", sum), ("embedded", "0,1", max), ("sglang", "0", max)]
)
def test_only_the_embedded_engine_shares_a_hosts_only_gpu(glm, engine, visible, combine, tmp_path, monkeypatch):
    """With overlap, two on one GPU each keep their peak."""
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho '0, GPU-a, 81559, H100'; echo '1, GPU-b, 81559, H100'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    found = plan("glm-5.2-5-layers", f"model.base={glm}", f"rollout.engine={engine}", "rollout.overlap=true")
    assert found["capacity_bytes"] == 81559 * 2**20
    assert found["needed_bytes"] == combine(found[side]["total_bytes"] for side in ("trainer", "engine"))


@pytest.mark.parametrize("replicas", [1, 2])
def test_on_a_shared_gpu_the_side_that_waits_holds_no_pass(glm, replicas):
    found = plan("glm-5.2-5-layers", f"model.base={glm}", "plan={gpu: H100, shared: true}", f"rollout.{replicas=}")
    trainer, engine = found["trainer"], found["engine"]
    waiting_engine = engine["base_bytes"] + engine["adapter_bytes"] + 2 * GB
    held = sum(trainer[f"{row}_bytes"] for row in ("base", "adapter", "gradient", "optimizer", "sync"))
    stepping, playing = (phase["total_bytes"] for phase in found["colocation"].values())
    assert stepping == trainer["total_bytes"] + replicas * waiting_engine
    assert playing == held + 2 * GB + 5 * 484 * 2**20 + replicas * engine["total_bytes"]
    assert found["needed_bytes"] == max(stepping, playing)
    assert found["fits"] == (replicas == 1)  # As the recipe says.


def test_a_gpu_that_is_too_small_to_share_is_named_as_such(glm):
    keys = "plan", "glm-5.2-5-layers", f"model.base={glm}", "plan.gpu=45"
    assert "which fits" in nibble_command(*keys).stdout
    table = nibble_command(*keys, "plan.shared=true").stdout
    assert all(words in table for words in ("does not fit", "while the engine plays", "plan.shared=false"))


def test_qwen3_30b_fits_one_h100(tmp_path):
    attention = dict(num_attention_heads=32, num_key_value_heads=4, head_dim=128)
    experts = dict(num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768)
    config = Qwen3MoeConfig(vocab_size=151936, hidden_size=2048, num_hidden_layers=48, **attention, **experts)
    config.save_pretrained(tmp_path)
    found = plan("qwen3-30b-a3b-mario", f"model.base={tmp_path}")
    assert round(found["parameters"] / 1e9, 1) == 30.5  # As published.
    assert found["fits"] and found["capacity_bytes"] == 80 * GB
    assert found["needed_bytes"] > found["trainer"]["total_bytes"] + found["engine"]["base_bytes"]  # On one GPU.


@pytest.mark.parametrize("name", ["glm-5.2-mario", "glm-5.2-mario-one-node"])
def test_the_flagships_replay_routes(name):
    assert load_recipe(name).rollout.routing_replay


def test_nccl_is_counted_on_gpus_alone(glm):
    assert flagship(glm)["trainer"]["nccl_bytes"] == 9 * 484 * 2**20 + 6.6 * GB
    assert flagship(glm, "model.device=cpu")["trainer"]["nccl_bytes"] == 0


def groups_used(peers, settings, layout):
    """By a step and a sync. gloo numbers each group's collectives."""

    def counts():
        groups = torch.distributed.distributed_c10d._world.pg_map
        return {group: group._get_backend(torch.device("cpu"))._get_sequence_number_for_group() for group in groups}

    trainer = make_trainer(settings, peers=peers, **layout)
    before, skipped_on_a_cpu = counts(), ("dist_all_gather_func", "dist_reduce_scatter_func")
    as_on_a_gpu = {name: getattr(param_and_grad_buffer, name).__wrapped__ for name in skipped_on_a_cpu}
    with mock.patch.multiple(param_and_grad_buffer, **as_on_a_gpu):
        sft_update(trainer, [whole((1, 2, 3, 4, 5))] * 4, lr=1e-3)
    list(trainer.adapter_shards())
    return sum(count > before[group] for group, count in counts().items())


@pytest.mark.parametrize("kind", ["glm_moe_dsa", "qwen3_moe", "llama"])
def test_one_rank_uses_as_many_groups_as_were_planned(kind, tmp_path):
    make_stock(kind).save_pretrained(tmp_path)
    settings = model_settings(tmp_path, quant="none")
    ranks = Ranks(outline_of(settings, on_gpu=True), with_entropy=False)
    assert groups_used(None, settings, {}) == ranks.communicators(Layout())


def test_a_config_that_was_planned_before_needs_no_torch():
    plan("mario-tiny")
    command = [sys.executable, "-X", "importtime", "-m", "nibble", "plan", "mario-tiny"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert not {line.rpartition("|")[2].strip() for line in imports.splitlines()} & {"torch", "ray"}


def test_the_chunk_sizes_are_those_of_the_code():
    for on_gpu, device in ((False, "cpu"), (True, "cuda")):
        assert mixers.ATTENTION_CHUNK_BYTES[on_gpu] == working_bytes(device)
        assert activations.LOGITS_AT_ONCE[on_gpu] == vocabulary.LOGITS_AT_ONCE[device]
    assert activations.EXPERT_SLICE_BYTES == SLICE_BYTES
    for name in ("MAX_BATCH", "MAX_PREFILL_TOKENS", "LEAST_ENTRIES"):
        assert getattr(engines, name) == getattr(running_batch, name)


def held_bytes(peers, settings, layout):
    groups = groups_used(peers, settings, layout)
    trainer = make_trainer(settings, peers=peers, **layout)
    factors = set(trainer.adapter.parameters().values())
    frozen = [tensor for tensor in (*trainer.model.parameters(), *trainer.model.buffers()) if tensor not in factors]
    storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in frozen}
    kinds = ("exp_avg", "exp_avg_sq", *(["master"] if settings.dtype != "fp32" else []))
    return {
        "groups": groups,
        "base_bytes": sum(storages.values()),
        "adapter_bytes": sum(factor.nbytes for factor in factors),
        "gradient_bytes": sum(factor.main_grad.nbytes for factor in factors),
        "optimizer_bytes": sum(
            {
                state[kind].data_ptr(): state[kind].nbytes
                for _, state in trainer.optimizer._owned.values()
                for kind in kinds
            }.values()
        ),
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "config", "keys", "layout"),
    [
        (
            "glm_moe_dsa",
            dict(moe_intermediate_size=128, n_routed_experts=16, indexer_types=["full", "shared", "full"]),
            dict(lora={"experts": "shared_outer"}),
            dict(ranks=4, tp=2, ep=2, etp=2),
        ),
        ("qwen3_moe", dict(moe_intermediate_size=192), dict(quant="nf4", dtype="bf16"), dict(ranks=4, pp=2, ep=2)),
        ("granitemoe", dict(vocab_size=1001), dict(quant="none", dtype="fp32"), dict(ranks=2, tp=2)),
        ("qwen3_next", {}, dict(quant="none", dtype="bf16"), dict(ranks=2, tp=2, ep=2)),
        ("gpt_oss", {}, dict(quant="none", dtype="bf16"), dict(ranks=2, tp=2, etp=2)),
        ("qwen3", dict(head_dim=32), dict(quant="nvfp4"), dict(ranks=2, tp=2)),
    ],
    ids=["glm", "qwen3", "granite", "delta net", "expert biases", "dense in 4 bits"],
)
def test_real_ranks_hold_what_was_planned(kind, config, keys, layout, tmp_path):
    make_stock(kind, **config).save_pretrained(tmp_path)
    settings = model_settings(tmp_path, **keys)
    converted = settings.model_copy(update={"base": str(prepare_base(settings).folder)})
    held = on_ranks(layout["ranks"], held_bytes, converted, layout)

    ranks, layout = Ranks(outline_of(settings, on_gpu=False), with_entropy=False), Layout(**layout)
    assert max(own["groups"] for own in held) == ranks.communicators(layout)
    for stage in range(layout.pp):
        planned = ranks.memory(layout, stage, 64, recompute=True)
        peers = [own for rank, own in enumerate(held) if layout.place(rank).pp == stage]
        for key in ("base_bytes", "adapter_bytes", "gradient_bytes"):
            assert getattr(planned, key) == pytest.approx(max(own[key] for own in peers), rel=0.01), key
        mean_state = sum(own["optimizer_bytes"] for own in peers) / len(peers)  # Megatron's ranges include padding.
        assert planned.optimizer_bytes == pytest.approx(mean_state, rel=0.01)


def test_only_passes_that_the_trainers_own_machine_has_room_for_keep_their_activations(glm):
    keys = f"model.base={glm}", "plan.gpu=B200"
    job, kept = training_job(load_recipe("glm-5.2-mario", keys)), flagship(glm)["tokens_without_recompute"]
    assert 0 < kept == tokens_without_recompute(job, True, 180 * GB) < job.recipe.trainer.token_budget
    within, beyond = (flagship(glm, "trainer.recompute=false", f"trainer.token_budget={n}") for n in (kept, kept + 1))
    assert within["trainer"]["total_bytes"] <= 0.75 * 180 * GB < beyond["trainer"]["total_bytes"]
    assert plan_for_a_gpu(job, kept).total_bytes == within["trainer"]["total_bytes"]
    assert plan_for_a_gpu(job, 0).total_bytes == flagship(glm)["trainer"]["total_bytes"]
    assert tokens_without_recompute(job, True, 2000 * GB) == job.recipe.trainer.token_budget
    assert flagship(glm, "trainer.recompute=true")["tokens_without_recompute"] is None
