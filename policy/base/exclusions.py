"""Telling other programs which modules of a checkpoint that nibble writes are not quantized."""

import re
from collections.abc import Collection

from nibble.policy.base.checkpoint import Base
from nibble.policy.base.source import Source
from nibble.policy.names import layer_of

_FUSED = {"[qkv]_proj": "qkv", r"(q|kv)_a_proj\w*": "qkv_a", "(gate|up)_proj": "gate_up", "in_proj_(qkv|z)": "qkvz"}


def fused_group(module: str) -> str:
    """The same for the projections that servers multiply as one matrix."""
    parent, _, own = module.rpartition(".")
    return f"{parent}.{next((group for pattern, group in _FUSED.items() if re.fullmatch(pattern, own)), own)}"


def modelopt_exclusions(base: Base, quantized: Collection[str]) -> list[str]:
    """With wildcards, because servers match them against fused modules such as `qkv_proj`, under their own prefixes."""
    source, patterns = base.source, ["lm_head"]
    holders = {".".join(name.split(".")[:end]) for name in quantized for end in range(name.count(".") + 1)}
    for module in _with_fused(base.matrices()):
        if module not in holders and module != "lm_head":
            parts = module.split(".")
            around = (".".join(parts[:end]) for end in range(2 if layer_of(module) is None else 4, len(parts) + 1))
            widest = next(name for name in around if name not in holders)
            pattern = f"{source.family.published(widest)}*" if widest != module else _published(source, module)
            patterns.append("*" + pattern.removeprefix("model") if source.has_tower else pattern)
    if source.has_tower:
        patterns += ["*.lm_head", *(f"*{tower.removeprefix('model.')}*" for tower in _towers(source))]
    return list(dict.fromkeys(patterns))


def fp8_exclusions(base: Base, quantized: Collection[str]) -> list[str]:
    """Whole names of modules, as SGLang reads no wildcards here."""
    source = base.source
    modules = (
        re.sub(r"(\.experts)\..*", r"\1", name) for name in _with_fused(base.matrices()) if name not in quantized
    )
    towers = (name for tower in _towers(source) for name in (tower, tower.removeprefix("model.")))
    return list(dict.fromkeys(["lm_head", *map(source.stored_name, modules), *towers]))


def _published(source: Source, module: str) -> str:
    return source.family.published(f"{module}.weight").removesuffix(".weight")


def _with_fused(modules: Collection[str]) -> list[str]:
    """SGLang joins a delta net's two gates, which are never quantized."""
    return [*modules, *(f"{module}a" for module in modules if module.endswith(".in_proj_b"))]


def _towers(source: Source) -> list[str]:
    return sorted({re.sub(r"^((model\.)?\w+).*", r"\1", name) for name in source.tower()})
