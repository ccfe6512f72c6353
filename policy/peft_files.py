"""Reading a LoRA adapter in PEFT's files, into nibble's names and shapes.

Routed experts come in three forms: fused by PEFT, a pair of factors for each expert, or stacked as for SGLang.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, PositiveFloat, PositiveInt, ValidationError

from policy.errors import InputError
from policy.files import LazyTensors, open_tensors, read_json, tensor_file
from policy.names import PROJECTIONS, factor_name, fused_name, target_of
from policy.settings import AdapterSpec, LoraSettings

if TYPE_CHECKING:
    from torch import Tensor

CONFIG, WEIGHTS, PREFIX = "adapter_config.json", "adapter_model.safetensors", "base_model.model."

# Options that we honour, or that do not change a trained adapter's output.
# Any other must be unset, so that one added by a later PEFT is refused instead of being ignored.
_TARGETING = ("target_modules", "target_parameters", "exclude_modules", "layers_pattern", "layers_to_transform")
_UNDERSTOOD = {
    *_TARGETING,
    *("peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "bias", "init_lora_weights"),
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "task_type", "inference_mode"),
    *("lora_dropout", "megatron_core", "qalora_group_size", "eva_config"),
}
_ALLOWED_VALUES = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, False, "gaussian", "orthogonal", "eva"),  # The others rewrite the base.
}


class _Sizes(BaseModel, strict=True):
    r: PositiveInt
    lora_alpha: PositiveFloat
    rank_pattern: dict[re.Pattern[str], PositiveInt] | None = None
    alpha_pattern: dict[re.Pattern[str], PositiveFloat] | None = None


@dataclass(frozen=True)
class _Name:
    """What a stored tensor's name says."""

    modules: tuple[str, ...]
    """Two for the fused gate and up."""
    letter: str
    is_fused: bool = False
    expert: int | None = None


def read_settings(folder: Path) -> dict[str, Any]:
    config = _read_config(folder)
    names = _read_names(folder, config)
    targets = {target_of(name.modules[0]) for name in names.values()}
    with open_tensors(folder / WEIGHTS, "numpy") as file:
        shapes = [file.get_slice(stored).get_shape() for stored in names]
    experts = "shared_outer" if any(len(shape) == 3 and shape[0] == 1 for shape in shapes) else "per_expert"
    return {"rank": config.get("r"), "alpha": config.get("lora_alpha"), "targets": targets, "experts": experts}


def read_adapter(folder: Path) -> Mapping[str, Tensor]:
    import torch

    config, stored = _read_config(folder), tensor_file(folder / WEIGHTS, mapped=True)
    tensors: dict[str, Tensor] = {}
    per_expert: dict[str, dict[int, str]] = {}
    for key, name in _read_names(folder, config).items():
        factors, tensor = [factor_name(module, name.letter) for module in name.modules], stored[key]
        if name.expert is not None:
            per_expert.setdefault(factors[0], {})[name.expert] = key
        elif name.is_fused:
            rank, _ = _rank_and_alpha(config, fused_name(name.modules[0]))
            if tensor.ndim != 2 or tensor.shape[0 if name.letter == "A" else 1] % rank:
                raise InputError(f"{folder}: {key} is {list(tensor.shape)}, which does not fit r={rank} in {CONFIG}")
            if name.letter == "A":  # [experts * rank, in]
                tensors |= dict.fromkeys(factors, tensor.unflatten(0, (-1, rank)))
            else:  # [out, rank * experts], with gate above up
                halves = tensor.unflatten(1, (rank, -1)).permute(2, 0, 1).tensor_split(len(factors), dim=1)
                tensors |= zip(factors, halves, strict=True)
        else:
            tensors[factors[0]] = tensor
    count = 1 + max((max(keys) for keys in per_expert.values()), default=0)
    for keys in per_expert.values():
        first = keys[min(keys)]
        for expert in range(count):
            if expert not in keys or stored[keys[expert]].shape != stored[first].shape:
                key = re.sub(r"experts\.\d+", f"experts.{expert}", first)
                raise InputError(
                    f"{folder}: {key} is missing, or shaped unlike {first}: use a whole adapter of one rank"
                )

    def read(factor: str) -> Tensor:
        return (
            tensors[factor] if factor in tensors else torch.stack([stored[per_expert[factor][e]] for e in range(count)])
        )

    return LazyTensors([*tensors, *per_expert], read)


