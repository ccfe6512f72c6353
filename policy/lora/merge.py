"""Adding an adapter into its base, one matrix at a time. The base is the one that was trained on, decoded."""

import functools
import itertools
import logging
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from nibble.policy.base.checkpoint import Base
from nibble.policy.base.exclusions import fp8_exclusions, fused_group
from nibble.policy.base.held import is_small_gate
from nibble.policy.base.places import fused_rows, fused_tensor
from nibble.policy.base.writer import write_base
from nibble.policy.lora.adapter import check_stored
from nibble.policy.lora.files import read_adapter, read_spec
from nibble.policy.models.targets import EMBEDDING, HEAD, is_embedding, target_of
from nibble.policy.names import factor_name, is_routed, is_stack
from nibble.policy.quant import fp8
from nibble.policy.quant.quantization_config import FP8_BLOCK, UNQUANTIZED, fp8_scheme

log = logging.getLogger("nibble")


def write_merged(base: Base, adapter: Path, draft: Path, as_fp8: bool) -> None:
    """Each sum is made in fp32, and rounded once."""
    check_stored(base, adapter)
    source, family = base.source, base.source.family
    spec, tensors = read_spec(adapter), read_adapter(adapter, family)
    read_factor = functools.lru_cache(maxsize=4)(tensors.__getitem__)  # A and B, of gate and up.
    in_fp8 = _fp8_modules(base) if as_fp8 else set()
    # A LoRA on one of a tied pair leaves the other as it was.
    unties = base.config.tie_word_embeddings and any(factor_name(one, "A") in tensors for one in (HEAD, EMBEDDING))

    def merged(name: str, expert: int | None = None) -> Tensor:
        module = name.removesuffix(".weight")
        weight = base.read(f"{EMBEDDING}.weight" if unties and module == HEAD else name, expert)
        if factor_name(module, "A") not in tensors:
            return weight
        a, b = (read_factor(factor_name(module, letter)) for letter in "AB")
        if expert is not None:
            a, b = a[expert % len(a)], b[expert % len(b)]  # A factor that the experts share has one entry.
        rank, alpha = spec.rank_and_alpha(module)
        left, right = (a.T, b.T) if is_embedding(module) else (b, a)
        return (left.float() @ right.float()).mul_(alpha / rank).add_(weight)

    def rounded(name: str, expert: int | None = None) -> Iterable[tuple[str, Tensor]]:
        stored_name, weight = source.stored_name(name, expert), merged(name, expert)
        if name.removesuffix(".weight") in in_fp8:
            return zip((stored_name, f"{stored_name}_scale_inv"), fp8.encode(weight, FP8_BLOCK), strict=True)
        return [(stored_name, weight.to(_merged_type(base, name)))]

    def fused(name: str) -> Tensor:
        (experts, n_out, *n_in), halves = base.shapes[name], dict.fromkeys([name, name.replace("gate_proj", "up_proj")])
        sides = len(halves) * n_out, *n_in
        is_transposed = family.interleaves_experts and is_stack(name)
        stored = torch.empty(experts, *(sides[::-1] if is_transposed else sides), dtype=torch.bfloat16)
        for expert, half in itertools.product(range(experts), halves):
            own = merged(half, expert) if is_stack(half) else base.read(half, cut=(slice(expert, expert + 1),))[0]
            (stored[expert].T if is_transposed else stored[expert])[fused_rows(family, half, n_out)] = own
        return stored

    def convert(name: str) -> Iterator[tuple[str, Tensor]]:
        if not is_routed(name):
            yield from rounded(name)
            if unties and name == f"{EMBEDDING}.weight":
                yield from rounded(f"{HEAD}.weight")
        elif not family.fuses_experts:
            for expert in range(base.shapes[name][0]):
                yield from rounded(name, expert)
        elif ".up_proj." not in name:  # It goes with its gate.
            yield source.stored_name(fused_tensor(name)), fused(name)

    scheme = fp8_scheme(fp8_exclusions(base, in_fp8)) if as_fp8 else UNQUANTIZED
    is_tied = base.config.tie_word_embeddings and not unties
    write_base(base, draft, convert, scheme, "merging", dtype="bfloat16", tie_word_embeddings=is_tied)


def _merged_type(base: Base, name: str) -> torch.dtype:
    """Where a 16-bit checkpoint has a tensor in fp32, such as a delta net's norm, its makers meant it."""
    is_set_apart = name in base.shapes and base.stored_type(name) == "F32" != base.stored_type(f"{EMBEDDING}.weight")
    return base.dtype_of(name, torch.float32 if is_set_apart else torch.bfloat16)


def _fp8_modules(base: Base) -> set[str]:
    """The projections, except those that a reader would get wrong.

    transformers infers the block from the number of scales, so a side longer than one block must be whole blocks.
    It drops the scales of experts that are stored fused. Servers fuse some projections, which must be in one format.
    """

    def group(module: str) -> str:
        return fused_group(re.sub(r"(?<=\.experts\.).*", "", module))

    def fits(shape: tuple[int, ...]) -> bool:
        if len(shape) == 3 and base.source.family.fuses_experts:
            return False
        return all(side < block or side % block == 0 for side, block in zip(shape[-2:], FP8_BLOCK, strict=True))

    matrices = base.matrices().items()
    projections = {module: shape for module, shape in matrices if target_of(module) and not is_small_gate(module)}
    misfits = {group(module) for module, shape in projections.items() if not fits(shape)}
    if left := sorted({module.split(".", 3)[3] for module in projections if group(module) in misfits}):
        log.warning(f"these stay in bf16, as transformers would misread them in FP8: {', '.join(left)}")
    return {module for module in projections if group(module) not in misfits}
