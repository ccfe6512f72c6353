"""How a checkpoint stores one matrix: as a few tensors, whose names add a suffix to the weight's."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from nibble.policy.cuts import Cut, Shape
from nibble.policy.quant.stacks import Stack

Parts = Mapping[str, Tensor]
"""By suffix."""
Headers = dict[str, tuple[Shape, tuple[str, ...]]]
"""By suffix or by name, the shape and the safetensors types allowed."""
FLOATS = ("BF16", "F16", "F32")


class Plain:
    """Floats, and the defaults for the other encodings."""

    form: str | None = None
    """Its key in `FORMATS`, if it stays in 4 bits once loaded."""

    def headers(self, shape: Shape) -> Headers:
        return {"": (shape, FLOATS)}

    def misfit(self, shape: Shape) -> str | None:
        """Why a matrix of this shape cannot be stored."""
        return None

    def is_sound(self, parts: Parts) -> bool:
        return all(_is_finite(part) for part in parts.values())

    def decode(self, parts: Parts, shape: Shape) -> Tensor:
        return parts[""]

    def pack(self, parts: Parts, shape: Shape) -> Stack:
        """For a 4-bit format, the stored bytes as they are. Each of `parts` has a leading axis of experts."""
        raise NotImplementedError

    def cut(self, parts: Parts, shape: Shape, cut: Cut) -> Parts:
        """For a 4-bit format, the stored form of a part of one matrix. No block may be split."""
        raise NotImplementedError


PLAIN = Plain()


def entries(weights: slice, per: int) -> slice:
    """The entries for a range of weights, where one entry stands for `per`."""
    assert weights.start % per == weights.stop % per == 0
    return slice(weights.start // per, weights.stop // per)


def _is_finite(tensor: Tensor) -> bool:
    """Without a mask as large as the tensor."""
    if tensor.dtype == torch.float8_e4m3fn:  # Its only other values are the NaNs 0x7F and 0xFF.
        return bool(tensor.view(torch.uint8).max() < 0xFF and tensor.view(torch.int8).max() < 0x7F)
    return not tensor.is_floating_point() or all(math.isfinite(end) for end in tensor.aminmax())
