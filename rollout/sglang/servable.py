"""Refusing, before any launch, what SGLang cannot serve or would serve wrongly."""

import json
import math
from typing import Any

from policy.adapter_files import with_warm_start_settings
from policy.architectures import ARCHITECTURES
from policy.errors import InputError
from policy.files import open_tensors
from policy.prepare import held_format
from policy.quantization_config import Scheme
from policy.settings import ModelSettings
from policy.source import Source, find_config, find_source
from rollout.settings import RolloutSettings
from rollout.sglang.user_flags import check_user_flags, value_of

_EMBEDDED = "set rollout.engine=embedded"
_MARLIN_HIDDEN, _MARLIN_WIDTH = 128, 64  # Its tiles.
_INDEX_HEAD_DIM = 128
_GLOBAL_SCALES = {"modelopt": ".weight_scale_2", "compressed-tensors": ".weight_global_scale"}

Config = dict[str, Any]


def check_servable(model: ModelSettings, rollout: RolloutSettings, on_gpu: bool) -> None:
    """Weights are fetched only after all that config.json can show, and only if they are stored in NVFP4."""
    is_launched = not rollout.sglang.urls
    if is_launched:
        check_user_flags(rollout.sglang.flags)
    config, scheme = find_config(model.base, model.layers)
    has_experts = any(_sparse_layers(config))
    form = held_format(model.base, scheme, model.quant) if has_experts else "none"
    if form == "nf4" or scheme.kind == "nf4":
        mend = "name the checkpoint that it was made from" if scheme.kind == "nf4" else "set model.quant=nvfp4"
        raise InputError(f"SGLang cannot serve {model.base} in NF4: {mend}, or {_EMBEDDED}")
    if rollout.routing_replay and not has_experts:
        raise InputError(f"{model.base} has no routed experts to replay: set rollout.routing_replay=false")
    is_quantized_here = form not in ("none", scheme.four_bit_format)
    if is_quantized_here or _is_truncated(model, config):  # The copy that is served gets the keys.
        config = ARCHITECTURES[config["model_type"]].serving_keys | config
    if is_launched:  # Its flags set this one.
        config |= {"indexer_rope_interleave": True}
    _check_config(model.base, config)

    runner = value_of(rollout.sglang.flags, "--moe-runner-backend") or "lora_marlin"
    on_marlin = form == "nvfp4" and "marlin" in runner
    if is_launched and on_gpu:
        _check_division(model.base, config, rollout.gpus)
        _check_kernels(model, config, scheme)
        if on_marlin:
            _check_marlin_tiles(model.base, config, rollout.gpus)
        if scheme.kind == "fp8" and not is_quantized_here:
            _check_fp8_blocks(model.base, config, scheme, rollout.gpus)
    elif is_launched and scheme.kind in ("compressed-tensors", "fp8") and not is_quantized_here:
        raise InputError(
            f"on a CPU, SGLang reads only plain floats and ModelOpt's NVFP4, and {model.base} is stored as "
            f"{scheme.kind}: name another checkpoint, or {_EMBEDDED}"
        )
    if on_marlin and not is_quantized_here:
        _check_global_scales(find_source(model.base, model.layers))


def _is_truncated(model: ModelSettings, config: Config) -> bool:
    return model.layers is not None and find_config(model.base)[0]["num_hidden_layers"] > config["num_hidden_layers"]


def _sparse_layers(config: Config) -> list[bool]:
    """Which layers have routed experts, as transformers and the trainer read the config."""
    layers = range(config["num_hidden_layers"])
    match config["model_type"]:
        case "glm_moe_dsa" if kinds := config.get("mlp_layer_types"):
            return [kind == "sparse" for kind in kinds]
        case "glm_moe_dsa":
            return [layer >= config.get("first_k_dense_replace", 3) for layer in layers]
        case "qwen3_moe":
            dense, step = config.get("mlp_only_layers") or (), config.get("decoder_sparse_step") or 1
            return [layer not in dense and (layer + 1) % step == 0 for layer in layers]
        case kind:
            return [kind == "granitemoe" for _ in layers]


def _expert_width(config: Config) -> int:
    """0 where there are none, or where the config leaves it to a default."""
    key = "intermediate_size" if config["model_type"] == "granitemoe" else "moe_intermediate_size"
    return config.get(key, 0) if any(_sparse_layers(config)) else 0


def _check_config(name: str, config: Config) -> None:
    kind, sparse = config["model_type"], _sparse_layers(config)
    if not config.get("architectures"):
        raise InputError(f'the config.json of {name} has no "architectures", by which SGLang picks a model: add it')
    if wrong := {key: value for key, value in ARCHITECTURES[kind].serving_keys.items() if config.get(key) != value}:
        lines = json.dumps(wrong)[1:-1]
        raise InputError(
            f"SGLang needs keys that transformers does not write: put {lines} in the config.json of {name}"
        )
    if kind == "qwen3_moe" and not all(sparse):
        raise InputError(
            f"layer {sparse.index(False)} of {name} is dense, and SGLang would serve it wrongly, as it gives experts "
            f"to every layer of a Qwen3-MoE: {_EMBEDDED}"
        )
    first = config.get("first_k_dense_replace", 3)
    if kind == "glm_moe_dsa" and sparse != [layer >= first for layer in range(len(sparse))]:
        raise InputError(
            f"SGLang gives experts to every layer from first_k_dense_replace = {first} on, and the mlp_layer_types of "
            f"{name} differ: correct its config.json, or {_EMBEDDED}"
        )


