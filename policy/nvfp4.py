"""NVFP4: E2M1 codes, one E4M3 scale for each block of 16, and one fp32 scale for each matrix."""

import torch
from torch import Tensor, nn

from policy.kernels import cpu

BLOCK = 16
_E2M1_MAX = 6.0
_E4M3_MAX = 448.0
_E4M3_MIN = 2.0**-9
# Above this many rows an expert, decoding the matrix once and calling BLAS is faster than the fused kernel.
FUSED_MAX_ROWS = 32


def global_scale_for(*weights: Tensor) -> Tensor:
    """The one fp32 scale under which every block scale of `weights` fits E4M3."""
    largest = torch.stack([weight.float().abs().max() for weight in weights]).max()
    return torch.where(largest > 0, largest / (_E2M1_MAX * _E4M3_MAX), 1.0)


def encode(weight: Tensor, global_scale: Tensor) -> tuple[Tensor, Tensor]:
    """Round `[out, in]` as ModelOpt does, to codes `[out, in/2]` (low nibble first) and scales `[out, in/16]`."""
    blocks = weight.float().unflatten(-1, (-1, BLOCK))
    scales = blocks.abs().amax(-1) / (_E2M1_MAX * global_scale)
    scales = torch.where(scales == 0, 1.0, scales).clamp(_E4M3_MIN, _E4M3_MAX).to(torch.float8_e4m3fn)
    scaled = (blocks / (scales.float() * global_scale)[..., None]).flatten(-2)

    grid = torch.from_numpy(cpu.E2M1[:8]).to(weight.device)
    midpoints = (grid[:-1] + grid[1:]) / 2
    down, up = (torch.bucketize(scaled.abs(), midpoints, right=right) for right in (False, True))
    codes = torch.where(down % 2 == 0, down, up) + 8 * (scaled < 0)  # The two differ on a tie: take the even one.
    return (codes[..., 0::2] | codes[..., 1::2] << 4).to(torch.uint8), scales


def decode(codes: Tensor, scales: Tensor, global_scale: Tensor) -> Tensor:
    """One matrix in fp32, in plain torch: what the kernels must agree with."""
    nibbles = torch.stack([codes & 15, codes >> 4], dim=-1).flatten(-2)
    values = torch.from_numpy(cpu.E2M1).to(codes.device)[nibbles.int()].unflatten(-1, (-1, BLOCK))
    return (values * (scales.view(torch.float8_e4m3fn).float() * global_scale)[..., None]).flatten(-2)


class Nvfp4Stack(nn.Module):
    """One frozen projection of a layer's experts, `[experts, out, in]`, which stays packed.

    Every buffer has an integer type, so that casting the model cannot round a scale.
    """

    codes: Tensor
    scales: Tensor
    global_scale_bits: Tensor

    def __init__(self, codes: Tensor, scales: Tensor, global_scales: Tensor) -> None:
        super().__init__()
        self.register_buffer("codes", codes.contiguous())
        self.register_buffer("scales", scales.view(torch.uint8).contiguous())
        self.register_buffer("global_scale_bits", global_scales.float().contiguous().view(torch.int32))

    def forward(self, rows: Tensor, counts: list[int]) -> Tensor:
        """Multiply `[sum(counts), in]` rows, sorted by expert, each by its expert's matrix."""
        return _PackedProduct.apply(rows, self, counts)

    def multiply(self, rows: Tensor, counts: list[int], transpose: bool) -> Tensor:
        """`rows @ W.T` for each expert if `transpose`, else `rows @ W`. One matrix is decoded at a time."""
        _, n_out, n_bytes = self.codes.shape
        codes, scales = self.codes.numpy(), self.scales.numpy()
        global_scales = self.global_scale_bits.view(torch.float32).numpy()
        source = rows.detach().float().contiguous()
        result = source.new_empty(len(rows), n_out if transpose else 2 * n_bytes)
        matrix = source.new_empty(n_out, 2 * n_bytes)

        few, stop = [], 0
        for expert, count in enumerate(counts):
            start, stop = stop, stop + count
            if count == 0:
                continue
            if transpose and count <= FUSED_MAX_ROWS:
                few.append((expert, start, stop))
            else:
                cpu.dequantize(codes[expert], scales[expert], global_scales[expert], matrix.numpy())
                torch.mm(source[start:stop], matrix.T if transpose else matrix, out=result[start:stop])
        if few:
            cpu.fused_multiply(codes, scales, global_scales, few, source.numpy(), result.numpy())
        return result.to(rows.dtype)


class _PackedProduct(torch.autograd.Function):
    """Saves no tensor: the backward pass decodes the stored bytes again."""

    @staticmethod
    def forward(ctx: torch.autograd.function.FunctionCtx, rows: Tensor, stack: Nvfp4Stack, counts: list[int]) -> Tensor:
        ctx.operands = stack, counts  # type: ignore[attr-defined]
        return stack.multiply(rows, counts, transpose=True)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: torch.autograd.function.FunctionCtx, grad: Tensor) -> tuple[Tensor, None, None]:
        stack, counts = ctx.operands  # type: ignore[attr-defined]
        return stack.multiply(grad, counts, transpose=False), None, None
