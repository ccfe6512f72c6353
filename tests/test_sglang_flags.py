"""SGLang's command line, against SGLang's own checks, and what is refused before a launch."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import huggingface_hub
import psutil
import pytest
from transformers import AutoConfig

from policy.architectures import ARCHITECTURES
from policy.errors import InputError
from policy.quantization_config import NF4, modelopt_scheme
from policy.settings import TARGETS, AdapterSpec, LoraSettings, ModelSettings
from policy.source import find_config
from rl.plan import make_plan
from rl.recipe import load_recipe, shipped_recipes
from rollout.settings import RolloutSettings
from rollout.sglang.flags import server_environment, server_flags
from rollout.sglang.servable import check_servable
from rollout.sglang.server import find_python
from rollout.sglang.user_flags import REFUSED, check_user_flags
from tests import foreign
from tests.builders import edit_json, tiny_glm
from tests.oracle import save_sharded, stored_in
from tests.stock_models import make_stock

SERVING_KEYS = ARCHITECTURES["glm_moe_dsa"].serving_keys
CLASSES = {"glm_moe_dsa": "GlmMoeDsa", "qwen3_moe": "Qwen3Moe", "granitemoe": "GraniteMoe", "llama": "Llama"}
# As NVIDIA's checkpoint has it, with the wish for an FP8 cache.
NVIDIA = modelopt_scheme(["lm_head"]).described | {
    "kv_cache_scheme": {"dynamic": False, "num_bits": 8, "type": "float"}
}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
COMPRESSED = foreign.CONFIGS[foreign.compressed_tensors]


def config_folder(folder, kind="glm_moe_dsa", **changes):
    """No weights. transformers' defaults are the real model's sizes."""
    AutoConfig.for_model(kind).save_pretrained(folder)
    keys = {"architectures": [f"{CLASSES[kind]}ForCausalLM"], **ARCHITECTURES[kind].serving_keys}
    if kind == "glm_moe_dsa":
        keys["indexer_types"] = ["full" if layer < 3 or layer % 4 == 2 else "shared" for layer in range(78)]
    edit_json(folder / "config.json", **keys | changes)
    return folder


def check(base, on_gpu=True, model=None, **rollout):
    check_servable(ModelSettings(base=str(base), **model or {}), RolloutSettings(engine="sglang", **rollout), on_gpu)


def source_of(folder, targets=TARGETS):
    config, scheme = find_config(str(folder))
    return SimpleNamespace(folder=folder, config=config, scheme=scheme, targets=targets)


def value(flags, flag):
    return flags[flags.index(flag) + 1]


QWEN, GRANITE, LLAMA = ({"kind": kind} for kind in ("qwen3_moe", "granitemoe", "llama"))
ATTACHED = {"sglang": {"urls": ["http://127.0.0.1:1"]}}
BASE_REFUSALS = [
    ({}, {"model": {"quant": "nf4"}}, "NF4: set model.quant=nvfp4"),
    ({"quantization_config": NF4}, {}, "NF4: name the checkpoint"),
    (QWEN | {"mlp_only_layers": [2]}, {}, "layer 2 of .* is dense"),
    (QWEN | {"decoder_sparse_step": 2}, {}, "layer 0 of .* is dense"),
    ({"topk_method": None, "quantization_config": NVIDIA}, {}, 'put "topk_method": "noaux_tc" in'),
    ({"scoring_func": "softmax"}, {}, 'put "scoring_func": "sigmoid" in'),
    ({"architectures": None}, {}, '"architectures"'),
    ({"first_k_dense_replace": 1}, {}, "mlp_layer_types"),
    (LLAMA, {"routing_replay": True}, "no routed experts"),
    ({}, {"routing_replay": True, "model": {"layers": 3}}, "no routed experts"),
]
LAUNCH_REFUSALS = [
    ({}, {"model": {"dtype": "fp32"}}, "only in bf16"),
    ({}, {"gpus": 3}, "rollout.gpus is 3, and num_attention_heads"),
    (LLAMA | {"num_attention_heads": 8, "num_key_value_heads": 6}, {"gpus": 4}, "num_key_value_heads"),
    ({}, {"gpus": 64}, "2048 over 64: lower rollout.gpus"),
    (QWEN, {"gpus": 8}, "768 over 8: lower rollout.gpus"),
    (GRANITE | {"hidden_size": 192}, {}, "multiple of 128"),
    ({"index_head_dim": 64}, {}, "index_head_dim of 128"),
    ({"quantization_config": COMPRESSED}, {}, "no LoRA for experts in compressed-tensors"),
    ({"quantization_config": FP8}, {"gpus": 32, "model": {"quant": "none"}}, "whole FP8 blocks"),
    ({"quantization_config": FP8}, {"on_gpu": False, "model": {"quant": "none"}}, "on a CPU"),
    ({}, {"sglang": {"flags": ["--dp-size", "2"]}}, "rollout.replicas"),
]


@pytest.mark.parametrize(("config", "keys", "message"), BASE_REFUSALS + LAUNCH_REFUSALS)
def test_what_a_config_shows_is_refused_before_any_weights_are_fetched(config, keys, message, tmp_path, monkeypatch):
    def download(repository, revision, allow_patterns):
        assert set(allow_patterns) == {"config.json", "hf_quant_config.json"}
        return config_folder(tmp_path, **config)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    with pytest.raises(InputError, match=message):
        check("some/model", **keys)


@pytest.mark.parametrize(("config", "keys", "message"), BASE_REFUSALS)
def test_a_base_that_cannot_be_served_is_refused_for_attached_servers_too(config, keys, message, tmp_path):
    with pytest.raises(InputError, match=message):
        check(config_folder(tmp_path, **config), on_gpu=False, **keys | ATTACHED)


@pytest.mark.parametrize(
    ("config", "keys"),
    [
        ({}, {"gpus": 8, "routing_replay": True}),
        ({}, {"model": {"dtype": "fp32"}, "on_gpu": False}),
        ({}, {"model": {"dtype": "fp32"}, "gpus": 3, **ATTACHED}),
        ({"quantization_config": FP8}, {"gpus": 32}),  # Its NVFP4 copy is served.
        (QWEN, {"gpus": 4}),
        (QWEN, {"gpus": 8, "model": {"quant": "none"}}),  # With more GPUs than key heads.
        (GRANITE, {}),
        (LLAMA, {"model": {"quant": "nf4"}}),  # It has nothing to quantize.
    ],
)
def test_what_can_be_served_is_not_refused(config, keys, tmp_path):
    check(config_folder(tmp_path, **config), **keys)


def test_serving_keys_are_needed_only_in_a_folder_that_is_served_as_it_is(tmp_path):
    AutoConfig.for_model("glm_moe_dsa", architectures=["GlmMoeDsaForCausalLM"]).save_pretrained(tmp_path)
    check(tmp_path)
    check(tmp_path, model={"quant": "none", "layers": 5})
    for layers in (None, 78):
        with pytest.raises(InputError, match='"moe_layer_freq": 1, "topk_method"'):
            check(tmp_path, model={"quant": "none", "layers": layers})


@pytest.mark.parametrize("in_bf16", [False, True])
@pytest.mark.parametrize(
    ("tool", "ending"), [(foreign.modelopt, "weight_scale_2"), (foreign.compressed_tensors, "weight_global_scale")]
)
def test_unequal_gate_and_up_scales_are_refused(tool, ending, in_bf16, tmp_path):
    foreign.save_quantized(make_stock("glm_moe_dsa"), tmp_path, tool)
    edit_json(tmp_path / "config.json", **SERVING_KEYS)
    tensors = stored_in(tmp_path)
    for gate in [name for name in tensors if name.endswith(f"gate_proj.{ending}")]:
        tensors[gate] = tensors[gate].bfloat16() if in_bf16 else tensors[gate]
        tensors[gate.replace("gate_proj", "up_proj")] = tensors[gate].clone()
    save_sharded(tmp_path, tensors)
    check(tmp_path, **ATTACHED)

    tensors[f"model.layers.2.mlp.experts.4.up_proj.{ending}"] *= 1.02
    save_sharded(tmp_path, tensors)
    with pytest.raises(
        InputError, match=r"in 1 of the 12 experts .* model.layers.2.mlp.experts.4 .* `nibble quantize`"
    ):
        check(tmp_path, **ATTACHED)
    check(tmp_path, model={"layers": 2}, **ATTACHED)
    if tool is foreign.modelopt:  # This kernel has a scale for each.
        check(tmp_path, on_gpu=False, sglang={"flags": ["--moe-runner-backend=lora_cutedsl"]})


def test_our_own_quantizer_passes_and_the_checks_load_no_torch():
    script = f"""