def _check_division(name: str, config: Config, gpus: int) -> None:
    """Tensor parallelism cuts heads and MLPs evenly. It repeats key heads if there are too few."""
    sizes = {key: config.get(key) or 0 for key in ("num_attention_heads", "intermediate_size", "num_key_value_heads")}
    if all(_sparse_layers(config)):
        del sizes["intermediate_size"]
    if sizes["num_key_value_heads"] and gpus % sizes["num_key_value_heads"] == 0:
        del sizes["num_key_value_heads"]
    for key, size in (sizes | {"the experts' width": _expert_width(config)}).items():
        if size % gpus:
            raise InputError(f"rollout.gpus is {gpus}, and {key} of {name} is {size}: choose a number that divides it")


def _check_kernels(model: ModelSettings, config: Config, scheme: Scheme) -> None:
    if config["model_type"] == "glm_moe_dsa" and config.get("index_head_dim", _INDEX_HEAD_DIM) != _INDEX_HEAD_DIM:
        raise InputError(
            f"on a GPU, SGLang's sparse attention needs an index_head_dim of {_INDEX_HEAD_DIM}, and {model.base} has "
            f"{config['index_head_dim']}: set model.device=cpu, or {_EMBEDDED}"
        )
    if not any(_sparse_layers(config)):
        return
    if model.dtype == "fp32":
        raise InputError(f"on a GPU, SGLang runs experts with LoRA only in bf16: set model.dtype=bf16, or {_EMBEDDED}")
    # One name covers every kind of MLP, so any of them puts a LoRA on the routed experts.
    if scheme.kind == "compressed-tensors" and with_warm_start_settings(model).lora.targets != ("attention",):
        raise InputError(
            f"on a GPU, SGLang has no LoRA for experts in compressed-tensors' NVFP4, which {model.base} is in: name "
            "a ModelOpt or an unquantized checkpoint, or set model.lora.targets=[attention]"
        )


def _check_marlin_tiles(name: str, config: Config, gpus: int) -> None:
    if (hidden := config.get("hidden_size", 0)) % _MARLIN_HIDDEN:
        raise InputError(
            f"SGLang's Marlin kernel needs a hidden_size that is a multiple of {_MARLIN_HIDDEN}, and {name} has "
            f"{hidden}: {_EMBEDDED}"
        )
    if (width := _expert_width(config)) // gpus % _MARLIN_WIDTH:
        raise InputError(
            f"SGLang's Marlin kernel needs a multiple of {_MARLIN_WIDTH} of an expert's width on each GPU, and "
            f"{name} has {width} over {gpus}: {_EMBEDDED if width % _MARLIN_WIDTH else 'lower rollout.gpus'}"
        )


def _check_fp8_blocks(name: str, config: Config, scheme: Scheme, gpus: int) -> None:
    rows, width = scheme.described["weight_block_size"][0], _expert_width(config)
    if width // gpus % rows:
        raise InputError(
            f"SGLang needs whole FP8 blocks of {rows} rows on each GPU, and the experts of {name} have {width} over "
            f"{gpus}: set model.quant=nvfp4{'' if width % rows else ', or lower rollout.gpus'}"
        )


def _check_global_scales(source: Source) -> None:
    """Marlin multiplies gate and up as one matrix, by the gate's scale, and only warns if up's is another."""
    ending = _GLOBAL_SCALES[source.scheme.kind]
    gate, up = (f".{projection}{ending}" for projection in source.architecture.expert_projections[:2])
    scales = _read_scalars(source, {name for name in source.tensor_names if name.endswith((gate, up))})
    pairs = {name: name.removesuffix(gate) + up for name in sorted(scales) if ".experts." in name and gate in name}
    # A scale that is missing is the base reader's to report.
    unequal = [
        name
        for name, other in pairs.items()
        if other in scales and not math.isclose(scales[name], scales[other], rel_tol=1e-5)
    ]
    if unequal:
        first = unequal[0]
        raise InputError(
            f"gate and up have unequal global scales in {len(unequal)} of the {len(pairs)} experts of {source.name}, "
            f"such as {first.removesuffix(gate)} ({scales[first]:.6g} and {scales[pairs[first]]:.6g}), and SGLang's "
            "Marlin kernel would use the gate's for both: make the base with `nibble quantize` from the unquantized "
            f"checkpoint, or {_EMBEDDED}"
        )


def _read_scalars(source: Source, names: set[str]) -> dict[str, float]:
    scalars: dict[str, float] = {}
    for path in source.files:
        with open_tensors(path, "numpy") as file:
            headers = {name: file.get_slice(name) for name in names.intersection(file.keys())}
            wanted = [name for name, header in headers.items() if math.prod(header.get_shape()) == 1]
            needs_torch = any(headers[name].get_dtype() not in ("F32", "F16") for name in wanted)  # NumPy has no bf16.
        with open_tensors(path, "pt" if needs_torch else "numpy") as file:
            scalars |= {name: file.get_tensor(name).item() for name in wanted}
    return scalars
