"""Turning a checkpoint's routed experts into NVFP4 or NF4, one matrix at a time."""

import re
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from policy import nf4, nvfp4
from policy.base import Base
from policy.base_writer import write_base
from policy.encodings import encoding_of
from policy.errors import InputError
from policy.quantization_config import NF4, Scheme, modelopt_scheme


def write_quantized(base: Base, draft: Path, form: str, device: torch.device) -> None:
    scheme = Scheme("nf4", NF4) if form == "nf4" else modelopt_scheme(_ignored_modules(base))
    for name, shape in base.shapes.items():
        if len(shape) == 3 and (misfit := encoding_of(scheme).misfit(shape[1:])):
            raise InputError(
                f"{base.name}: {name} is {list(shape[1:])} for each expert, and {misfit}: use another format"
            )
    architecture = base.source.architecture

    def convert(name: str) -> Iterator[tuple[str, Tensor]]:
        if len(base.shapes[name]) < 3:
            tensor = base.read(name)
            yield architecture.published(name), tensor.bfloat16() if base.is_quantized(name) else tensor
        elif not name.endswith("up_proj.weight"):  # It goes with its gate.
            stacks = dict.fromkeys([name, name.replace("gate_proj", "up_proj")])
            for expert in range(base.shapes[name][0]):
                weights = {
                    architecture.expert_name(stack, expert): base.read(stack, expert).to(device) for stack in stacks
                }
                yield from _as_nf4(weights) if form == "nf4" else _as_nvfp4(weights)

    write_base(base, draft, convert, scheme, "quantizing")


def _as_nvfp4(weights: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    global_scale = nvfp4.global_scale_for(*weights.values())  # SGLang's Marlin kernel needs gate and up to share it.
    for name, weight in weights.items():
        codes, scales = nvfp4.encode(weight, global_scale)
        yield from {name: codes, f"{name}_scale": scales, f"{name}_scale_2": global_scale.clone()}.items()
        yield (
            name.removesuffix("weight") + "input_scale",
            torch.tensor(1.0),
        )  # Loaders expect one. It is not calibrated.


def _as_nf4(weights: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    for name, weight in weights.items():
        yield from zip((name, f"{name}_absmax"), nf4.encode(weight), strict=True)


def _ignored_modules(base: Base) -> list[str]:
    """With wildcards, because servers match them against fused modules such as `qkv_proj`."""
    dense = (module for module, shape in base.matrices().items() if len(shape) == 2)
    patterns = (re.sub(r"(\.self_attn|\.shared_experts)\..*|(\.mlp)\.\w+_proj$", r"\1\2*", module) for module in dense)
    return list(dict.fromkeys(["lm_head", *patterns]))


def usable_device(name: str | None) -> torch.device:
    """By default the GPU, if there is one."""
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.zeros(1, device=name).cpu().to(name).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"cannot compute on the device {name} ({error}): name another, such as cpu") from None
