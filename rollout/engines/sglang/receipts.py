"""Comparing what the plugin read back on each rank of a server with the adapter that the server was given."""

import functools
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor

from nibble.core.errors import CheckFailed
from nibble.core.files import read_json
from nibble.policy.models.anatomy import Anatomy
from nibble.policy.names import is_routed, layer_of
from nibble.policy.tensor_files import bytes_of

Cut = tuple[tuple[int, int], ...]
"""Where a part starts on each axis, and where it ends."""


def as_held(factors: Mapping[str, Tensor], anatomy: Anatomy) -> dict[str, Tensor]:
    """The factors as SGLang's layers divide them."""
    held = dict(factors)
    for key, factor in factors.items():
        module = key.rsplit(".", 2)[0]
        if module.endswith(".in_proj_qkv"):
            net = anatomy.mixers[layer_of(key) or 0]
            sizes = [*2 * [net.key_heads * net.key_dim], net.heads * net.value_dim]
            for letter, part in zip("qkv", 3 * [factor] if ".lora_A." in key else factor.split(sizes), strict=True):
                held[key.replace("in_proj_qkv", f"in_proj_{letter}")] = part
            del held[key]
        elif module.endswith(".k_proj") and f"{module.removesuffix('k_proj')}v_proj.weight" not in anatomy.shapes:
            held[key.replace("k_proj", "v_proj")] = factor  # The layer's keys are its values too.
    return held


def check_receipts(folder: Path, name: str, factors: Mapping[str, Tensor], scale: float) -> None:
    """Every rank must hold its own part of every factor, bit for bit, and zeros where the adapter has no factor."""
    receipts = {int(path.stem): read_json(path) for path in folder.iterdir()}
    if failure := next((receipt["failure"] for receipt in receipts.values() if "failure" in receipt), None):
        raise CheckFailed(f"nibble's plugin could not read adapter {name} back: use SGLang 1.0.1.\n{failure}")
    ranks = max((receipt["ranks"] for receipt in receipts.values()), default=1)

    ours = {_place_of(key): key for key in factors}

    @functools.cache  # Many parts are the same on every rank.
    def digest_of(key: str, cut: Cut, dtype: torch.dtype) -> str:
        part = factors[key][tuple(slice(*ends) for ends in cut)]
        is_scaled = part.ndim == 3 and ".lora_B." in key  # SGLang puts the scale into the routed experts' B.
        return _digest((part * scale if is_scaled else part).to(dtype))

    def fault_of(key: str, held: Sequence[Any] | None, dtype: torch.dtype) -> str | None:
        if held is None:
            return "is missing"
        shape, places, digest = held
        if key in factors and digest == digest_of(key, _cut(factors[key].shape, shape, places), dtype):
            return None
        if digest == _zeros_digest(math.prod(shape), dtype):
            return "is all zeros" if key in factors else None
        return "has other values" if key in factors else "should be zeros"

    for rank in range(ranks):
        if (receipt := receipts.get(rank)) is None:
            raise CheckFailed(
                f"the server answered for adapter {name}, but rank {rank} did not report computing with it: "
                f"it served another adapter, or could not write to {folder}"
            )
        wrong = f"rank {rank} of the server does not compute with adapter {name}"
        held = {ours.get(_place_of(key), key): part for key, part in receipt["factors"].items()}
        dtype = getattr(torch, receipt["dtype"])
        if not math.isclose(receipt["scale"], scale, rel_tol=1e-6):
            raise CheckFailed(f"{wrong}: its scale is {receipt['scale']:g}, and should be {scale:g}")
        faults = [f"{key} {fault}" for key in {**factors, **held} if (fault := fault_of(key, held.get(key), dtype))]
        if faults:
            raise CheckFailed(f"{wrong}: {len(faults)} of {len(factors)} tensors are wrong. The first, {faults[0]}")


def _place_of(key: str) -> tuple[object, ...]:
    """SGLang's paths are not transformers'. Like its loader, this goes by the layer's number and the last name."""
    return re.findall(r"layers\.(\d+)\.", key)[0], is_routed(key), *key.split(".")[-3:]


def _cut(whole: Sequence[int], own: Sequence[int], places: Sequence[Sequence[int]]) -> Cut:
    """Where an axis has fewer parts than ranks, as key heads may, neighbours hold the same one."""
    cut = []
    for size, length, (rank, ranks) in zip(whole, own, places, strict=True):
        parts = size // length if length and size % length == 0 and size // length <= ranks else 1
        cut.append((start := rank * parts // ranks * (size // parts), start + size // parts))
    return tuple(cut)


@functools.cache
def _zeros_digest(count: int, dtype: torch.dtype) -> str:
    return _digest(torch.zeros(count, dtype=dtype))


def _digest(part: Tensor) -> str:
    return xxhash.xxh3_128_hexdigest(bytes_of(part))