def complete_spec(
    folder: Path, settings: LoraSettings, tensors: Mapping[str, Tensor], matrices: Mapping[str, tuple[int, ...]]
) -> AdapterSpec:
    """The modules that the config promises. The caller then holds the tensors to that."""
    config = _read_config(folder)
    routed = [name for name in _read_names(folder, config).values() if target_of(name.modules[0]) == "experts"]
    is_unfused = any(not name.is_fused for name in routed)
    targets_module = _module_matcher(folder, config)

    modules = {}
    for module, shape in matrices.items():
        target = target_of(module)
        # Beside unfused experts, a bare `gate_proj` is how other tools name them, and promises no other kind of MLP.
        is_bare = module.endswith(PROJECTIONS) and targets_module(f"any.{module.rpartition('.')[2]}")
        if target is None or (is_unfused and is_bare and target not in settings.targets):
            continue
        if target != "experts":
            keys = [module] if targets_module(module) else []
        elif is_unfused:
            keys = [module.replace(".experts.", f".experts.{expert}.") for expert in range(shape[0])]
            keys = keys if factor_name(module, "A") in tensors or targets_module(keys[0]) else []
        else:
            keys = [fused_name(module)] if _targets_parameter(config, fused_name(module)) else []
        if len(found := {_rank_and_alpha(config, key) for key in keys}) > 1:
            raise InputError(
                f"{folder / CONFIG}: rank_pattern or alpha_pattern differs within {module}: use plain LoRA"
            )
        if found:
            modules[module] = found.pop()
    if not modules:
        raise InputError(f"{folder / CONFIG} targets no module of the base: use an adapter that was made for this base")

    gates = [module for module in matrices if target_of(module) == "experts" and module.endswith("gate_proj")]
    pairs = [(gate, gate.replace("gate_proj", "up_proj")) for gate in gates]
    for gate, up in pairs:
        if modules.get(gate) != modules.get(up):
            raise InputError(
                f"{folder / CONFIG} gives {gate} and {up} different LoRA, by target_modules, rank_pattern or "
                "alpha_pattern: use an adapter that treats routed gate and up alike"
            )
    shares = all(_have_one_a(tensors, *pair) for pair in pairs if pair[0] in modules)
    regular = {module: (settings.rank, settings.alpha) for module in matrices if target_of(module) in settings.targets}
    return AdapterSpec(settings, None if modules == regular else modules, shares)


def _have_one_a(tensors: Mapping[str, Tensor], gate: str, up: str) -> bool:
    first, second = (tensors.get(factor_name(module, "A")) for module in (gate, up))
    return first is not None and second is not None and (first is second or first.equal(second))


def _read_config(folder: Path) -> dict[str, Any]:
    config = read_json(folder / CONFIG)
    for option, value in config.items():
        if value not in _ALLOWED_VALUES.get(option, (value,)) or (value and option not in _UNDERSTOOD):
            raise InputError(f"{folder / CONFIG} sets {option}={value!r}, which nibble cannot honour: use plain LoRA")
    try:
        _Sizes.model_validate(config)
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(
            f"{folder / CONFIG} has an invalid {problem['loc'][0]}, so correct it: {problem['msg']}"
        ) from None
    return config


def _read_names(folder: Path, config: dict[str, Any]) -> dict[str, _Name]:
    with open_tensors(folder / WEIGHTS, "numpy") as file:
        names = {key: _parse(key, config) for key in file.keys()}
    if not names:
        raise InputError(f"{folder / WEIGHTS} holds no tensors: save the adapter again")
    if unknown := [key for key, name in names.items() if name is None]:
        raise InputError(
            f"{folder / WEIGHTS} holds {unknown[0]}, which nibble cannot apply: use an adapter with LoRA only on "
            "attention, MLPs, shared experts and routed experts"
        )
    return {key: name for key, name in names.items() if name}


def _parse(key: str, config: dict[str, Any]) -> _Name | None:
    if not (match := re.fullmatch(r"(.+)\.lora_([AB])\.weight", key.removeprefix(PREFIX))):
        return None
    module, letter = match.groups()
    # PEFT wraps the fused experts once for each parameter that it targets, and gate_up_proj's wrapper is the inner one.
    if fused := re.fullmatch(r"(.+\.experts)(\.base_layer)?", module):
        is_down = not fused[2] and _targets_parameter(config, f"{fused[1]}.down_proj")
        halves = PROJECTIONS[2:] if is_down else PROJECTIONS[:2]
        name = _Name(tuple(f"{fused[1]}.{half}" for half in halves), letter, is_fused=True)
    elif one := re.fullmatch(r"(.+\.experts)\.(\d+)(\.\w+)", module):
        name = _Name((one[1] + one[3],), letter, expert=int(one[2]))
    else:
        name = _Name((module,), letter)
    return name if target_of(name.modules[0]) else None


def _targets_parameter(config: dict[str, Any], parameter: str) -> bool:
    return any(f".{parameter}".endswith(f".{target}") for target in config.get("target_parameters") or ())


def _module_matcher(folder: Path, config: dict[str, Any]) -> Any:
    from peft import LoraConfig
    from peft.tuners.tuners_utils import check_target_module_exists

    if config.get("target_modules") == "all-linear":  # PEFT spells it out when it saves, but other tools do not.
        return lambda module: True
    try:
        options: dict[str, Any] = {"target_parameters": []} | {
            key: config[key] for key in _TARGETING if config.get(key) is not None
        }
        parsed = LoraConfig(**options)
        check_target_module_exists(parsed, "model")
    except (ValueError, TypeError, re.error) as error:
        raise InputError(f"PEFT cannot read the targets in {folder / CONFIG}, so correct them: {error}") from None
    return lambda module: check_target_module_exists(parsed, module)


def _rank_and_alpha(config: dict[str, Any], key: str) -> tuple[int, float]:
    """With the alpha that gives the same scale in plain LoRA."""
    from peft.utils.other import get_pattern_key

    ranks: Any = config.get("rank_pattern") or {}
    alphas: Any = config.get("alpha_pattern") or {}
    rank = ranks.get(get_pattern_key(ranks, key), config["r"])
    alpha = alphas.get(get_pattern_key(alphas, key), config["lora_alpha"])
    return rank, alpha * (math.sqrt(rank) if config.get("use_rslora") else 1.0)
