"""One frozen projection of a layer's experts, and its product with rows that are sorted by expert.

A dense linear in 4 bits is a stack of one.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from nibble.policy.kernels import plain
from nibble.policy.kernels.cpu import products as cpu
from nibble.policy.kernels.cpu.avx2 import GROUP
from nibble.policy.kernels.cpu.products import Span

# Above this many rows an expert, decoding the matrix once and calling BLAS is faster than the fused kernel.
FUSED_MAX_ROWS = 32
# A larger matrix is decoded in bands of lines. In fp32, a vocabulary's head would take gigabytes.
CPU_BAND = 2**22
_BAND_MULTIPLE = 64  # Lines. NF4's blocks may cross lines, but never such a band's edge.
EVERY_LINE = slice(None)


class Stack(nn.Module, ABC):
    """`shape` is `(experts, out, in)`. Products have the rows' dtype, under autocast too."""

    matmul: "Matmul | None" = None
    """Until one is chosen, Numba serves a CPU and the portable path any other device."""

    def __init__(self, experts: int, n_out: int, n_in: int) -> None:
        super().__init__()
        self.shape = experts, n_out, n_in

    @abstractmethod
    def matrix(self, expert: int, lines: slice = EVERY_LINE) -> Tensor:
        """One expert's `[out, in]`, or one of its `bands`. 4-bit weights are decoded to fp32 in plain torch."""

    def bands(self, device: torch.device) -> list[slice]:
        """The lines that are multiplied at once."""
        return [slice(0, self.shape[1])]

    @abstractmethod
    def matrices(self) -> cpu.Matrices:
        """The buffers as the CPU kernels read them, with no copy. Their kind is absent where those cannot."""

    @property
    def uses_cpu_kernels(self) -> bool:
        return (self.matmul or NUMBA).uses_cpu_kernels

    def forward(self, rows: Tensor, counts: list[int]) -> Tensor:
        """Multiply `[sum(counts), in]` rows, sorted by expert, each by its expert's matrix."""
        return _Product.apply(rows, self, counts)

    def multiply(self, rows: Tensor, counts: list[int], transpose: bool) -> Tensor:
        """`rows @ W.T` for each expert if `transpose`, else `rows @ W`. At most one band is decoded at a time."""
        experts, n_out, n_in = self.shape
        width = n_in if transpose else n_out
        # The kernels check no bounds.
        if rows.shape != (sum(counts), width) or len(counts) != experts or min(counts, default=0) < 0:
            raise ValueError(
                f"cannot multiply rows {tuple(rows.shape)} by experts {self.shape} with counts {counts}: "
                f"expected {experts} counts, none negative, and rows (sum(counts), {width})"
            )
        stops = list(accumulate(counts))
        spans = [(expert, stops[expert] - count, stops[expert]) for expert, count in enumerate(counts) if count]
        return self._product(rows.detach(), spans, transpose)

    def _product(self, rows: Tensor, spans: list[Span], transpose: bool) -> Tensor:
        return _multiply_each(self, rows, spans, transpose, lambda *band: self.matrix(*band).to(rows.dtype))


class DenseStack(Stack):
    """Experts that are not quantized."""

    weights: Tensor

    def __init__(self, weights: Tensor) -> None:
        super().__init__(*weights.shape)
        self.register_buffer("weights", weights.detach())

    def matrix(self, expert: int, lines: slice = EVERY_LINE) -> Tensor:
        return self.weights[expert, lines]

    def matrices(self) -> cpu.Matrices:
        return cpu.Matrices.of(self.weights)


@dataclass(frozen=True)
class Matmul:
    """A way to multiply by 4-bit experts. `nibble.policy.matmul` chooses and checks one."""

    name: str
    product: Callable[["PackedStack", Tensor, list[Span], bool], Tensor]
    """Takes the stack, the rows, a span for each expert that has any, and `transpose`."""
    rounds_rows: bool = False
    """Whether the forward product rounds its rows to NVFP4."""
    uses_cpu_kernels: bool = False
    """Whether, on a CPU and with no gradient, a whole layer may run in one call of those."""


