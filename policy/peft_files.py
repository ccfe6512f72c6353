"""Reading a LoRA adapter that PEFT saved, into nibble's names and shapes."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from policy.errors import InputError
from policy.files import open_tensors, read_json, read_tensors
from policy.names import target_of

if TYPE_CHECKING:
    from torch import Tensor

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

# Options that we read, that the tensors' names repeat, or that do not change a trained adapter's output.
# Any other must be unset, so that one added by a later PEFT is refused instead of being ignored.
_UNDERSTOOD = {
    *("peft_type", "r", "lora_alpha", "bias", "init_lora_weights"),
    *("target_modules", "target_parameters", "exclude_modules", "layers_pattern", "layers_to_transform"),
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "task_type", "inference_mode"),
    *("lora_dropout", "megatron_core", "qalora_group_size", "eva_config"),
}
_ALLOWED_VALUES = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, False, "gaussian", "orthogonal", "eva"),  # The others rewrite the base.
}


def read_settings(folder: Path) -> dict[str, Any]:
    config = read_json(folder / CONFIG)
    for option, value in config.items():
        if value not in _ALLOWED_VALUES.get(option, (value,)) or (value and option not in _UNDERSTOOD):
            raise InputError(f"{folder / CONFIG} sets {option}={value!r}, which nibble cannot honour: use plain LoRA")
    with open_tensors(folder / WEIGHTS, "numpy") as file:
        targets = {target_of(module) for name in file.keys() for module in _parse(name, folder)[0]}
    if not targets:
        raise InputError(f"{folder / WEIGHTS} holds no tensors: save the adapter again")
    return {"rank": config.get("r"), "alpha": config.get("lora_alpha"), "targets": targets}


def read_adapter(folder: Path) -> dict[str, Tensor]:
    rank = read_settings(folder)["rank"]
    tensors: dict[str, Tensor] = {}
    for name, tensor in read_tensors(folder / WEIGHTS).items():
        modules, letter = _parse(name, folder)
        parts = [tensor]
        if target_of(modules[0]) == "experts":
            if tensor.ndim != 2 or tensor.shape[0 if letter == "A" else 1] % rank:
                raise InputError(f"{folder}: {name} is {list(tensor.shape)}, which does not fit r={rank} in {CONFIG}")
            if letter == "A":  # [experts * rank, in]
                parts = [tensor.unflatten(0, (-1, rank))] * len(modules)
            else:  # [out, rank * experts], with gate above up
                parts = list(tensor.unflatten(1, (rank, -1)).permute(2, 0, 1).chunk(len(modules), dim=1))
        tensors |= {f"{module}.lora_{letter}.weight": part for module, part in zip(modules, parts, strict=True)}
    return tensors


def _parse(name: str, folder: Path) -> tuple[list[str], str]:
    """The modules that a PEFT tensor adapts, and whether it is their A or their B."""
    if match := re.fullmatch(r"base_model\.model\.(.+)\.lora_([AB])\.weight", name):
        module, letter = match.groups()
        # PEFT wraps the fused experts once for each parameter, and the inner wrapper is gate_up_proj's.
        if module.endswith(".experts.base_layer"):
            return [module.removesuffix("base_layer") + half for half in ("gate_proj", "up_proj")], letter
        if module.endswith(".experts"):
            module += ".down_proj"
        if target_of(module):
            return [module], letter
    raise InputError(
        f"{folder / WEIGHTS} holds {name}, which nibble cannot apply: use an adapter with LoRA only on "
        "attention, MLPs, shared experts and fused routed experts"
    )
