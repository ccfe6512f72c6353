"""Checkpoints and adapters as other tools write them, made without any of nibble's code."""

import json
import re

import bitsandbytes.functional as bnb
import torch
from compressed_tensors.compressors.nvfp4.helpers import pack_fp4_to_uint8
from compressed_tensors.compressors.pack_quantized.base import PackedQuantizationCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.quant_args import FP4_E2M1_DATA
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.support.models.oracle import as_served, decode_nvfp4, save_sharded, stored_in
from tests.support.models.published import load_published

EXPERTS, EVERYTHING = r"\.experts\.\d", r"_proj|\.wq_b|lm_head"
FP8_BLOCK = (32, 48)  # Not square, and leaving partial blocks at the edges.


def _nvfp4(weight):
    global_scale = weight.abs().max() / (6 * 448)
    scales = (weight.unflatten(1, (-1, 16)).abs().amax(-1) / 6 / global_scale).to(torch.float8_e4m3fn)
    steps = (scales.float() * global_scale).repeat_interleave(16, dim=1)
    codes = pack_fp4_to_uint8(FP4_E2M1_DATA.cast_to_fp4((weight / steps).clamp(-6, 6)))
    return codes, scales, global_scale


def modelopt(weight):
    parts = _nvfp4(weight)
    return dict(
        zip(("weight", "weight_scale", "weight_scale_2"), parts, strict=True), input_scale=torch.ones(())
    ), decode_nvfp4(*parts)


def compressed_tensors(weight):
    codes, scales, global_scale = _nvfp4(weight)
    stored = {"weight_packed": codes, "weight_scale": scales, "weight_global_scale": 1 / global_scale[None]}
    return stored | {"input_global_scale": torch.ones(1)}, decode_nvfp4(codes, scales, global_scale)


