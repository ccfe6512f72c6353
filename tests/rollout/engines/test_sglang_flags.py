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
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from nibble.core.errors import InputError
from nibble.policy.base.source import Source, find_description
from nibble.policy.models.registry import FAMILIES
from nibble.policy.quant.quantization_config import NF4, modelopt_scheme
from nibble.policy.settings import AdapterSpec, LoraSettings, ModelSettings, ModelSpec
from nibble.rl.plan.planner import make_plan
from nibble.rl.recipe.job import training_job
from nibble.rl.recipe.loading import load_recipe, shipped_recipes
from nibble.rollout.engines.sglang.flags import server_environment, server_flags
from nibble.rollout.engines.sglang.servable import check_servable
from nibble.rollout.engines.sglang.server import PLUGIN, find_python
from nibble.rollout.engines.sglang.user_flags import REFUSED, check_user_flags
from nibble.rollout.settings import EnvSettings, RolloutSettings
from tests.support.builders import edit_json, tiny_glm
from tests.support.models import foreign
from tests.support.models.oracle import save_sharded, stored_in
from tests.support.models.published_configs import write_config
from tests.support.models.stock_models import make_stock
from tests.support.paths import SUPPORT

SERVING_KEYS = FAMILIES["glm_moe_dsa"].serving.keys
# Each one's class, its runner for experts, and its LoRA backend.
PUBLISHED = {
    "nvidia/Qwen3.6-35B-A3B-NVFP4": ("Qwen3_5MoeForConditionalGeneration", "lora_marlin", "triton_v2"),
    "openai/gpt-oss-20b": ("GptOssForCausalLM", "marlin", "triton_v2"),
    "nvidia/GLM-5.3-NVFP4": ("GlmMoeDsaForCausalLM", "lora_marlin", "triton_v2"),
    "moonshotai/Kimi-K2.5": ("KimiK25ForConditionalGeneration", "marlin", "triton"),
    "Qwen/Qwen3-0.6B": ("Qwen3ForCausalLM", "auto", "triton_v2"),
}
# As NVIDIA's checkpoint has it, with the wish for an FP8 cache.
NVIDIA = modelopt_scheme(["lm_head"]).described | {
    "kv_cache_scheme": {"dynamic": False, "num_bits": 8, "type": "float"}
}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
COMPRESSED = foreign.CONFIGS[foreign.compressed_tensors]


def config_folder(folder, kind="glm_moe_dsa", **changes):
    """No weights. transformers' defaults are a real model's sizes."""
    AutoConfig.for_model(kind, **{"head_dim": 128} if kind == "ministral" else {}).save_pretrained(folder)
    keys = {"architectures": [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[kind]], **FAMILIES[kind].serving.keys}
    if kind == "glm_moe_dsa":
        keys["indexer_types"] = ["full" if layer < 3 or layer % 4 == 2 else "shared" for layer in range(78)]
    edit_json(folder / "config.json", **keys | changes)
    return folder


def published_folder(folder, hub_id):
    """With the keys for the repository's own code, which is not there to be run."""
    folder.mkdir(exist_ok=True)
    code = {"AutoConfig": "configuration.Config", "AutoModelForCausalLM": "modeling.Model"}
    edit_json(write_config(hub_id, folder) / "config.json", architectures=[PUBLISHED[hub_id][0]], auto_map=code)
    return folder


def check(base, on_gpu=True, model=None, tokens=8192, **rollout):
    settings = ModelSettings(base=str(base), **model or {}), RolloutSettings(engine="sglang", **rollout)
    check_servable(*settings, on_gpu, tokens)


def source_of(folder):
    return Source(**vars(find_description(str(folder))), folder=folder, files=[], tensor_names=frozenset())


def value(flags, flag):
    return flags[flags.index(flag) + 1]


