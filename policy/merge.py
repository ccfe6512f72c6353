"""Adding an adapter into its base, one matrix at a time. The base is the one that was trained on, decoded."""

import functools
import itertools
import logging
import re
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from policy import fp8
from policy.adapter import check_stored
from policy.adapter_files import read_adapter, read_spec
from policy.base import Base
from policy.base_writer import write_base
from policy.names import factor_name, fused_name, target_of
from policy.quantization_config import FP8_BLOCK, UNQUANTIZED, fp8_scheme

log = logging.getLogger("nibble")


def write_merged(base: Base, adapter: Path, draft: Path, as_fp8: bool) -> None:
    """Each sum is made in fp32, and rounded once."""
    check_stored(base, adapter)
    spec, tensors = read_spec(adapter), read_adapter(adapter)
    read_factor = functools.lru_cache(maxsize=4)(tensors.__getitem__)  # A and B, of gate and up.
    architecture = base.source.architecture
    in_fp8 = _fp8_modules(base) if as_fp8 else set()

    def merged(module: str, expert: int | None = None) -> Tensor:
        weight = base.read(f"{module}.weight", expert)
        if factor_name(module, "A") not in tensors:
            return weight
        a, b = (read_factor(factor_name(module, letter)) for letter in "AB")
        if expert is not None:
            a, b = a[expert % len(a)], b[expert % len(b)]  # A factor that the experts share has one entry.
        rank, alpha = spec.rank_and_alpha(module)
        return (b.float() @ a.float()).mul_(alpha / rank).add_(weight)

    def rounded(module: str, weight: Tensor) -> dict[str, Tensor]:
        """By suffix."""
        if module in in_fp8:
            return dict(zip(("", "_scale_inv"), fp8.encode(weight, FP8_BLOCK), strict=True))
        return {"": weight.bfloat16()}

    def fused(module: str, experts: int, n_out: int, n_in: int) -> Tensor:
        halves = dict.fromkeys([module, module.replace("gate_proj", "up_proj")])
        stack = torch.empty(experts, len(halves), n_out, n_in, dtype=torch.bfloat16)
        for expert, (index, half) in itertools.product(range(experts), enumerate(halves)):
            stack[expert, index] = merged(half, expert)
        return stack.flatten(1, 2)

    def convert(name: str) -> Iterator[tuple[str, Tensor]]:
        shape, module = base.shapes[name], name.removesuffix(".weight")
        if base.dtype_of(name, torch.bfloat16) == torch.float32:
            yield architecture.published(name), base.read(name)
        elif len(shape) == 1:
            yield name, base.read(name).bfloat16()
        elif len(shape) == 2:
            yield from _named(architecture.published(name), rounded(module, merged(module)))
        elif not architecture.fuses_experts:
            for expert in range(shape[0]):
                yield from _named(architecture.expert_name(name, expert), rounded(module, merged(module, expert)))
        elif not module.endswith("up_proj"):
            yield architecture.published(fused_name(module)), fused(module, *shape)

    unconverted = (module for module in base.matrices() if module not in in_fp8)
    ignored = list(dict.fromkeys(["lm_head", *(re.sub(r"(\.experts)\..*", r"\1", name) for name in unconverted)]))
    write_base(base, draft, convert, fp8_scheme(ignored) if as_fp8 else UNQUANTIZED, "merging", dtype="bfloat16")


def _named(name: str, parts: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    return ((name + suffix, part) for suffix, part in parts.items())


def _fp8_modules(base: Base) -> set[str]:
    """The projections, except those that a reader would get wrong.

    transformers infers the block from the number of scales, so a side longer than one block must be whole blocks.
    It drops the scales of experts that are stored fused. Servers fuse some projections, which must be in one format.
    """

    def group(module: str) -> str:
        return re.sub(r"(?<=\.experts\.).*|(?<=\.)([qkv]_proj|(q|kv)_a_proj\w*|gate_proj|up_proj)$", "", module)

    def fits(shape: tuple[int, ...]) -> bool:
        if len(shape) == 3 and base.source.architecture.fuses_experts:
            return False
        return all(side < block or side % block == 0 for side, block in zip(shape[-2:], FP8_BLOCK, strict=True))

    projections = {module: shape for module, shape in base.matrices().items() if target_of(module)}
    misfits = {group(module) for module, shape in projections.items() if not fits(shape)}
    if left := sorted({module.split(".", 3)[3] for module in projections if group(module) in misfits}):
        log.warning(f"these stay in bf16, as transformers would misread them in FP8: {', '.join(left)}")
    return {module for module in projections if group(module) not in misfits}
