"""Which of a base's modules a PEFT adapter promises. Its config has only patterns, so this takes the base."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

from nibble.core.errors import InputError
from nibble.policy.cuts import Shape
from nibble.policy.lora.peft_files import PeftAdapter
from nibble.policy.models.targets import HEAD, any_target_of, target_of
from nibble.policy.names import PROJECTIONS, factor_name, fused_name, layer_of
from nibble.policy.settings import AdapterSpec, LoraSettings

if TYPE_CHECKING:
    from torch import Tensor

    from nibble.policy.lora.peft_config import Size


def complete_spec(
    adapter: PeftAdapter, settings: LoraSettings, tensors: Mapping[str, Tensor], matrices: Mapping[str, Shape]
) -> AdapterSpec:
    """The caller then holds the tensors to it."""
    path = adapter.config.path
    if not (modules := _promised(adapter, settings, tensors, matrices)):
        raise InputError(f"{path} targets no module of the base: use an adapter that was made for this base")
    gates = [module for module in matrices if target_of(module) == "experts" and module.endswith("gate_proj")]
    pairs = [(gate, gate.replace("gate_proj", "up_proj")) for gate in gates]
    for gate, up in pairs:
        if modules.get(gate) != modules.get(up):
            raise InputError(
                f"{path} gives {gate} and {up} different LoRA, by target_modules, rank_pattern or "
                "alpha_pattern: use an adapter that treats routed gate and up alike"
            )
    shares = all(_have_one_a(tensors, *pair) for pair in pairs if pair[0] in modules)
    regular = {name: (settings.rank, settings.alpha) for name in matrices if any_target_of(name) in settings.targets}
    return AdapterSpec(settings, None if modules == regular else modules, shares)


def _promised(
    adapter: PeftAdapter, settings: LoraSettings, tensors: Mapping[str, Tensor], matrices: Mapping[str, Shape]
) -> dict[str, Size]:
    config, names = adapter.config, adapter.names.values()
    is_unfused = any(not name.is_fused and target_of(name.modules[0]) == "experts" for name in names)
    # Patterns match the names that the writer's model had, and the tensors show those.
    spellings = {_in_layer(module, 0): name.spelled for name in names for module in name.modules}
    root = next((name.spelled.partition("layers.")[0] for name in names if "layers." in name.spelled), "model.")

    modules = {}
    for module, shape in matrices.items():
        target, is_held = target_of(module), factor_name(module, "A") in tensors
        if spelled := spellings.get(_in_layer(module, 0)):
            spelled = _in_layer(spelled, layer_of(module) or 0)
        elif target is None or config.is_all_linear:  # Tools differ on whether a pattern reaches such a module.
            continue
        else:
            # Beside unfused experts, a bare `gate_proj` is how other tools name them, and promises no other MLP.
            is_bare = module.endswith(PROJECTIONS) and config.targets_module(f"any.{module.rpartition('.')[2]}")
            if is_unfused and is_bare and target not in settings.targets:
                continue
            spelled = root + module.removeprefix("model.")

        if target == "experts" and is_unfused:
            keys = [spelled.replace(".experts.", f".experts.{expert}.") for expert in range(shape[0])]
            keys = keys if is_held or config.targets_module(keys[0]) else []
        elif config.targets_parameter(parameter := fused_name(spelled) if target == "experts" else f"{spelled}.weight"):
            keys = [parameter]
        else:
            is_tied = module == HEAD and config.options.get("ensure_weight_tying")  # PEFT saves it unlisted.
            keys = [spelled] if target != "experts" and (is_tied or config.targets_module(spelled)) else []
        if len(sizes := set(map(config.size_of, keys))) > 1:
            raise InputError(f"{config.path}: rank_pattern or alpha_pattern differs within {module}: use plain LoRA")
        if sizes:
            modules[module] = sizes.pop()
    return modules


def _in_layer(module: str, layer: int) -> str:
    return re.sub(r"layers\.\d+", f"layers.{layer}", module)


def _have_one_a(tensors: Mapping[str, Tensor], gate: str, up: str) -> bool:
    first, second = (tensors.get(factor_name(module, "A")) for module in (gate, up))
    return first is not None and second is not None and (first is second or first.equal(second))
