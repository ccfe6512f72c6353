"""All of a projection's 4-bit experts in one Triton launch. A program decodes only the tile that it multiplies."""

from itertools import accumulate
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from nibble.policy.kernels import plain, tables
from nibble.policy.kernels.cpu.products import Span

_NF4 = plain.Table(tables.NF4)
_FEW_ROWS = 16  # The least that `tl.dot` takes.


def multiply(
    form: str, shape: tuple[int, int, int], parts: tuple[Tensor, ...], rows: Tensor, spans: list[Span], transpose: bool
) -> Tensor:
    """`rows @ W.T` for each span if `transpose`, else `rows @ W`. `parts` is `PackedStack.parts()`."""
    if rows.device != parts[0].device or rows.dtype not in (torch.bfloat16, torch.float16, torch.float32):
        raise ValueError(
            f"cannot multiply {rows.dtype} rows on {rows.device} by experts on {parts[0].device}: "
            "expected bf16, fp16 or fp32 rows on the experts' device"
        )
    result = rows.new_empty(len(rows), shape[1 if transpose else 2])
    if spans:
        programs, arguments = launch_of(form, shape, parts, rows.contiguous(), result, spans, transpose)
        with torch.cuda.device_of(rows):  # Triton launches on the current device, wherever the tensors lie.
            grouped_product[(programs,)](**arguments)
    return result


def launch_of(
    form: str,
    shape: tuple[int, int, int],
    parts: tuple[Tensor, ...],
    rows: Tensor,
    result: Tensor,
    spans: list[Span],
    transpose: bool,
) -> tuple[int, dict[str, Any]]:
    """How many programs to start, and their arguments."""
    experts, n_out, n_in = shape
    codes, scales, *global_scales = parts
    is_few = len(rows) <= _FEW_ROWS * len(spans)
    # Without TF32, fp32 does not run on tensor cores, and a large tile would not fit in the registers.
    is_large = not is_few and rows.dtype != torch.float32
    height = 128 if is_large else _FEW_ROWS if is_few else 32
    width = 128 if is_large else 64
    first_tiles = list(accumulate((triton.cdiv(stop - start, height) for _, start, stop in spans), initial=0))
    table = [(first, *span) for first, span in zip(first_tiles, spans, strict=False)]
    return first_tiles[-1] * triton.cdiv(result.shape[1], width), {
        "rows": rows,
        "result": result,
        "codes": codes,
        "scales": scales,
        "constants": _NF4.on(rows.device) if form == "nf4" else global_scales[0] if global_scales else None,
        "spans": plain.integers_on(rows.device, table),
        "n_spans": len(spans),
        "MAX_SPANS": triton.next_power_of_2(experts),
        "N_OUT": n_out,
        "N_IN": n_in,
        "FORM": form,
        "BLOCKS_A_SCALE": n_in // scales.shape[2] // 32 if form == "int4" else 1,
        "TRANSPOSE": transpose,
        "HEIGHT": height,
        "WIDTH": width,
        "DEPTH": 32 if rows.dtype == torch.float32 else 64,
        "num_warps": 8 if is_large else 4,
        "num_stages": 3,
        "enable_fp_fusion": True,  # Triton warns unless told, as its default is changing.
    }


