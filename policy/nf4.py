"""NF4 as bitsandbytes stores it: the flattened matrix in blocks of 64, each with its largest magnitude in fp32."""

import math

import numpy as np
import torch
from torch import Tensor

from policy.kernels import cpu, plain, tables
from policy.stacks import PackedStack

BLOCK = 64
_ABSMAX_MIN = 1e-38  # bitsandbytes' floor under the divisor.
_PAIRS = plain.Table(tables.NF4_PAIRS)

# Cut [-1, 1] into cells of 1/16. None holds two midpoints, so a number's cell and one comparison give its code.
_CELLS_PER_UNIT = 16
_MIDPOINTS = np.append((tables.NF4[:-1] + tables.NF4[1:]) / 2, np.float32("inf"))
_LOWEST_CODES = np.searchsorted(_MIDPOINTS, np.linspace(-1, 1, 2 * _CELLS_PER_UNIT + 1))
_CELL_CODES, _CELL_MIDPOINTS = plain.Table(_LOWEST_CODES.astype(np.float32)), plain.Table(_MIDPOINTS[_LOWEST_CODES])


@torch.no_grad()
def encode(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Round `[out, in]` as bitsandbytes does, to codes `[out*in/2]` (high nibble first) and absmax `[out*in/64]`."""
    n_out, n_in = weight.shape
    absmax = weight.new_empty(weight.numel() // BLOCK, dtype=torch.float32)
    codes = weight.new_empty(len(absmax), BLOCK // 2, dtype=torch.uint8)
    for rows in plain.chunks(n_out, n_in, weight.device, multiple=BLOCK // math.gcd(BLOCK, n_in)):
        blocks = weight[rows].float().reshape(-1, BLOCK)
        at = slice(rows.start * n_in // BLOCK, rows.stop * n_in // BLOCK)
        absmax[at] = blocks.abs().amax(-1)
        scaled = blocks * absmax[at, None].clamp(min=_ABSMAX_MIN).reciprocal_()
        codes[at] = plain.pack(_nearest_codes(scaled), high_first=True)
    return codes.flatten(), absmax


def _nearest_codes(scaled: Tensor) -> Tensor:
    """A tie goes to the lower code."""
    cells = (scaled + 1).mul_(_CELLS_PER_UNIT).int().clamp_(0, 2 * _CELLS_PER_UNIT)
    return _CELL_CODES[cells].add_(_CELL_MIDPOINTS[cells].lt_(scaled))


def decode(codes: Tensor, absmax: Tensor, shape: tuple[int, ...]) -> Tensor:
    """One matrix in fp32, in plain torch: what the kernels must agree with."""
    blocks = codes.reshape(-1, BLOCK // 2)
    result = codes.new_empty(len(blocks), BLOCK, dtype=torch.float32)
    for at in plain.chunks(len(blocks), BLOCK, codes.device):
        torch.mul(_PAIRS[blocks[at]].view(torch.float32), absmax[at, None], out=result[at])
    return result.view(shape)


class Nf4Stack(PackedStack):
    """`shape` is one matrix's `(out, in)`; `codes` is `[experts, out*in/2]`, and `absmax` `[experts, out*in/64]`."""

    form = "nf4"
    codes: Tensor
    absmax_bits: Tensor

    def __init__(self, codes: Tensor, absmax: Tensor, shape: tuple[int, ...]) -> None:
        super().__init__(len(codes), *shape)
        self.register_buffer("codes", codes.contiguous())
        self.register_buffer("absmax_bits", absmax.float().contiguous().view(torch.int32))

    def matrix(self, expert: int) -> Tensor:
        return decode(self.codes[expert], self.absmax_bits[expert].view(torch.float32), self.shape[1:])

    def parts(self) -> tuple[Tensor, ...]:
        return self.codes, self.absmax_bits.view(torch.float32)

    def matrices(self) -> cpu.Matrices:
        return self._packed(cpu.NF4, self.codes, self.absmax_bits)
