"""MXFP4 as gpt-oss stores it: E2M1 codes, low nibble first, and a power of two (E8M0) for each block of 32."""

import torch
from torch import Tensor

from nibble.policy.cuts import Cut, Shape
from nibble.policy.kernels import plain, tables
from nibble.policy.kernels.cpu import jobs
from nibble.policy.kernels.cpu import products as cpu
from nibble.policy.quant.encodings import Headers, Parts, Plain, entries
from nibble.policy.quant.formats import FORMATS
from nibble.policy.quant.stacks import EVERY_LINE, PackedStack, Stack

BLOCK = FORMATS["mxfp4"].block
_SCALE_MAX = 252  # 255 is NaN, and under the two before it the largest codes overflow fp32.
_PAIRS, _STEPS = plain.Table(tables.E2M1_PAIRS), plain.Table(tables.E8M0)


def decode(blocks: Tensor, scales: Tensor) -> Tensor:
    """One matrix in fp32, in plain torch: what the kernels must agree with."""
    n_out, n_blocks = scales.shape
    result = blocks.new_empty(n_out, n_blocks, BLOCK, dtype=torch.float32)
    for rows in plain.chunks(n_out, n_blocks * BLOCK, blocks.device):
        torch.mul(_PAIRS[blocks[rows]].view(torch.float32), _STEPS[scales[rows]][..., None], out=result[rows])
    return result.flatten(-2)


class Mxfp4Stack(PackedStack):
    """`blocks` is `[experts, out, in/32, 16]`, and `scales` `[experts, out, in/32]`."""

    form, block = "mxfp4", BLOCK
    codes: Tensor
    scales: Tensor

    def __init__(self, blocks: Tensor, scales: Tensor) -> None:
        experts, n_out, n_blocks = scales.shape
        super().__init__(experts, n_out, n_blocks * BLOCK)
        self.register_buffer("codes", blocks.contiguous())
        self.register_buffer("scales", scales.contiguous())

    def matrix(self, expert: int, lines: slice = EVERY_LINE) -> Tensor:
        return decode(self.codes[expert, lines], self.scales[expert, lines])

    def parts(self) -> tuple[Tensor, ...]:
        return self.codes, self.scales

    def matrices(self) -> cpu.Matrices:
        return self._packed(jobs.MXFP4, self.codes, self.scales)


class Mxfp4(Plain):
    form = "mxfp4"

    def headers(self, shape: Shape) -> Headers:
        blocks = *shape[:-1], shape[-1] // BLOCK
        return {"_blocks": ((*blocks, BLOCK // 2), ("U8",)), "_scales": (blocks, ("U8",))}

    def misfit(self, shape: Shape) -> str | None:
        return f"MXFP4 needs rows of a multiple of {BLOCK}" if shape[-1] % BLOCK else None

    def is_sound(self, parts: Parts) -> bool:
        return bool(parts["_scales"].max() <= _SCALE_MAX)

    def decode(self, parts: Parts, shape: Shape) -> Tensor:
        return decode(parts["_blocks"], parts["_scales"])

    def pack(self, parts: Parts, shape: Shape) -> Stack:
        return Mxfp4Stack(parts["_blocks"], parts["_scales"])

    def cut(self, parts: Parts, shape: Shape, cut: Cut) -> Parts:
        rows, columns = cut
        return {suffix: part[rows, entries(columns, BLOCK)] for suffix, part in parts.items()}