class PackedStack(Stack):
    """Experts that stay in 4 bits. Every buffer has an integer type, so that casting the model cannot round a scale."""

    form: str
    block: int
    """How many weights share a scale."""
    variant: tuple[Any, ...] = ()
    """What else than its format and shape chooses the code that a kernel runs."""

    @abstractmethod
    def parts(self) -> tuple[Tensor, ...]:
        """Views of the codes, the block scales and, if the format has them, the global scales."""

    def bands(self, device: torch.device) -> list[slice]:
        (_, n_out, n_in), budget = self.shape, CPU_BAND if device.type == "cpu" else plain.DEVICE_CHUNK
        count = -(-n_out * n_in // budget)
        step = -(-n_out // (count * _BAND_MULTIPLE)) * _BAND_MULTIPLE
        return [slice(top, min(top + step, n_out)) for top in range(0, n_out, step)]

    def _packed(self, kind: int, *buffers: Tensor) -> cpu.Matrices:
        if not all(buffer.is_cpu and buffer.is_contiguous() for buffer in buffers):
            return cpu.Matrices()
        values, scales, global_scales = [*[buffer.data_ptr() for buffer in buffers], 0][:3]
        return cpu.Matrices(kind, *self.shape, values, scales, global_scales, (self.block // GROUP).bit_length() - 1)

    def _product(self, rows: Tensor, spans: list[Span], transpose: bool) -> Tensor:
        return (self.matmul or (NUMBA if rows.is_cpu else PORTABLE)).product(self, rows, spans, transpose)


def _with_numba(stack: PackedStack, rows: Tensor, spans: list[Span], transpose: bool) -> Tensor:
    packed, source = stack.matrices(), rows.float().contiguous()
    if not (packed.kind and rows.is_cpu):
        raise ValueError(
            f"cannot multiply rows on {rows.device} by these experts: expected both on the CPU, contiguous"
        )
    limit = FUSED_MAX_ROWS if transpose and packed.is_fusable else 0
    few = [span for span in spans if span[2] - span[1] <= limit]
    many = [span for span in spans if span[2] - span[1] > limit]
    scratch = source.new_empty(stack.bands(rows.device)[0].stop if many else 0, packed.n_in)

    def decode(expert: int, band: slice) -> Tensor:
        cpu.dequantize(packed, expert, band.start, lines := scratch[: band.stop - band.start])
        return lines

    result = _multiply_each(stack, source, many, transpose, decode)
    if few:
        cpu.fused_multiply((packed, *cpu.NO_LORA), few, source, result)
    return result.to(rows.dtype)


PORTABLE = Matmul("portable", Stack._product)
NUMBA = Matmul("numba", _with_numba, uses_cpu_kernels=True)


def _multiply_each(
    stack: Stack, rows: Tensor, spans: list[Span], transpose: bool, lines_of: Callable[[int, slice], Tensor]
) -> Tensor:
    """Rows outside `spans` are left unset. Autocast skips products that have `out=` or work in place."""
    result = rows.new_empty(len(rows), stack.shape[1 if transpose else 2])
    bands = stack.bands(rows.device) if spans else []
    for expert, start, stop in spans:
        x, y = rows[start:stop], result[start:stop]
        if len(bands) == 1:
            matrix = lines_of(expert, bands[0])
            torch.mm(x, matrix.T if transpose else matrix, out=y)
        elif transpose:
            for band in bands:
                torch.mm(x, lines_of(expert, band).T, out=y[:, band])
        elif rows.element_size() > 2:
            for band in bands:
                y.addmm_(x[:, band], lines_of(expert, band), beta=1 if band.start else 0)
        else:  # A total in 16 bits would be rounded again with each band.
            total = torch.zeros_like(y, dtype=torch.float32)
            for band in bands:
                total += torch.mm(x[:, band], lines_of(expert, band), out=y)
            y.copy_(total)
    return result


class _Product(torch.autograd.Function):
    """Saves no tensor: the backward pass decodes the stored bytes again."""

    @staticmethod
    def forward(ctx: torch.autograd.function.FunctionCtx, rows: Tensor, stack: Stack, counts: list[int]) -> Tensor:
        ctx.operands = stack, counts  # type: ignore[attr-defined]
        return stack.multiply(rows, counts, transpose=True)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: torch.autograd.function.FunctionCtx, grad: Tensor) -> tuple[Tensor, None, None]:
        stack, counts = ctx.operands  # type: ignore[attr-defined]
        return stack.multiply(grad, counts, transpose=False), None, None