import sys
from rollout.sglang.flags import server_flags
from rollout.sglang.servable import ModelSettings, RolloutSettings, check_servable
check_servable(ModelSettings(base={str(tiny_glm())!r}), RolloutSettings(engine="sglang"), on_gpu=False)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--dp=2"], r"--dp \(short for --dp-size\)"),
        (["--page-size", "64", "--speculative-algo", "NGRAM"], "ignores the seed"),
        (["--preferred-sampling-params", '{"top_p": 0.9}'], "how tokens are drawn"),
        (["--tp", "2"], "rollout.gpus"),
        (["--no-experts-shared"], "model.lora"),
        (["--api-key=secret"], "makes the keys"),
        (["secret"], "start with a flag"),
    ],
)
def test_flags_that_would_spoil_a_run_are_refused_however_they_are_spelled(flags, message):
    with pytest.raises(InputError, match=message) as error:
        check_user_flags(flags)
    assert "secret" not in str(error.value)


def test_the_server_is_sized_for_an_imported_adapter_and_the_users_flags_come_last(tmp_path):
    modules = {"model.layers.0.self_attn.o_proj": (4, 8.0), "model.layers.1.self_attn.o_proj": (24, 8.0)}
    spec = AdapterSpec(LoraSettings(rank=4, targets=("attention",), experts="shared_outer"), modules)
    rollout = RolloutSettings(engine="sglang", colocate=True, sglang={"flags": ["--log-level", "info"]})
    flags = server_flags(source_of(config_folder(tmp_path)), spec, ModelSettings(base="x"), rollout, False, 100)
    assert (value(flags, "--max-lora-rank"), value(flags, "--dtype")) == ("24", "float32")
    assert "kv_b_proj" in flags and not {"gate_proj", "--experts-shared-outer-loras"} & set(flags)
    assert "--enable-memory-saver" in flags  # On a CPU too, where a release is otherwise accepted and does nothing.
    assert flags[-2:] == ["--log-level", "info"]