QWEN, GRANITE, LLAMA = ({"kind": kind} for kind in ("qwen3_moe", "granitemoe", "llama"))
ATTACHED = {"sglang": {"urls": ["http://127.0.0.1:1"]}}
BASE_REFUSALS = [
    ({}, {"model": {"quant": "nf4"}}, "NF4: set model.quant=nvfp4"),
    ({"quantization_config": NF4}, {}, "NF4: name the checkpoint"),
    (QWEN | {"mlp_only_layers": [2]}, {}, "layer 2 of .* is dense"),
    (QWEN | {"decoder_sparse_step": 2}, {}, "layer 0 of .* is dense"),
    ({"moe_layer_freq": None, "quantization_config": NVIDIA}, {}, 'put "moe_layer_freq": 1 in'),
    ({"scoring_func": "softmax"}, {}, "scoring_func is softmax"),
    ({"architectures": None}, {}, '"architectures"'),
    ({"first_k_dense_replace": 1}, {}, "mlp_layer_types"),
    (LLAMA, {"routing_replay": True}, "no routed experts"),
    ({}, {"routing_replay": True, "model": {"layers": 3}}, "no routed experts"),
    ({"kind": "mistral"}, {}, "ignores the sliding window of 4096 .* trainer.token_budget=4096"),
    ({"kind": "olmoe", "clip_qkv": 8.0}, {}, "clip_qkv is 8.0 .* would use None"),
    ({"kind": "mixtral", "head_dim": 96}, {}, "head_dim is 96 .* would use 128"),
    ({"kind": "qwen3_next", "layer_types": 24 * ["full_attention", "linear_attention"]}, {}, "layer_types is"),
    ({"kind": "gemma4_unified_text"}, {}, "only with its vision part"),
    ({"kind": "gpt_oss"}, {}, "in NVFP4: .* model.quant=none"),
    ({}, {"model": {"lora": {"targets": ["attention", "head"]}}}, r"include head.*targets=\[attention\]"),
    (
        {"quantization_config": COMPRESSED},
        {"model": {"lora": {"targets": ["attention", "mlp", "experts"]}}},
        r"no LoRA for NVFP4 experts .* compressed-tensors .*targets=\[attention,mlp\]",
    ),
]
LAUNCH_REFUSALS = [
    ({}, {"model": {"dtype": "fp32"}}, "only in bf16"),
    ({}, {"gpus": 3}, "rollout.gpus is 3, and num_attention_heads"),
    (
        LLAMA | {"hidden_size": 3072, "num_attention_heads": 12, "num_key_value_heads": 6},
        {"gpus": 4},
        "num_key_value_heads",
    ),
    ({}, {"gpus": 64}, "2048 over 64: lower rollout.gpus"),
    (QWEN, {"gpus": 8}, "768 over 8: lower rollout.gpus"),
    (GRANITE | {"hidden_size": 192}, {}, "multiple of 128"),
    ({"index_head_dim": 64}, {}, "index_head_dim of 128"),
    ({"kind": "olmoe"}, {"gpus": 2}, "on one GPU"),
    ({"kind": "qwen3_next", "linear_num_key_heads": 4}, {"gpus": 8}, "linear_num_key_heads"),
    ({"quantization_config": FP8}, {"gpus": 32, "model": {"quant": "none"}}, "whole FP8 blocks"),
    ({"quantization_config": FP8}, {"on_gpu": False, "model": {"quant": "none"}}, "on a CPU"),
    ({}, {"sglang": {"flags": ["--dp-size", "2"]}}, "rollout.replicas"),
]


@pytest.mark.parametrize(("config", "keys", "message"), BASE_REFUSALS + LAUNCH_REFUSALS)
def test_what_a_config_shows_is_refused_before_any_weights_are_fetched(config, keys, message, tmp_path, monkeypatch):
    def download(repository, revision, allow_patterns, ignore_patterns):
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
        (LLAMA, {"model": {"quant": "nvfp4"}}),
        ({"kind": "mistral"}, {"tokens": 4096}),
        ({"kind": "gemma3_text"}, {"tokens": 65_536}),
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
        InputError, match=r"in 1 of the 12 pairs .* model.layers.2.mlp.experts.4.up_proj.* `nibble quantize`"
    ):
        check(tmp_path, **ATTACHED)
    check(tmp_path, model={"layers": 2}, **ATTACHED)
    if tool is foreign.modelopt:  # This kernel has a scale for each.
        check(tmp_path, on_gpu=False, sglang={"flags": ["--moe-runner-backend=lora_cutedsl"]})


