"""Writing an adapter for PEFT and for SGLang."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nibble.core.errors import InputError
from nibble.core.files import read_json, write_json
from nibble.policy.base.checkpoint import Base
from nibble.policy.base.prefixes import INSIDE, TEXT_ONLY
from nibble.policy.lora import files as adapter_files
from nibble.policy.lora.adapter import Adapter
from nibble.policy.lora.peft_config import CONFIG
from nibble.policy.lora.peft_files import WEIGHTS
from nibble.policy.lora.peft_names import key_of
from nibble.policy.models.registry import FAMILIES, family_of
from nibble.policy.models.targets import pattern_of, target_of
from nibble.policy.names import factor_name, fused_name
from nibble.policy.settings import TARGETS, AdapterSpec
from nibble.policy.tensor_files import write_tensors

Factors = dict[str, tuple[Tensor, Tensor]]
"""Each module's A and B."""


def read_factors(folder: Path, spec: AdapterSpec) -> Factors:
    """With the checks that need no base."""
    tensors = adapter_files.read_adapter(folder)
    mend = "restore it from the run's checkpoints"
    modules = dict.fromkeys(name.rsplit(".", 2)[0] for name in tensors)
    for name in (factor_name(module, letter) for module in modules for letter in "AB"):
        if name not in tensors or not tensors[name].isfinite().all():
            raise InputError(f"adapter {folder} has no finite {name}: {mend}")
    if len(tensors) != (count := read_json(folder / adapter_files.CONFIG).get("tensors")):
        raise InputError(f"{folder / adapter_files.WEIGHTS} holds {len(tensors)} tensors, not {count}: {mend}")
    factors = as_factors(tensors)
    for module, (a, b) in factors.items():
        if {a.shape[-2], b.shape[-1]} != {rank := spec.rank_and_alpha(module)[0]}:
            raise InputError(f"adapter {folder} says that {module} has rank {rank}, and it has {a.shape[-2]}: {mend}")
    return factors


def as_factors(tensors: Mapping[str, Tensor]) -> Factors:
    modules = dict.fromkeys(name.rsplit(".", 2)[0] for name in tensors)
    return {module: (tensors[factor_name(module, "A")], tensors[factor_name(module, "B")]) for module in modules}


def write_for_peft(folder: Path, spec: AdapterSpec, factors: Factors, base: str, wrapper: str | None = None) -> None:
    """Every value is written as it is, and what experts share is repeated for each.

    `wrapper` is the base's model type, if it has a vision tower.
    """
    unstacked = [module for module in factors if target_of(module) != "experts"]
    fused = list(dict.fromkeys(fused_name(module) for module in factors if module not in unstacked))
    # PEFT can reach a router that is no nn.Linear only by its weight.
    routers = {module: f"{module}.weight" for module in unstacked if module.endswith((".gate", ".router"))}
    stored = {module: factors[module] for module in unstacked}
    sizes = {routers.get(module, module): spec.rank_and_alpha(module) for module in unstacked}
    for parameter in fused:
        experts = parameter.rpartition(".")[0]
        is_inner = parameter.endswith("gate_up_proj") and f"{experts}.down_proj" in fused
        a, b, alpha = _fuse(parameter, spec, factors)
        stored[experts + ".base_layer" * is_inner] = a.flatten(0, 1), b.permute(1, 2, 0).flatten(1)
        sizes[parameter] = a.shape[1], alpha

    moved = (INSIDE if wrapper and _loads_with_tower(wrapper) else TEXT_ONLY).stored
    (rank, alpha), _ = Counter(sizes.values()).most_common(1)[0]
    config = {
        "target_modules": [moved(module) for module in unstacked if module not in routers],
        "target_parameters": list(map(moved, [*fused, *routers.values()])) or None,
        "rank_pattern": {re.escape(moved(key)): size[0] for key, size in sizes.items() if size[0] != rank},
        "alpha_pattern": {re.escape(moved(key)): _plain(own) for key, (_, own) in sizes.items() if own != alpha},
    }
    _write_factors(folder, {moved(module): pair for module, pair in stored.items()})
    _write_config(folder, rank, alpha, base, config)


