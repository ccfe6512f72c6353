"""Putting sharded values back together under their logical names, one layer at a time, on rank 0."""

import math
from collections.abc import Iterator, Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from policy.adapter import Adapter
from policy.cuts import shape_of

Pieces = Mapping[str, tuple[slice, Tensor]]
"""By factor: a range of this rank's flattened part, and the values there. Each weight is in one rank's pieces."""


def gather_layers(
    adapter: Adapter, pieces: Pieces, dtype: torch.dtype, device: torch.device
) -> Iterator[dict[str, Tensor]]:
    """Every rank must run through it, and only rank 0 is given anything: tensors on the CPU."""
    for names in adapter.names_by_layer():
        sizes = [math.prod(adapter.shapes[name]) for name in names]
        buffer = torch.zeros(sum(sizes), dtype=dtype, device=device)
        for name, flat in zip(names, buffer.split(sizes), strict=True):
            if name in pieces:
                span, values = pieces[name]
                part = flat.new_zeros(shape_of(adapter.cuts[name]))
                part.view(-1)[span] = values
                flat.view(adapter.shapes[name])[adapter.cuts[name]] = part
        dist.reduce(buffer.view(torch.uint8), 0)  # As integers, since adding 0.0 would change the bits of -0.0.
        if dist.get_rank() == 0:
            yield {
                name: flat.view(adapter.shapes[name])
                for name, flat in zip(names, buffer.cpu().split(sizes), strict=True)
            }
