"""Turning a checkpoint's routed experts, or a dense model's layers, into NVFP4 or NF4, one matrix at a time."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from nibble.core.errors import InputError
from nibble.policy.base.checkpoint import Base
from nibble.policy.base.exclusions import fused_group, modelopt_exclusions
from nibble.policy.base.held import quantized_here
from nibble.policy.base.writer import write_base
from nibble.policy.names import is_routed, is_stack
from nibble.policy.quant import nf4, nvfp4
from nibble.policy.quant.quantization_config import NF4, Scheme, modelopt_scheme


def write_quantized(base: Base, draft: Path, form: str, device: torch.device) -> None:
    source, groups = base.source, dict[str, list[str]]()
    for name in (names := quantized_here(base.anatomy)):
        if misfit := (nf4.Nf4() if form == "nf4" else nvfp4.ModelOpt()).misfit(shape := base.shapes[name][-2:]):
            each = " for each expert" * is_stack(name)
            raise InputError(f"{base.name}: {name} is {list(shape)}{each}, and {misfit}: use another format")
        groups.setdefault(fused_group(name.removesuffix(".weight")), []).append(name)
    group_of = {name: group for group in groups.values() for name in group}
    encode = _as_nf4 if form == "nf4" else _as_nvfp4

    def convert(name: str) -> Iterator[tuple[str, Tensor]]:
        if name not in group_of and is_routed(name):
            yield from base.stored_tensors(name)
        elif name not in group_of:
            tensor = base.read(name)
            yield source.stored_name(name), tensor.bfloat16() if base.is_quantized(name) else tensor
        elif name == (group := group_of[name])[0]:  # The others go with it.
            for expert in range(base.shapes[name][0]) if is_stack(name) else [None]:
                yield from encode({source.stored_name(one, expert): base.read(one, expert).to(device) for one in group})

    scheme = Scheme("nf4", NF4) if form == "nf4" else modelopt_scheme(modelopt_exclusions(base, names))
    write_base(base, draft, convert, scheme, "quantizing")


def _as_nvfp4(weights: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    global_scale = nvfp4.global_scale_for(*weights.values())  # SGLang has one for the matrices that it fuses.
    for name, weight in weights.items():
        codes, scales = nvfp4.encode(weight, global_scale)
        yield from {name: codes, f"{name}_scale": scales, f"{name}_scale_2": global_scale.clone()}.items()
        # Loaders expect one. It is not calibrated.
        yield name.removesuffix("weight") + "input_scale", torch.tensor(1.0)


def _as_nf4(weights: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    for name, weight in weights.items():
        yield from zip((name, f"{name}_absmax"), nf4.encode(weight), strict=True)


def usable_device(name: str | None) -> torch.device:
    """By default the GPU, if there is one."""
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.zeros(1, device=name).cpu().to(name).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"cannot compute on the device {name} ({error}): name another, such as cpu") from None