def _loads_with_tower(wrapper: str) -> bool:
    """For some vision checkpoints, AutoModelForCausalLM gives the language model alone."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    return not MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(wrapper, "").endswith("ForCausalLM")


def write_for_sglang(folder: Path, spec: AdapterSpec, factors: Factors, base: str) -> None:
    """Routed experts stay stacked, as nibble holds them. The adapter must be regular."""
    _write_factors(folder, factors)
    write_sglang_config(folder, spec, factors, base)


def write_sglang_config(folder: Path, spec: AdapterSpec, modules: Iterable[str], base: str) -> None:
    names = {ours: its for family in FAMILIES.values() for ours, its in family.serving.lora_names.items()}
    leaves = sorted({names.get(leaf, leaf) for leaf in (module.rpartition(".")[2] for module in modules)})
    others = "|".join(pattern_of(target) for target in TARGETS if target not in spec.settings.targets)
    config = {"target_modules": leaves, "exclude_modules": others or None}
    _write_config(folder, spec.settings.rank, spec.settings.alpha, base, config)


def regularized(base: Base, spec: AdapterSpec, factors: Factors) -> tuple[AdapterSpec, Factors]:
    """The same function, with one rank and one alpha on every module of the targets: all that SGLang understands."""
    rank = max(a.shape[-2] for a, _ in factors.values())
    scale = spec.settings.alpha / spec.settings.rank
    regular = AdapterSpec(spec.settings.model_copy(update={"rank": rank, "alpha": scale * rank}))
    padded: Factors = {name: (z.a.data, z.b.data) for name, z in Adapter(base, regular, torch.float32).loras.items()}
    for module, (a, b) in factors.items():
        own_rank, own_alpha = spec.rank_and_alpha(module)
        b = b.float() * (own_alpha / own_rank / scale)
        padded[module] = F.pad(a.float(), (0, 0, 0, rank - own_rank)), F.pad(b, (0, rank - own_rank))
    return regular, padded


def _fuse(parameter: str, spec: AdapterSpec, factors: Factors) -> tuple[Tensor, Tensor, float]:
    """A `[experts, rank, in]`, B `[experts, out, rank]` and alpha, for one of transformers' fused parameters."""
    modules = [module for module in factors if fused_name(module) == parameter]
    experts = max(len(factor) for factor in factors[modules[0]])
    a, b = ([factors[module][side].expand(experts, -1, -1) for module in modules] for side in (0, 1))
    rank, alpha = spec.rank_and_alpha(modules[0])
    in_turns = spec.model_type and family_of(spec.model_type).interleaves_experts

    def join(halves: list[Tensor]) -> Tensor:
        return torch.stack(halves, dim=2 if in_turns else 1).flatten(1, 2)

    if len(modules) == 1 or spec.shares_gate_up_a:
        return a[0], join(b), alpha
    # Two As need twice the rank, with each B reading only its own half.
    return torch.cat(a, dim=1), join([F.pad(b[0], (0, rank)), F.pad(b[1], (rank, 0))]), 2 * alpha


def _write_factors(folder: Path, factors: Factors) -> None:
    tensors = {
        key_of(module, letter): factor.clone(memory_format=torch.contiguous_format)
        for module, pair in factors.items()
        for letter, factor in zip("AB", pair, strict=True)
    }
    write_tensors(folder / WEIGHTS, tensors)


def _write_config(folder: Path, rank: int, alpha: float, base: str, config: dict[str, Any]) -> None:
    common = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": base, "inference_mode": True}
    write_json(folder / CONFIG, common | {"r": rank, "lora_alpha": _plain(alpha), "bias": "none"} | config)


def _plain(alpha: float) -> float:
    """Some readers want a whole alpha to be an integer."""
    return int(alpha) if float(alpha).is_integer() else alpha