PREFETCH = "--weight-loader-prefetch-checkpoints"


def flags_with_mounts(base, mounts):
    listed = [SimpleNamespace(mountpoint=str(path), fstype=kind) for path, kind in [("/", "ext4"), *mounts]]
    settings = ModelSettings(base="x"), RolloutSettings(engine="sglang")
    with mock.patch.object(psutil, "disk_partitions", return_value=listed):
        return server_flags(base, AdapterSpec(LoraSettings()), *settings, True, 100)


def test_weights_are_prefetched_only_from_network_storage(tmp_path):
    base = source_of(config_folder(tmp_path / "base"))
    (base.folder / "model.safetensors").symlink_to(tmp_path / "data/hub/blob")
    assert PREFETCH in flags_with_mounts(base, [(tmp_path / "data", "nfs4")])
    assert PREFETCH in flags_with_mounts(base, [(tmp_path, "autofs"), (tmp_path, "fuse.s3fs")])
    assert PREFETCH not in flags_with_mounts(base, [(tmp_path / "dat", "nfs4"), (base.folder, "nfs4")])
    assert PREFETCH not in flags_with_mounts(base, [(tmp_path / "data/hub", "xfs"), (tmp_path / "data", "nfs4")])


def test_compiled_kernels_go_beside_nibbles_cache_unless_the_user_names_a_place(monkeypatch):
    def caches():
        return [server_environment(True)[name] for name in ("SGLANG_CACHE_DIR", "SGLANG_JIT_CACHE_DIR")]

    monkeypatch.setenv("XDG_CACHE_HOME", "/data/cache")
    assert caches() == ["/data/cache/sglang", "/data/cache/sglang/jit"]
    monkeypatch.setenv("SGLANG_CACHE_DIR", "/fast")
    assert caches() == ["/fast", "/fast/jit"]
    monkeypatch.setenv("SGLANG_JIT_CACHE_DIR", "/jit")
    assert caches() == ["/fast", "/jit"]


HOPPER, BLACKWELL = 9, 10
GPU_RECIPES = [name for name in shipped_recipes() if load_recipe(name).model.base != "tiny-glm"]
VARIANTS = {
    "as shipped": [],
    "replay": ["rollout.routing_replay=true"],
    "per expert": ["model.lora.experts=per_expert"],
}
OTHER_BASES = {
    "qwen3_moe": (NVIDIA, ("attention", "experts"), "lora_marlin"),
    "granitemoe": (None, ("attention", "experts"), "lora_triton"),
    "llama": (None, ("attention", "mlp"), "auto"),
}


def recipe_flags(glm, name, *overrides):
    recipe = load_recipe(name, [f"model.base={glm}", "rollout.engine=sglang", "plan.gpu=B200", *overrides])
    model, tokens, cache_tokens = recipe.model, recipe.trainer.token_budget, make_plan(recipe).cache_tokens
    flags = server_flags(source_of(glm), AdapterSpec(model.lora), model, recipe.rollout, True, tokens, cache_tokens)
    return recipe, cache_tokens, flags


