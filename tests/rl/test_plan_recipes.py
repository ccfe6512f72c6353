"""The plans of the shipped recipes for published models, against arithmetic done by hand."""

import json

import pytest

from nibble.rl.recipe.loading import load_recipe
from tests.support.builders import nibble_command
from tests.support.models.published_configs import write_config
from tests.support.models.stock_models import make_stock

GB = 10**9
QWEN, GPT_OSS, KIMI = "qwen3.6-35b-a3b-mario", "gpt-oss-20b-mario", "kimi-k2.5-mario"


@pytest.fixture
def run_plan(tmp_path):
    def run(name, *arguments):
        base = write_config(load_recipe(name).model.base, tmp_path)
        return nibble_command("plan", name, f"model.base={base}", *arguments).stdout

    return run


@pytest.fixture
def plan(run_plan):
    return lambda *arguments: json.loads(run_plan(*arguments, "--json"))


@pytest.mark.parametrize(
    ("name", "parameters", "machine", "gpus"),
    [
        (QWEN, 34_660_610_688, "H100", 1),
        (GPT_OSS, 20_914_757_184, "H100", 1),
        ("glm-5.3-mario-one-node", 743_377_000_704, "B200", 8),
        (KIMI, 1_026_408_209_408, "H200", 16),
    ],
)
def test_a_recipe_fits_the_gpus_that_it_names(plan, name, parameters, machine, gpus):
    """The counts are transformers', from the published configs."""
    found, recipe = plan(name), load_recipe(name)
    assert (found["parameters"], found["machine"], found["fits"]) == (parameters, machine, True)
    assert recipe.rollout.engine == "sglang" and recipe.dapo.steps
    assert recipe.trainer.ranks + recipe.rollout.gpus * (not recipe.rollout.colocate) == gpus
    if recipe.rollout.colocate:
        assert found["cache_tokens"] >= recipe.rollout.sglang.concurrency * recipe.trainer.token_budget // 2


def test_the_rehearsal_fits_one_gpu_of_24_gb(plan):
    found = plan("qwen3-0.6b-gsm8k", "env={id: nibble/Mario-v0}", "eval.args={}", "plan={gpu: 24, shared: true}")
    assert round(found["parameters"] / 1e9, 1) == 0.6 and found["fits"] and found["colocation"]
    assert found["trainer"]["base_bytes"] == 2 * found["parameters"]  # A dense model is left in bf16.


def test_fp8_is_decoded_everywhere_but_in_sglang_on_a_gpu(plan):
    found = plan(QWEN)
    nvfp4 = 40 * 257 * 3 * 512 * 2048 + 248320 * 2048  # The routed and shared experts, and the head.
    fp8 = 30 * 2048 * (8192 + 2 * 4096) + 10 * 2048 * (8192 + 2 * 512 + 4096)
    held = nvfp4 * 9 / 16 + (found["parameters"] - nvfp4) * 2
    assert found["trainer"]["base_bytes"] == pytest.approx(held, rel=1e-4)
    assert found["engine"]["base_bytes"] == found["trainer"]["base_bytes"] - fp8  # And no vision tower.
    embedded = plan(QWEN, "rollout={engine: embedded}")
    assert embedded["engine"]["base_bytes"] == found["trainer"]["base_bytes"]


def test_the_copy_that_nibble_quantizes_has_no_fp8_left(tmp_path):
    def engine_bytes(quant, **keys):
        folder = tmp_path / f"{quant}{len(keys)}"
        make_stock("qwen3_moe", **keys).config.save_pretrained(folder)
        model = f"model={{base: {folder}, quant: {quant}}}"
        found = nibble_command("plan", "mario-tiny", model, "rollout.engine=sglang", "plan.gpu=H100", "--json")
        return json.loads(found.stdout)["engine"]["base_bytes"]

    in_fp8 = dict(quantization_config={"quant_method": "fp8", "weight_block_size": [16, 16]})
    assert engine_bytes("nvfp4", **in_fp8) == engine_bytes("nvfp4")
    assert engine_bytes("none", **in_fp8) < 0.6 * engine_bytes("none")


def test_delta_nets_have_states_in_place_of_keys(plan, run_plan):
    found, state = plan(QWEN), 30 * (32 * 128 * 128 * 4 + 8192 * 4 * 2)
    engine = found["engine"]
    assert engine["kv_cache_bytes"] == found["cache_tokens"] * 10 * 2 * 2 * 256 * 2
    assert engine["state_bytes"] == (5 * 16 + 1) * state
    resting = found["colocation"]["stepping"]["engine_bytes"]
    assert resting == engine["total_bytes"] - engine["kv_cache_bytes"] - engine["state_bytes"]
    assert "lower rollout.sglang.concurrency" in run_plan(QWEN, "rollout.sglang.concurrency=64")


def test_sglang_repeats_key_heads_where_there_are_fewer_than_gpus(plan):
    two, four, eight = (plan(QWEN, "rollout.colocate=false", f"rollout.{gpus=}")["engine"] for gpus in (2, 4, 8))
    assert two["kv_cache_bytes"] == eight["kv_cache_bytes"] == (16384 + 3 * 64) * 10 * 2 * 256 * 2
    # What is cut evenly halves twice, so this leaves what each GPU has whole, with one of two key heads in FP8.
    whole = 2 * eight["base_bytes"] - four["base_bytes"]
    others = 40 * (257 + 2) * 2048 * 2 + 30 * 8192 * 4 * 2 + 40 * 256 * 3 * 4  # Routers, norms, convolutions, scales.
    assert whole == pytest.approx(10 * 2 * 256 * 2048 + others, rel=0.01)


def test_mxfp4_is_padded_in_sglang_and_windows_have_a_smaller_pool(plan):
    found, experts = plan(GPT_OSS), 24 * 32 * 3
    rest = (found["parameters"] - experts * 2880 * 2880) * 2
    assert found["trainer"]["base_bytes"] == pytest.approx(experts * 2880 * 2880 * 17 / 32 + rest, rel=1e-4)
    assert found["engine"]["base_bytes"] == pytest.approx(experts * 3072 * 2944 * 17 / 32 + rest, rel=1e-4)
    token = (12 + 12 * 0.8) * 2 * 8 * 64 * 2
    assert found["engine"]["kv_cache_bytes"] == pytest.approx(found["cache_tokens"] * token, rel=1e-4)


def test_kimi_has_int4_a_latent_cache_and_a_tower_in_sglang(plan):
    whole = plan(KIMI, "trainer={ranks: 1}", "plan.gpu=2000")["trainer"]["base_bytes"]
    experts = 60 * 384 * 3 * 2048 * 7168
    assert whole == pytest.approx(experts * 9 / 16 + (1_026_408_209_408 - experts) * 2, rel=1e-3)
    found = plan(KIMI)
    assert found["engine"]["kv_cache_bytes"] == (32768 + 3 * 64) * 61 * (512 + 64) * 2
    tower = 27 * (4 * 1152 * 1152 + 2 * 1152 * 4304) * 2
    assert tower <= found["engine"]["base_bytes"] - found["trainer"]["base_bytes"] < 1.5 * tower