@triton.jit(do_not_specialize=["n_spans"])
def grouped_product(
    rows: tl.tensor,
    result: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    constants: tl.tensor,  # NVFP4's global scales, NF4's 16 values, or None.
    spans: tl.tensor,  # [n_spans, 4]: the first tile of rows, the expert, its first row, and the row after its last.
    n_spans: tl.tensor,
    MAX_SPANS: tl.constexpr,
    N_OUT: tl.constexpr,
    N_IN: tl.constexpr,
    FORM: tl.constexpr,
    BLOCKS_A_SCALE: tl.constexpr,
    TRANSPOSE: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """A program fills `[HEIGHT, WIDTH]` of the result, within one expert's rows, and sums `DEPTH` terms a step."""
    N_TERMS: tl.constexpr = N_IN if TRANSPOSE else N_OUT
    N_COLUMNS: tl.constexpr = N_OUT if TRANSPOSE else N_IN
    ACROSS: tl.constexpr = (N_COLUMNS + WIDTH - 1) // WIDTH
    tile, left = tl.program_id(0) // ACROSS, tl.program_id(0) % ACROSS * WIDTH

    slots = tl.arange(0, MAX_SPANS)
    first_tiles = tl.load(spans + 4 * slots, mask=slots < n_spans, other=tile + 1)
    span = spans + 4 * (tl.sum((first_tiles <= tile).to(tl.int32)) - 1)
    # In 64 bits: a stack, and a long episode's rows, can each have more than 2^31 elements.
    expert = tl.load(span + 1).to(tl.int64)
    row = (tl.load(span + 2) + (tile - tl.load(span)) * HEIGHT + tl.arange(0, HEIGHT)).to(tl.int64)[:, None]
    is_row = row < tl.load(span + 3)

    total = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for done in range(0, N_TERMS, DEPTH):
        term = done + tl.arange(0, DEPTH)[None, :]
        x = tl.load(rows + row * N_TERMS + term, mask=is_row & (term < N_TERMS), other=0.0)
        if TRANSPOSE:
            weights = _decode(
                codes, scales, constants, expert, left, done, N_OUT, N_IN, FORM, BLOCKS_A_SCALE, WIDTH, DEPTH
            )
            operand = tl.trans(weights.to(x.dtype))
        else:
            weights = _decode(
                codes, scales, constants, expert, done, left, N_OUT, N_IN, FORM, BLOCKS_A_SCALE, DEPTH, WIDTH
            )
            operand = weights.to(x.dtype)
        total = tl.dot(x, operand, total, input_precision="ieee")
    if FORM == "nvfp4":
        total *= tl.load(constants + expert)  # Applied last, since a code times a block scale is exact in 16 bits.
    column = left + tl.arange(0, WIDTH)[None, :]
    tl.store(result + row * N_COLUMNS + column, total.to(result.dtype.element_ty), mask=is_row & (column < N_COLUMNS))


@triton.jit
def _decode(
    codes: tl.tensor,
    scales: tl.tensor,
    nf4_values: tl.tensor,
    expert: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    N_OUT: tl.constexpr,
    N_IN: tl.constexpr,
    FORM: tl.constexpr,
    BLOCKS_A_SCALE: tl.constexpr,
    OUTS: tl.constexpr,
    INS: tl.constexpr,
) -> tl.tensor:
    """fp32 `[OUTS, INS]` of an expert's matrix from `(top, left)`, with no global scale, and 0 beyond its edges."""
    out = top + tl.arange(0, OUTS)[:, None]
    line = expert * N_OUT + out
    if N_IN % 16 == 0:
        byte = left // 2 + tl.arange(0, INS // 2)[None, :]
        pairs = tl.load(codes + line * (N_IN // 2) + byte, mask=(out < N_OUT) & (byte < N_IN // 2), other=0)
        SPAN: tl.constexpr = 16 if FORM == "nvfp4" or FORM == "nf4" else 32  # Weights that surely share a scale.
        block = left // SPAN + tl.arange(0, INS // SPAN)[None, :]
        at = line * (N_IN // SPAN // BLOCKS_A_SCALE) + block // BLOCKS_A_SCALE
        is_block = (out < N_OUT) & (block < N_IN // SPAN)
        if FORM == "nf4":
            values = tl.load(nf4_values + tl.interleave(pairs >> 4, pairs & 15).to(tl.int32))
            steps = tl.load(scales + (at >> 2), mask=is_block, other=0.0)
        else:
            nibbles = tl.interleave(pairs & 15, pairs >> 4).to(tl.int32)
            values, steps = _values_and_steps(nibbles, tl.load(scales + at, mask=is_block, other=0.0), FORM)
        weights = tl.reshape(tl.reshape(values, (OUTS, INS // SPAN, SPAN)) * steps[:, :, None], (OUTS, INS))
    else:  # Only NF4, whose rows may start anywhere in a block, and inside a byte.
        column = left + tl.arange(0, INS)[None, :]
        at, is_weight = line * N_IN + column, (out < N_OUT) & (column < N_IN)
        pairs = tl.load(codes + (at >> 1), mask=is_weight, other=0)
        values = tl.load(nf4_values + tl.where((at & 1) == 0, pairs >> 4, pairs & 15).to(tl.int32))
        weights = values * tl.load(scales + (at >> 6), mask=is_weight, other=0.0)
    return weights


@triton.jit
def _values_and_steps(nibbles: tl.tensor, scales: tl.tensor, FORM: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Both in fp32. Only their product is right."""
    if FORM == "int4":  # A code is put in the mantissa of 2^23, as converting an integer is a slow instruction.
        values, steps = (nibbles | 0x4B000000).to(tl.float32, bitcast=True) - 8388616.0, scales.to(tl.float32)
    else:  # E2M1 and E4M3 are read as fp16 with the exponent's top bits missing, so 2^14 and 2^8 too small.
        values = _from_fp16_bits((nibbles << 9 | nibbles << 12) & 0x8E00)
        if FORM == "nvfp4":
            steps = _from_fp16_bits(scales.to(tl.int32) << 7) * 4194304.0
        else:  # E8M0 is an fp32 exponent. A scale above 2^113 becomes infinite.
            steps = (tl.minimum(scales.to(tl.int32) + 14, 255) << 23).to(tl.float32, bitcast=True)
    return values, steps


@triton.jit
def _from_fp16_bits(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