def test_unequal_scales_in_dense_layers_that_sglang_fuses_are_refused(tmp_path):
    foreign.save_quantized(make_stock("llama"), tmp_path, foreign.modelopt, "self_attn")
    with pytest.raises(InputError, match=r"of the 4 pairs .*self_attn\.[kv]_proj"):
        check(tmp_path)


def gpt_oss_job(folder, *keys):
    base = published_folder(folder / "base", "openai/gpt-oss-20b")
    return training_job(load_recipe("mario-tiny", [f"model.base={base}", f"run_dir={folder / 'run'}", *keys]))


def test_the_default_targets_leave_out_what_the_engine_cannot_apply_and_say_so(tmp_path, caplog):
    assert gpt_oss_job(tmp_path).model.lora.targets == ("attention", "experts")
    with caplog.at_level("INFO", "nibble"):
        job = gpt_oss_job(tmp_path, "rollout.engine=sglang")
    assert job.model.lora.targets == job.recipe.model.lora.targets == ("attention",)
    assert "leave out experts: SGLang has no LoRA for the quantized experts of gpt-oss" in caplog.text
    check_servable(job.model, job.recipe.rollout, True, 8192)

    asked = gpt_oss_job(tmp_path, "rollout.engine=sglang", "model.lora.targets=[attention,experts]")
    with pytest.raises(InputError, match=r"include experts.*set model.lora.targets=\[attention\]"):
        check_servable(asked.model, asked.recipe.rollout, True, 8192)
    with pytest.raises(InputError, match="merge the adapter"):
        check_servable(ModelSpec.of(asked.model, adapter=tmp_path), asked.recipe.rollout, True, 8192)


