"""The steps that encoders and decoders share, in plain torch."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

# On a CPU a chunk's temporaries should stay in cache. Elsewhere, launching a kernel is what costs.
CPU_CHUNK = 2**18
DEVICE_CHUNK = 2**25


def chunks(count: int, weights_each: int, device: torch.device, multiple: int = 1) -> list[slice]:
    """Cut `count` items into runs of about a chunk of weights. Each starts at a multiple of `multiple`."""
    budget = CPU_CHUNK if device.type == "cpu" else DEVICE_CHUNK
    step = multiple * max(1, budget // max(1, weights_each * multiple))
    return [slice(start, start + step) for start in range(0, count, step)]


def pack(codes: Tensor, *, high_first: bool) -> Tensor:
    """Put each two neighbours of `codes`, whole numbers under 16 of any dtype, in one byte."""
    pairs = codes.int().to(torch.uint8).contiguous().view(torch.int16)  # From a float, the detour is faster.
    return (pairs << 4 | pairs >> 8 if high_first else pairs | pairs >> 4).to(torch.uint8)


def integers_on(device: torch.device, values: Sequence[int] | Sequence[Sequence[int]]) -> Tensor:
    """`values` in int32. A copy from memory that is not pinned would make the host wait for the GPU."""
    on_host = torch.tensor(values, dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")
    return on_host.to(device, non_blocking=True)


class Table:
    """A lookup table, copied to each device only once."""

    def __init__(self, values: np.ndarray) -> None:
        self._values = values
        self._copies: dict[torch.device, Tensor] = {}

    def on(self, device: torch.device) -> Tensor:
        if device not in self._copies:
            self._copies[device] = torch.tensor(self._values, device=device)
        return self._copies[device]

    def __getitem__(self, indices: Tensor) -> Tensor:
        return self.on(indices.device).index_select(0, indices.flatten().int()).view(indices.shape)
