"""Comparing what the plugin read back on each rank of a server with the adapter that the server was given."""

import functools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor

from policy.errors import CheckFailed
from policy.files import bytes_of, read_json

Cut = tuple[tuple[int, int], ...]
"""Where a part starts on each axis, and where it ends."""


def check_receipts(folder: Path, name: str, factors: Mapping[str, Tensor], scale: float) -> None:
    """Every rank must hold its own part of every factor, bit for bit, and zeros where the adapter has no factor."""
    receipts = {int(path.stem): read_json(path) for path in folder.iterdir()}
    if failure := next((receipt["failure"] for receipt in receipts.values() if "failure" in receipt), None):
        raise CheckFailed(f"nibble's plugin could not read adapter {name} back: use SGLang 1.0.1.\n{failure}")
    ranks = max((receipt["ranks"] for receipt in receipts.values()), default=1)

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
        held, dtype = receipt["factors"], getattr(torch, receipt["dtype"])
        if not math.isclose(receipt["scale"], scale, rel_tol=1e-6):
            raise CheckFailed(f"{wrong}: its scale is {receipt['scale']:g}, and should be {scale:g}")
        faults = [f"{key} {fault}" for key in {**factors, **held} if (fault := fault_of(key, held.get(key), dtype))]
        if faults:
            raise CheckFailed(f"{wrong}: {len(faults)} of {len(factors)} tensors are wrong. The first, {faults[0]}")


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