def test_our_own_quantizer_passes_and_the_checks_load_no_torch():
    check(tiny_glm(), on_gpu=False)  # The first look at a config needs transformers, and is remembered.
    script = f"""
import sys
from nibble.rollout.engines.sglang.flags import server_flags
from nibble.policy.settings import ModelSettings
from nibble.rollout.engines.sglang.servable import check_servable
from nibble.rollout.settings import RolloutSettings
check_servable(ModelSettings(base={str(tiny_glm())!r}), RolloutSettings(engine="sglang"), False, 8192)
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
GPU_RECIPES = [
    name for name in shipped_recipes() if name.startswith(("glm", "granite", "qwen3-30b"))
]  # With GLM as base.
VARIANTS = {
    "as shipped": [],
    "replay": ["rollout.routing_replay=true"],
    "per expert": ["model.lora.experts=per_expert"],
}
_GEMMA_4 = dict(enable_moe_block=True, num_experts=128, top_k_experts=8, moe_intermediate_size=704)
_IN_EXPERTS = NVIDIA | {"ignore": ["lm_head", "*self_attn*", "*mlp.*_proj", "*per_layer*"]}
# A config, the runner for its experts, and its LoRA backend.
OTHER_BASES = {
    "granitemoe in bf16": (GRANITE, "lora_triton", "triton_v2"),
    "gpt_oss in bf16": ({"kind": "gpt_oss"}, "triton", "triton"),
    "deepseek_v3 in FP8": ({"kind": "deepseek_v3", "quantization_config": FP8}, "lora_marlin", "triton_v2"),
    "compressed NVFP4": ({"quantization_config": COMPRESSED}, "marlin", "triton_v2"),
    "gemma4 with experts": (
        {"kind": "gemma4_text", "quantization_config": _IN_EXPERTS, **_GEMMA_4},
        "marlin",
        "triton_v2",
    ),
}
for _kind in FAMILIES.keys() - {"gpt_oss", "gemma4_unified_text"}:
    _is_mixture = any(key.endswith("_experts") and size for key, size in vars(AutoConfig.for_model(_kind)).items())
    OTHER_BASES[_kind] = (
        {"kind": _kind, "quantization_config": NVIDIA},
        "lora_marlin" if _is_mixture else mock.ANY,
        "triton_v2",
    )


def default_flags(folder):
    quant = "auto" if find_description(str(folder)).scheme.four_bit_format else "none"
    keys = [f"model.base={folder}", f"model.quant={quant}", "rollout.engine=sglang", "model.device=auto"]
    job = training_job(load_recipe("mario-tiny", keys))
    return server_flags(source_of(folder), AdapterSpec(job.model.lora), job.model, job.recipe.rollout, True, 4096)


def recipe_flags(glm, name, *overrides):
    recipe = load_recipe(name, [f"model.base={glm}", "rollout.engine=sglang", "plan.gpu=B200", *overrides])
    model, tokens, cache_tokens = (
        recipe.model,
        recipe.trainer.token_budget,
        make_plan(training_job(recipe.changed(env=EnvSettings(id="any")))).cache_tokens,  # No data set is fetched.
    )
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
    others = {label: (config_folder(tmp_path / label, **keys), *rest) for label, (keys, *rest) in OTHER_BASES.items()}
    for hub_id, (_, *rest) in PUBLISHED.items():
        others[hub_id] = published_folder(tmp_path / hub_id.replace("/", "-"), hub_id), *rest
    lines |= {label: default_flags(folder) for label, (folder, *_) in others.items()}
    flagship = lines["glm-5.2-mario, as shipped"]
    lines["on NFS"] = flags_with_mounts(source_of(glm), [(tmp_path, "nfs")])
    lines["own cache"] = [*flagship, "--kv-cache-dtype", "auto"]
    lines["old kernels"] = [*flagship, "--lora-backend", "triton"]
    lines["misspelled"] = [*flagship, "--moe-runner-backend", "lora_merlin"]

    jobs = {f"{label} on {major}": (major, flags) for label, flags in lines.items() for major in (HOPPER, BLACKWELL)}
    command = [find_python(None), "-P", SUPPORT / "engines" / "sglang_arguments.py", tmp_path / "found.json"]
    variables = os.environ | server_environment(True) | {"PYTHONPATH": str(PLUGIN)}
    subprocess.run(command, input=json.dumps(jobs), text=True, env=variables, check=True)
    found = json.loads((tmp_path / "found.json").read_text())

    assert len(cases) >= 9 and sorted(found["plugins"]) == sorted(variables["SGLANG_PLUGINS"].split(","))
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
        for label, (_, runner, backend) in others.items():
            expected = {"error": None, "moe_runner_backend": runner, "lora_backend": backend, "is_multimodal": False}
            expected |= {"trust_remote_code": False, "disable_radix_cache": False}
            assert {key: found[f"{label} on {major}"].get(key) for key in expected} == expected, (label, major)
            assert found[f"{label} on {major}"]["kv_cache_dtype"] in ("bf16", "bfloat16")
        assert found[f"moonshotai/Kimi-K2.5 on {major}"]["disable_chunked_prefix_cache"]
        qwen, gemma = found[f"nvidia/Qwen3.6-35B-A3B-NVFP4 on {major}"], found[f"gemma4 with experts on {major}"]
        assert (qwen["model_quantization"], qwen["fp4_gemm_runner_backend"]) == ("modelopt_mixed", "marlin")
        assert {"in_proj_qkvz", "in_proj_ba", "out_proj", "q_proj"} < set(qwen["lora_target_modules"])
        assert "except_experts" in set(gemma["lora_target_modules"]) - set(qwen["lora_target_modules"])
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
