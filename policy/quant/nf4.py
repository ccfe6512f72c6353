"""NF4 as bitsandbytes stores it: the flattened matrix in blocks of 64, each with its largest magnitude in fp32."""

import math

import numpy as np
import torch
from torch import Tensor

from nibble.policy.cuts import Cut, Shape
from nibble.policy.kernels import plain, tables
from nibble.policy.kernels.cpu import jobs
from nibble.policy.kernels.cpu import products as cpu
from nibble.policy.quant.encodings import Headers, Parts, Plain, entries
from nibble.policy.quant.formats import FORMATS
from nibble.policy.quant.stacks import EVERY_LINE, PackedStack, Stack

BLOCK = FORMATS["nf4"].block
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

    form, block = "nf4", BLOCK
    codes: Tensor
    absmax_bits: Tensor

    def __init__(self, codes: Tensor, absmax: Tensor, shape: tuple[int, ...]) -> None:
        super().__init__(len(codes), *shape)
        self.register_buffer("codes", codes.contiguous())
        self.register_buffer("absmax_bits", absmax.float().contiguous().view(torch.int32))

    def matrix(self, expert: int, lines: slice = EVERY_LINE) -> Tensor:
        (codes, absmax), (top, bottom, _), n_in = self.parts(), lines.indices(self.shape[1]), self.shape[2]
        weights = slice(top * n_in, bottom * n_in)
        return decode(codes[expert, entries(weights, 2)], absmax[expert, entries(weights, BLOCK)], (bottom - top, n_in))

    def parts(self) -> tuple[Tensor, ...]:
        return self.codes, self.absmax_bits.view(torch.float32)

    def matrices(self) -> cpu.Matrices:
        return self._packed(jobs.NF4, self.codes, self.absmax_bits)


class Nf4(Plain):
    form = "nf4"

    def headers(self, shape: Shape) -> Headers:
        return {"": ((math.prod(shape) // 2,), ("U8",)), "_absmax": ((math.prod(shape) // BLOCK,), ("F32",))}

    def misfit(self, shape: Shape) -> str | None:
        return f"NF4 needs a multiple of {BLOCK} weights" if math.prod(shape) % BLOCK else None

    def decode(self, parts: Parts, shape: Shape) -> Tensor:
        return decode(parts[""], parts["_absmax"], (shape[0], shape[1]))

    def pack(self, parts: Parts, shape: Shape) -> Stack:
        return Nf4Stack(parts[""], parts["_absmax"], (shape[0], shape[1]))

    def cut(self, parts: Parts, shape: Shape, cut: Cut) -> Parts:
        rows, columns = cut

        def take(flat: Tensor, per: int) -> Tensor:
            if columns == slice(0, shape[1]):  # Blocks may then cross rows.
                return flat[entries(slice(rows.start * shape[1], rows.stop * shape[1]), per)]
            return flat.view(shape[0], -1)[rows, entries(columns, per)].flatten()

        return {"": take(parts[""], 2), "_absmax": take(parts["_absmax"], BLOCK)}
