"""The ways in which a checkpoint stores one matrix: as a few tensors, whose names add a suffix to the weight's."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from policy import fp8, nf4, nvfp4
from policy.cuts import Cut, Shape
from policy.quantization_config import Scheme
from policy.stacks import Stack

Parts = Mapping[str, Tensor]
"""By suffix."""
Headers = dict[str, tuple[Shape, tuple[str, ...]]]
"""By suffix or by name, the shape and the safetensors types allowed."""
FLOATS = ("BF16", "F16", "F32")


class Plain:
    """Floats, and the defaults for the other encodings."""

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


class BlockFp8(Plain):
    def __init__(self, block: tuple[int, int]) -> None:
        self._block = block

    def headers(self, shape: Shape) -> Headers:
        blocks = tuple(math.ceil(size / side) for size, side in zip(shape[-2:], self._block, strict=False))
        return {"": (shape, ("F8_E4M3",)), "_scale_inv": (shape[:-2] + blocks, FLOATS)}

    def decode(self, parts: Parts, shape: Shape) -> Tensor:
        return fp8.decode(parts[""], parts["_scale_inv"].float(), self._block)


class ModelOpt(Plain):
    codes, global_scale = "", "_scale_2"

    def headers(self, shape: Shape) -> Headers:
        return {
            self.codes: ((*shape[:-1], shape[-1] // 2), ("U8",)),
            "_scale": ((*shape[:-1], shape[-1] // nvfp4.BLOCK), ("F8_E4M3",)),
            self.global_scale: ((), FLOATS[::-1]),
        }

    def misfit(self, shape: Shape) -> str | None:
        return f"NVFP4 needs rows of a multiple of {nvfp4.BLOCK}" if shape[-1] % nvfp4.BLOCK else None

    def is_sound(self, parts: Parts) -> bool:
        # In E4M3, 0x7F is NaN and the bytes above it are negative.
        return bool(parts["_scale"].view(torch.uint8).max() < 0x7F) and 0 <= float(self._multiplier(parts)) < math.inf

    def decode(self, parts: Parts, shape: Shape) -> Tensor:
        return nvfp4.decode(parts[self.codes], parts["_scale"], self._multiplier(parts)[0])

    def pack(self, parts: Parts, shape: Shape) -> Stack:
        return nvfp4.Nvfp4Stack(parts[self.codes], parts["_scale"], self._multiplier(parts))

    def cut(self, parts: Parts, shape: Shape, cut: Cut) -> Parts:
        rows, columns = cut
        codes, scales = (
            parts[key][rows, _scaled(columns, per)] for key, per in ((self.codes, 2), ("_scale", nvfp4.BLOCK))
        )
        return {**parts, self.codes: codes, "_scale": scales}

    def _multiplier(self, parts: Parts) -> Tensor:
        return parts[self.global_scale].float().flatten()


class CompressedTensors(ModelOpt):
    codes, global_scale = "_packed", "_global_scale"

    def _multiplier(self, parts: Parts) -> Tensor:
        return 1 / super()._multiplier(parts)


class Nf4(Plain):
    def headers(self, shape: Shape) -> Headers:
        return {"": ((math.prod(shape) // 2,), ("U8",)), "_absmax": ((math.prod(shape) // nf4.BLOCK,), ("F32",))}

    def misfit(self, shape: Shape) -> str | None:
        return f"NF4 needs a multiple of {nf4.BLOCK} weights" if math.prod(shape) % nf4.BLOCK else None

    def decode(self, parts: Parts, shape: Shape) -> Tensor:
        return nf4.decode(parts[""], parts["_absmax"], (shape[0], shape[1]))

    def pack(self, parts: Parts, shape: Shape) -> Stack:
        return nf4.Nf4Stack(parts[""], parts["_absmax"], (shape[0], shape[1]))

    def cut(self, parts: Parts, shape: Shape, cut: Cut) -> Parts:
        rows, columns = cut

        def take(flat: Tensor, per: int) -> Tensor:
            if columns == slice(0, shape[1]):  # Blocks may then cross rows.
                return flat[_scaled(slice(rows.start * shape[1], rows.stop * shape[1]), per)]
            return flat.view(shape[0], -1)[rows, _scaled(columns, per)].flatten()

        return {"": take(parts[""], 2), "_absmax": take(parts["_absmax"], nf4.BLOCK)}


PLAIN = Plain()


def encoding_of(scheme: Scheme) -> Plain:
    if scheme.kind == "fp8":
        return BlockFp8(tuple(scheme.described["weight_block_size"]))
    return {"float": PLAIN, "modelopt": ModelOpt(), "compressed-tensors": CompressedTensors(), "nf4": Nf4()}[
        scheme.kind
    ]


def _scaled(weights: slice, per: int) -> slice:
    """The entries for a range of weights, where one entry stands for `per`."""
    assert weights.start % per == weights.stop % per == 0
    return slice(weights.start // per, weights.stop // per)


def _is_finite(tensor: Tensor) -> bool:
    """Without a mask as large as the tensor."""
    if tensor.dtype == torch.float8_e4m3fn:  # Its only other values are the NaNs 0x7F and 0xFF.
        return bool(tensor.view(torch.uint8).max() < 0xFF and tensor.view(torch.int8).max() < 0x7F)
    return not tensor.is_floating_point() or all(math.isfinite(end) for end in tensor.aminmax())
