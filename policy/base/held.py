"""The format in which each weight is stored, and in which it will be held, from configs alone."""

import re

from nibble.core.errors import InputError
from nibble.policy.base.description import Description
from nibble.policy.models.anatomy import Anatomy, remembered_anatomy
from nibble.policy.models.targets import target_of
from nibble.policy.names import is_stack
from nibble.policy.quant.formats import FORMATS
from nibble.policy.settings import Quant

WRITABLE = ("nvfp4", "nf4")
_NO_LINEAR = re.compile(r"(embed_tokens\w*|\.gate|\.router)\.weight$")


def held_formats(base: Description, quant: Quant = "auto") -> dict[str, str]:
    """By logical name, the format of each tensor that will be held in 4 bits. `Base.formats` finds the same."""
    if form := new_format(base, quant):
        return dict.fromkeys(quantized_here(base.anatomy()), form)
    stored = stored_formats(base)
    return {name: form for name, form in stored.items() if form in FORMATS and can_stay_packed(name)}


def stored_formats(base: Description) -> dict[str, str]:
    """By logical name, `fp8` or a key of `FORMATS` for each tensor that the checkpoint does not store as floats."""
    anatomy, found = base.anatomy(), {}
    if base.scheme.kind == "nf4":
        return dict.fromkeys(quantized_here(anatomy), "nf4")
    for name, shape in anatomy.shapes.items() if base.scheme.storages else ():
        if is_stack(name) or (len(shape) == 2 and name.endswith(".weight") and not _NO_LINEAR.search(name)):
            one = base.family.expert_name(name, 0) if is_stack(name) else name
            if storage := base.scheme.storage_of(base.aliases(one.removesuffix(".weight"))):
                found[name] = storage.form
    return found


def new_format(base: Description, quant: Quant) -> str | None:
    """What nibble quantizes the base to. None if it is used as it is stored."""
    if stored := base.scheme.four_bit_format:
        if quant not in ("auto", *(storage.form for storage in base.scheme.storages)):
            raise InputError(
                f"{base.name} is stored in {stored}, and 4-bit weights are never converted, so it cannot be used with "
                f"quant={quant}: leave that at auto, or name the unquantized checkpoint"
            )
        return None
    if quant not in ("auto", "none", *WRITABLE):
        raise InputError(
            f"{base.name} is not stored in {quant}, and nibble quantizes only to {' and '.join(WRITABLE)}: choose one "
            f"of those, or name a checkpoint that is published in {quant}"
        )
    if quant == "none":
        return None
    if base.anatomy().routed:
        return "nvfp4" if quant == "auto" else quant
    # The dense first layers of a mixture are left as they are in the whole model.
    return None if quant == "auto" or remembered_anatomy(base.whole_config, base.name).routed else quant


def quantized_here(anatomy: Anatomy) -> list[str]:
    """What nibble quantizes: the routed experts, or else the projections in a dense model's layers."""
    if anatomy.routed:
        return [name for name in anatomy.shapes if is_stack(name)]
    return [name for name in anatomy.shapes if _is_projection(name) and not is_small_gate(name.removesuffix(".weight"))]


def is_small_gate(module: str) -> bool:
    """A delta net's decay and strength, and what feeds Gemma 4's per-layer inputs: few weights, and all matter."""
    return bool(re.search(r"\.(in_proj_(a|b|ba)|per_layer_\w+)$", module))


def _is_projection(name: str) -> bool:
    return name.endswith(".weight") and target_of(name.removesuffix(".weight")) is not None


def can_stay_packed(name: str) -> bool:
    """The others, such as routers and indexers, are small, and their modules read their weights directly."""
    return name == "lm_head.weight" or _is_projection(name)
