"""INT4 as Kimi stores it, in compressed-tensors' `pack-quantized` with no zero points.

A code is a whole number plus 8, low nibble first. Each group of a row has a scale, which may be negative.
"""

import math

import torch
from torch import Tensor

from nibble.policy.cuts import Cut, Shape, shape_of
from nibble.policy.kernels import plain, tables
from nibble.policy.kernels.cpu import jobs
from nibble.policy.kernels.cpu import products as cpu
from nibble.policy.quant.encodings import FLOATS, Headers, Parts, Plain, entries
from nibble.policy.quant.formats import FORMATS
from nibble.policy.quant.stacks import EVERY_LINE, PackedStack, Stack

BLOCK = FORMATS["int4"].block
_PER_WORD = 8
_KINDS = {torch.bfloat16: jobs.INT4_BF16, torch.float16: jobs.INT4_FP16, torch.float32: jobs.INT4_FP32}
_PAIRS = plain.Table(tables.INT4_PAIRS)


def decode(codes: Tensor, scales: Tensor) -> Tensor:
    """One matrix in fp32, in plain torch: what the kernels must agree with. `codes` is `[out, in/2]`, in bytes."""
    (n_out, n_groups), n_in = scales.shape, 2 * codes.shape[1]
    result = codes.new_empty(n_out, n_groups, n_in // n_groups, dtype=torch.float32)
    for rows in plain.chunks(n_out, n_in, codes.device):
        values = _PAIRS[codes[rows]].view(torch.float32).unflatten(-1, (n_groups, -1))
        torch.mul(values, scales[rows].float()[..., None], out=result[rows])
    return result.flatten(-2)


class Int4Stack(PackedStack):
    """`words` is `[experts, out, in/8]` in int32, and `scales` `[experts, out, in/group]` in any float type."""

    form = "int4"
    codes: Tensor
    scale_bytes: Tensor

    def __init__(self, words: Tensor, scales: Tensor) -> None:
        experts, n_out, n_words = words.shape
        super().__init__(experts, n_out, _PER_WORD * n_words)
        self.variant = self.block, self.scale_dtype = self.shape[2] // scales.shape[2], scales.dtype
        assert not Int4(self.block).misfit(self.shape)  # The kernels would read the wrong scales.
        self.register_buffer("codes", _as_bytes(words))
        self.register_buffer("scale_bytes", _as_bytes(scales))

    def matrix(self, expert: int, lines: slice = EVERY_LINE) -> Tensor:
        return decode(self.codes[expert, lines], self.scale_bytes[expert, lines].view(self.scale_dtype))

    def parts(self) -> tuple[Tensor, ...]:
        return self.codes, self.scale_bytes.view(self.scale_dtype)

    def matrices(self) -> cpu.Matrices:
        return self._packed(_KINDS[self.scale_dtype], self.codes, self.scale_bytes)


class Int4(Plain):
    form = "int4"

    def __init__(self, group: int = BLOCK) -> None:
        self.group = group

    def headers(self, shape: Shape) -> Headers:
        return {
            "_packed": ((*shape[:-1], shape[-1] // _PER_WORD), ("I32",)),
            "_scale": ((*shape[:-1], shape[-1] // self.group), FLOATS),
            "_shape": ((2,), ("I32", "I64")),
        }

    def misfit(self, shape: Shape) -> str | None:
        if self.group < BLOCK or self.group.bit_count() != 1:
            return f"INT4 needs groups of {BLOCK} times a power of two, not of {self.group}"
        return f"INT4 needs rows of a multiple of {self.group}" if shape[-1] % self.group else None

    def decode(self, parts: Parts, shape: Shape) -> Tensor:
        return decode(_as_bytes(parts["_packed"]), parts["_scale"])

    def pack(self, parts: Parts, shape: Shape) -> Stack:
        return Int4Stack(parts["_packed"], parts["_scale"])

    def cut(self, parts: Parts, shape: Shape, cut: Cut) -> Parts:
        """A cut inside a group of more than 32 makes smaller groups, which repeat its scale."""
        rows, columns = cut
        group = math.gcd(self.group, columns.start, columns.stop)
        assert group >= BLOCK
        scales = parts["_scale"][rows]
        scales = scales if group == self.group else scales.repeat_interleave(self.group // group, 1)
        return {
            "_packed": parts["_packed"][rows, entries(columns, _PER_WORD)],
            "_scale": scales[:, entries(columns, group)],
            "_shape": parts["_shape"].new_tensor(shape_of(cut)),
        }


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.contiguous().flatten().view(torch.uint8).view(*tensor.shape[:-1], -1)