def fp8(weight, block=FP8_BLOCK):
    values, decoded = torch.empty_like(weight, dtype=torch.float8_e4m3fn), torch.empty_like(weight)
    scales = torch.empty([-(-size // side) for size, side in zip(weight.shape, block, strict=True)])
    for row, column in torch.ones_like(scales).nonzero().tolist():
        at = slice(row * block[0], (row + 1) * block[0]), slice(column * block[1], (column + 1) * block[1])
        scales[row, column] = weight[at].abs().max() / 448
        values[at] = (weight[at] / scales[row, column]).to(torch.float8_e4m3fn)
        decoded[at] = values[at].float() * scales[row, column]
    return {"weight": values, "weight_scale_inv": scales}, decoded


def through_nf4(weight):
    """A block to a row, since bitsandbytes' AVX-512 decoder gives blocks that cross rows the wrong scales."""
    blocks = weight.reshape(-1, 64)
    return bnb.dequantize_4bit(*bnb.quantize_4bit(blocks, blocksize=64, quant_type="nf4")).view(weight.shape)


def int4(weight):
    scales = (weight.unflatten(1, (-1, 32)).abs().amax(-1) / 7.5).bfloat16()
    scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**_WEIGHTS[int4]))
    stored = PackedQuantizationCompressor.compress({"weight": weight, "weight_scale": scales}, scheme)
    return stored, PackedQuantizationCompressor.decompress(stored | {"weight_scale": scales.float()}, scheme)["weight"]


def _scaled_fp8(weight, scale, name):
    values = (weight / scale).to(torch.float8_e4m3fn)
    return {"weight": values, name: scale}, values.float() * scale


def modelopt_fp8(weight):
    return _scaled_fp8(weight, weight.abs().max() / 448, "weight_scale")


def channel_fp8(weight):
    return _scaled_fp8(weight, weight.abs().amax(1, keepdim=True) / 448, "weight_scale")


def mistral_fp8(weight):
    stored, decoded = _scaled_fp8(weight, weight.abs().max() / 448, "weight_scale_inv")
    return stored | {"activation_scale": torch.ones(())}, decoded


CONFIGS = {
    modelopt: {"quant_method": "modelopt", "quant_algo": "NVFP4"},
    compressed_tensors: {"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"},
    fp8: {"quant_method": "fp8", "weight_block_size": FP8_BLOCK},
    mistral_fp8: {"quant_method": "fp8", "weight_block_size": None, "activation_scheme": "static"},
}
_ALGORITHMS = {modelopt: "NVFP4", modelopt_fp8: "FP8"}
_LAYOUTS = {compressed_tensors: "nvfp4-pack-quantized", int4: "pack-quantized", channel_fp8: "float-quantized"}
_WEIGHTS = {
    compressed_tensors: dict(num_bits=4, type="float", strategy="tensor_group", group_size=16),
    int4: dict(num_bits=4, type="int", strategy="group", group_size=32, symmetric=True),
    channel_fp8: dict(num_bits=8, type="float", strategy="channel"),
}


def save_quantized(model, folder, tool, pattern=EXPERTS):
    """Store the modules that match `pattern` as `tool` would. Returns the stock model with what they decode to."""
    model.save_pretrained(folder)
    return quantize_in_place(folder, {pattern: tool})


def quantize_in_place(folder, tools):
    """As `save_quantized`, for a checkpoint of one file, with the tool of the first pattern that matches."""
    tensors, decoded, used = {}, {}, {}
    for name, weight in stored_in(folder).items():
        tool = next((tool for pattern, tool in tools.items() if re.search(pattern, name)), None)
        if weight.ndim == 2 and name.endswith(".weight"):
            tool = tool if weight.shape[1] % (32 if tool is int4 else 16) == 0 else None
            used[name.removesuffix(".weight")] = tool
        if used.get(name.removesuffix(".weight")):
            parts, decoded[name] = tool(weight)
            tensors |= {name.removesuffix("weight") + suffix: part for suffix, part in parts.items()}
        else:
            tensors[name] = decoded[name] = weight
    save_file(decoded, folder / "model.safetensors")
    reference = load_published(folder)
    save_sharded(folder, tensors)
    _describe(folder, _described(list(dict.fromkeys(tools.values())), used))
    return reference


def _described(tools, used):
    ignored = [module for module, tool in used.items() if not tool]
    if tools[0] in _LAYOUTS:
        targets = {tool: [module for module in used if used[module] is tool] for tool in tools[1:]}
        groups = {
            tool.__name__: {
                "format": _LAYOUTS[tool],
                "weights": _WEIGHTS[tool],
                "targets": targets.get(tool, ["Linear"]),
            }
            for tool in tools
        }
        layout = "mixed-precision" if targets else _LAYOUTS[tools[0]]
        return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups, "ignore": ignored}
    if len(tools) > 1:
        layers = {module: {"quant_algo": _ALGORITHMS[tool]} for module, tool in used.items() if tool}
        return {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    return CONFIGS[tools[0]] | {"ignore" if tools[0] is modelopt else "modules_to_not_convert": ignored}


def _describe(folder, described):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": described}))


def save_mxfp4(model, folder):
    """A gpt-oss as OpenAI stores it. Its experts are drawn anew, and it is returned with what they decode to."""
    model.save_pretrained(folder)
    tensors, generator = stored_in(folder), torch.Generator().manual_seed(0)
    for name, stack in model.state_dict().items():
        if stack.ndim == 3:
            experts, n_in, n_out = tensors.pop(name).shape
            blocks = torch.randint(256, (experts, n_out, n_in // 32, 16), dtype=torch.uint8, generator=generator)
            scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8, generator=generator)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            stack.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
    save_sharded(folder, tensors)
    unconverted = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    _describe(folder, {"quant_method": "mxfp4", "modules_to_not_convert": unconverted})
    return model


def edit_adapter(folder, change):
    path = folder / "adapter_model.safetensors"
    tensors = change({name: tensor.clone() for name, tensor in load_file(path).items()})
    save_file({name: tensor.contiguous() for name, tensor in tensors.items() if tensor is not None}, path)


def save_per_expert_adapter(model, folder, rank=4, alpha=12):
    """As PEFT wrote them when each expert was a module. PEFT still reads these."""
    model.save_pretrained(folder / "base")
    generator, tensors = torch.Generator().manual_seed(0), {}
    for name, weight in stored_in(folder / "base").items():
        if re.search(r"(o|gate|up|down)_proj\.weight", name):
            for letter, shape in (("A", (rank, weight.shape[1])), ("B", (len(weight), rank))):
                factor = (0.08 * torch.randn(shape, generator=generator)).bfloat16().float()
                tensors[f"base_model.model.{name.removesuffix('weight')}lora_{letter}.weight"] = factor
    (folder / "adapter").mkdir()
    save_file(tensors, folder / "adapter" / "adapter_model.safetensors")
    targets = ["o_proj", "gate_proj", "up_proj", "down_proj"]
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": alpha, "target_modules": targets}
    (folder / "adapter" / "adapter_config.json").write_text(json.dumps(config))

    merged = stored_in(folder / "base")
    for name in merged:
        if (a := tensors.get(key := f"base_model.model.{name.removesuffix('weight')}lora_A.weight")) is not None:
            merged[name] += alpha / rank * tensors[key.replace("lora_A", "lora_B")] @ a
    model.save_pretrained(folder / "merged")
    save_file(merged, folder / "merged" / "model.safetensors")
    return as_served(AutoModelForCausalLM.from_pretrained(folder / "merged", dtype=torch.float32))
