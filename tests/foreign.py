"""Checkpoints and adapters as other tools write them, made without any of nibble's code."""

import json
import re

import bitsandbytes.functional as bnb
import torch
from compressed_tensors.compressors.nvfp4.helpers import pack_fp4_to_uint8
from compressed_tensors.quantization.quant_args import FP4_E2M1_DATA
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.oracle import as_served, decode_nvfp4, save_sharded, stored_in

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


CONFIGS = {
    modelopt: {"quant_method": "modelopt", "quant_algo": "NVFP4"},
    compressed_tensors: {"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"},
    fp8: {"quant_method": "fp8", "weight_block_size": FP8_BLOCK},
}


def save_quantized(model, folder, tool, pattern=EXPERTS):
    """Store the modules that match `pattern` as `tool` would. Returns the stock model with what they decode to."""
    model.save_pretrained(folder)
    tensors, decoded = {}, {}
    for name, weight in stored_in(folder).items():
        if re.search(pattern, name) and weight.shape[-1] % 16 == 0:
            parts, decoded[name] = tool(weight)
            tensors |= {name.removesuffix("weight") + suffix: part for suffix, part in parts.items()}
        else:
            tensors[name] = decoded[name] = weight
    save_file(decoded, folder / "model.safetensors")
    reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, disable_mmap=True)
    save_sharded(folder, tensors)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": CONFIGS[tool]}))
    return as_served(reference)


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
