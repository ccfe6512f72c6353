"""NVFP4: E2M1 codes, one E4M3 scale for each block of 16, and one fp32 scale for each matrix."""

import math

import torch
from torch import Tensor

from nibble.policy.cuts import Cut, Shape
from nibble.policy.kernels import plain, tables
from nibble.policy.kernels.cpu import jobs
from nibble.policy.kernels.cpu import products as cpu
from nibble.policy.quant.encodings import FLOATS, Headers, Parts, Plain, entries
from nibble.policy.quant.formats import FORMATS
from nibble.policy.quant.stacks import EVERY_LINE, PackedStack, Stack

BLOCK = FORMATS["nvfp4"].block
_E2M1_MAX = 6.0
_E4M3_MAX = 448.0
_E4M3_MIN = 2.0**-9
# Keeps every block's step a normal fp32 number, and the reciprocal that compressed-tensors stores finite.
_GLOBAL_SCALE_MIN = torch.finfo(torch.float32).tiny / _E4M3_MIN
_PAIRS = plain.Table(tables.E2M1_PAIRS)


@torch.no_grad()
def global_scale_for(*weights: Tensor) -> Tensor:
    """The one fp32 scale under which every block scale of `weights` fits E4M3."""
    largest = torch.stack([end.float() for weight in weights for end in (weight.amin(), weight.amax())]).abs().max()
    return torch.where(largest > 0, (largest / (_E2M1_MAX * _E4M3_MAX)).clamp(min=_GLOBAL_SCALE_MIN), 1.0)


@torch.no_grad()
def encode(weight: Tensor, global_scale: Tensor) -> tuple[Tensor, Tensor]:
    """Round `[out, in]` as ModelOpt does, to codes `[out, in/2]` (low nibble first) and scales `[out, in/16]`."""
    n_out, n_in = weight.shape
    codes = weight.new_empty(n_out, n_in // 2, dtype=torch.uint8)
    scales = weight.new_empty(n_out, n_in // BLOCK, dtype=torch.float8_e4m3fn)
    for rows in plain.chunks(n_out, n_in, weight.device):
        blocks = weight[rows].float().contiguous().unflatten(-1, (-1, BLOCK))
        exact = blocks.abs().amax(-1) / (_E2M1_MAX * global_scale)
        scales[rows] = torch.where(exact == 0, 1.0, exact).clamp_(_E4M3_MIN, _E4M3_MAX)
        scaled = blocks / (scales[rows].float() * global_scale)[..., None]
        codes[rows] = plain.pack(_nearest_codes(scaled.flatten(-2)), high_first=False)
    return codes, scales


def _nearest_codes(scaled: Tensor) -> Tensor:
    """E2M1 steps by 1/2 up to 2, by 1 up to 4, and then by 2, so a magnitude's code is the least of three lines.

    Each is rounded before its even offset is added, which is exact and sends a tie to the even code.
    """
    size = scaled.abs()
    codes = (size * 2).round_().clamp_(max=7)
    codes.clamp_(max=size.round().add_(2)).clamp_(max=size.mul_(0.5).round_().add_(4))
    return codes.add_(torch.lt(scaled, 0, out=size), alpha=8)


def decode(codes: Tensor, scales: Tensor, global_scale: Tensor) -> Tensor:
    """One matrix in fp32, in plain torch: what the kernels must agree with."""
    n_out, n_blocks = scales.shape
    result = codes.new_empty(n_out, n_blocks, BLOCK, dtype=torch.float32)
    for rows in plain.chunks(n_out, n_blocks * BLOCK, codes.device):
        values = _PAIRS[codes[rows]].view(torch.float32).unflatten(-1, (-1, BLOCK))
        steps = scales[rows].view(torch.float8_e4m3fn).float() * global_scale
        torch.mul(values, steps[..., None], out=result[rows])
    return result.flatten(-2)


class Nvfp4Stack(PackedStack):
    """`codes` is `[experts, out, in/2]`, `scales` `[experts, out, in/16]`, and `global_scales` `[experts]`."""

    form, block = "nvfp4", BLOCK
    codes: Tensor
    scales: Tensor
    global_scale_bits: Tensor

    def __init__(self, codes: Tensor, scales: Tensor, global_scales: Tensor) -> None:
        experts, n_out, n_bytes = codes.shape
        super().__init__(experts, n_out, 2 * n_bytes)
        self.register_buffer("codes", codes.contiguous())
        self.register_buffer("scales", scales.view(torch.uint8).contiguous())
        self.register_buffer("global_scale_bits", global_scales.float().contiguous().view(torch.int32))

    def matrix(self, expert: int, lines: slice = EVERY_LINE) -> Tensor:
        codes, scales, global_scales = self.parts()
        return decode(codes[expert, lines], scales[expert, lines], global_scales[expert])

    def parts(self) -> tuple[Tensor, ...]:
        return self.codes, self.scales, self.global_scale_bits.view(torch.float32)

    def matrices(self) -> cpu.Matrices:
        return self._packed(jobs.NVFP4, self.codes, self.scales, self.global_scale_bits)


class ModelOpt(Plain):
    form = "nvfp4"
    codes, global_scale = "", "_scale_2"

    def headers(self, shape: Shape) -> Headers:
        return {
            self.codes: ((*shape[:-1], shape[-1] // 2), ("U8",)),
            "_scale": ((*shape[:-1], shape[-1] // BLOCK), ("F8_E4M3",)),
            self.global_scale: ((), FLOATS[::-1]),
        }

    def misfit(self, shape: Shape) -> str | None:
        return f"NVFP4 needs rows of a multiple of {BLOCK}" if shape[-1] % BLOCK else None

    def is_sound(self, parts: Parts) -> bool:
        # In E4M3, 0x7F is NaN and the bytes above it are negative.
        return bool(parts["_scale"].view(torch.uint8).max() < 0x7F) and 0 <= float(self._multiplier(parts)) < math.inf

    def decode(self, parts: Parts, shape: Shape) -> Tensor:
        return decode(parts[self.codes], parts["_scale"], self._multiplier(parts)[0])

    def pack(self, parts: Parts, shape: Shape) -> Stack:
        return Nvfp4Stack(parts[self.codes], parts["_scale"], self._multiplier(parts))

    def cut(self, parts: Parts, shape: Shape, cut: Cut) -> Parts:
        rows, columns = cut
        codes, scales = (parts[key][rows, entries(columns, per)] for key, per in ((self.codes, 2), ("_scale", BLOCK)))
        return {**parts, self.codes: codes, "_scale": scales}

    def _multiplier(self, parts: Parts) -> Tensor:
        return parts[self.global_scale].float().flatten()


class CompressedTensors(ModelOpt):
    codes, global_scale = "_packed", "_global_scale"

    def _multiplier(self, parts: Parts) -> Tensor:
        return 1 / super()._multiplier(parts)