@pytest.mark.slow
def test_sglang_accepts_the_command_lines_on_hopper_and_blackwell(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "volume"))
    glm = config_folder(tmp_path / "glm", quantization_config=NVIDIA)
    cases = {
        f"{name}, {variant}": recipe_flags(glm, name, *overrides)
        for name in GPU_RECIPES
        for variant, overrides in VARIANTS.items()
    }
    lines = {label: flags for label, (*_, flags) in cases.items()}
    for kind, (scheme, targets, _) in OTHER_BASES.items():
        base = source_of(config_folder(tmp_path / kind, kind, quantization_config=scheme), targets)
        settings = ModelSettings(base=kind), RolloutSettings(engine="sglang")
        lines[kind] = server_flags(base, AdapterSpec(LoraSettings(targets=targets)), *settings, True, 65_536)
    flagship = lines["glm-5.2-mario, as shipped"]
    lines["on NFS"] = flags_with_mounts(source_of(glm), [(tmp_path, "nfs")])
    lines["own cache"] = [*flagship, "--kv-cache-dtype", "auto"]
    lines["old kernels"] = [*flagship, "--lora-backend", "triton"]
    lines["misspelled"] = [*flagship, "--moe-runner-backend", "lora_merlin"]

    jobs = {f"{label} on {major}": (major, flags) for label, flags in lines.items() for major in (HOPPER, BLACKWELL)}
    command = [find_python(None), "-P", Path(__file__).with_name("sglang_arguments.py"), tmp_path / "found.json"]
    subprocess.run(command, input=json.dumps(jobs), text=True, env=os.environ | server_environment(True), check=True)
    found = json.loads((tmp_path / "found.json").read_text())

    assert len(cases) >= 9 and found["plugins"] == []
    for major, decode_kernel, own_cache in ((HOPPER, "fa3", "bfloat16"), (BLACKWELL, "trtllm", "fp8_e4m3")):
        for label, (recipe, cache_tokens, _) in cases.items():
            expected = {
                "error": None,
                "model_quantization": "modelopt_fp4",
                "moe_runner_backend": "lora_marlin",
                "lora_backend": "triton_v2",
                "attention_backend": "dsa",
                "dsa_decode_backend": decode_kernel,
                "dense_shortcut_up_to": 0,
                "indexer_rope_interleave": True,
                "graphs": ["breakable", "full"],
                "kv_cache_dtype": "bfloat16",
                "disable_shared_experts_fusion": True,
                "disable_radix_cache": False,
                "speculative_algorithm": None,  # Nothing else makes it ignore a request's seed.
                "sampling_defaults": "openai",
                "tp_size": recipe.rollout.gpus,
                "dp_size": 1,
                "max_total_tokens": cache_tokens,
                "enable_memory_saver": recipe.rollout.colocate,
                "enable_return_routed_experts": recipe.rollout.routing_replay,
                "experts_shared_outer_loras": recipe.model.lora.experts == "shared_outer" or None,
                "longest_prompt": recipe.trainer.token_budget,
            }
            assert {key: found[f"{label} on {major}"].get(key) for key in expected} == expected, (label, major)
            timers = [found[f"{label} on {major}"][key] for key in ("watchdog_timeout", "dist_timeout")]
            ours = recipe.rollout.sglang
            assert min(*timers, found["warmup_timeout"]) > max(ours.timeout, ours.start_timeout)
        for kind, (*_, runner) in OTHER_BASES.items():
            one = found[f"{kind} on {major}"]
            assert (one.get("error"), one.get("moe_runner_backend")) == (None, runner), (kind, major)
        assert found[f"on NFS on {major}"]["weight_loader_prefetch_checkpoints"]
        assert found[f"own cache on {major}"]["kv_cache_dtype"] == own_cache
        assert "requires --lora-backend triton_v2" in found[f"old kernels on {major}"]["error"]
        assert "SystemExit" in found[f"misspelled on {major}"]["error"]

    assert {Path(path).is_relative_to(tmp_path / "volume") for path in found["caches"]} == {True}
    assert {PREFETCH in flags_with_mounts(source_of(glm), [(glm, kind)]) for kind in found["not_prefetched"]} == {True}

    # A name that SGLang no longer knows would be set, or refused, in vain.
    names = {name for name in server_environment(True) | server_environment(False) if name.startswith("SGLANG_")}
    assert names - set(found["variables"]) == {"SGLANG_HOST_IP"}  # Which it reads without declaring it.
    assert set(REFUSED) <= set(found["options"])
    taken_for_short = {option for option in found["options"] if any(flag.startswith(option) for flag in REFUSED)}
    assert taken_for_short - set(REFUSED) == {"--model"}  # Which is --model-path.
