"""The fused kernel's inner loop for AVX2, as LLVM IR: Numba cannot derive a byte shuffle from loops.

A chunk is 64 weights, which is 32 bytes, or 8 lanes of 32 bits. Lane j holds weights 8j to 8j+7, so all of
a lane lies in one block and shares a scale. Pass k takes weight 8j+k from every lane, and `interleave` puts
the activations in that order.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

CHUNK = 64
_I8, _I16, _I32, _I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
_BYTES, _LANES, _FLOATS = ir.VectorType(_I8, 32), ir.VectorType(_I32, 8), ir.VectorType(ir.FloatType(), 8)
_DOUBLED_E2M1 = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12]
# Codes are decoded to twice their value, in a lane's top byte. E4M3 bits read as fp16 are 2^8 too small.
_CORRECTION = np.float32(2.0**-1 * 2.0**-24 * 2.0**8)


def is_supported() -> bool:
    """Whether the processor that Numba compiles for has the instructions."""
    _, _, features = cpu_target.target_context.codegen().magic_tuple()
    return {"+avx2", "+fma", "+f16c"} <= set(features.split(","))


def interleave(rows: np.ndarray) -> np.ndarray:
    """Pad `[n, in]` with zeros to whole chunks, and transpose each chunk as 8 x 8."""
    count, width = rows.shape
    padded = np.zeros((count, -(-width // CHUNK) * CHUNK), np.float32)
    padded[:, :width] = rows
    return np.ascontiguousarray(padded.reshape(count, -1, 8, 8).swapaxes(2, 3)).reshape(count, -1)


def _vector(element: ir.Type, values: list[Any]) -> ir.Constant:
    return ir.Constant(ir.VectorType(element, len(values)), values)


class _RowEmitter:
    """Emits the dot products of one packed row with a few rows of activations."""

    def __init__(self, builder: ir.IRBuilder, codes: ir.Value, scales: ir.Value, rows: list[ir.Value]) -> None:
        self.builder, self.codes, self.scales, self.rows = builder, codes, scales, rows
        self.sums = [cgutils.alloca_once_value(builder, ir.Constant(_FLOATS, [0.0] * 8)) for _ in rows]

    def call(self, name: str, returns: ir.Type, *args: ir.Value, **flags: Any) -> ir.Value:
        signature = ir.FunctionType(returns, [arg.type for arg in args])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, signature, name), args, **flags)

    def load(self, address: ir.Value, index: ir.Value, stride: int, kind: ir.Type, offset: int = 0) -> ir.Value:
        b = self.builder
        at = b.add(b.add(address, b.mul(index, _I64(stride))), _I64(offset))
        return b.load(b.inttoptr(at, kind.as_pointer()), align=1)

    def shuffle_bytes(self, table: ir.Value, indices: ir.Value) -> ir.Value:
        return self.call("llvm.x86.avx2.pshuf.b", _BYTES, table, indices)

    def whole_chunk(self, chunk: ir.Value) -> None:
        self.accumulate(chunk, self.load(self.codes, chunk, 32, _LANES), self.load(self.scales, chunk, 4, _I32))

    def last_chunk(self, chunk: ir.Value, blocks: int) -> None:
        """A row that ends inside a chunk is read block by block, so that nothing past its end is touched."""
        b = self.builder
        codes, scales = _vector(_I64, [0] * 4), _vector(_I8, [0] * 4)
        for block in range(blocks):
            codes = b.insert_element(codes, self.load(self.codes, chunk, 32, _I64, 8 * block), _I32(block))
            scales = b.insert_element(scales, self.load(self.scales, chunk, 4, _I8, block), _I32(block))
        self.accumulate(chunk, b.bitcast(codes, _LANES), b.bitcast(scales, _I32))

    def accumulate(self, chunk: ir.Value, codes: ir.Value, scale_bytes: ir.Value) -> None:
        b = self.builder
        four = b.bitcast(scale_bytes, ir.VectorType(_I8, 4))
        per_lane = b.shuffle_vector(four, four, _vector(_I32, [lane // 2 for lane in range(8)]))
        halves = b.shl(b.zext(per_lane, ir.VectorType(_I16, 8)), _vector(_I16, [7] * 8))
        scales = b.fpext(b.bitcast(halves, ir.VectorType(ir.HalfType(), 8)), _FLOATS)

        table, low_nibbles = _vector(_I8, _DOUBLED_E2M1 * 2), _vector(_I8, [15] * 32)
        even_and_odd = [
            self.shuffle_bytes(table, b.and_(b.bitcast(shifted, _BYTES), low_nibbles))
            for shifted in (codes, b.lshr(codes, _vector(_I32, [4] * 8)))
        ]
        partials: list[ir.Value] = []
        for k in range(8):
            to_top_byte = _vector(_I8, [i % 16 - 3 + k // 2 if i % 4 == 3 else -128 for i in range(32)])
            weights = b.sitofp(b.bitcast(self.shuffle_bytes(even_and_odd[k % 2], to_top_byte), _LANES), _FLOATS)
            inputs = [self.load(row, chunk, 4 * CHUNK, _FLOATS, 32 * k) for row in self.rows]
            if partials:
                partials = [self.fma(weights, x, partial) for x, partial in zip(inputs, partials, strict=True)]
            else:
                partials = [b.fmul(weights, x) for x in inputs]
        for partial, total in zip(partials, self.sums, strict=True):
            b.store(self.fma(partial, scales, b.load(total)), total)

    def fma(self, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
        return self.call("llvm.fma.v8f32", _FLOATS, a, b, c)

    def totals(self) -> list[ir.Value]:
        real = ir.FloatType()
        return [
            self.call("llvm.vector.reduce.fadd.v8f32", real, real(0.0), self.builder.load(total), fastmath=("reassoc",))
            for total in self.sums
        ]


def _dot_products(count: int) -> Callable[..., tuple[float, ...]]:
    """An intrinsic for `count` rows of activations, `stride` bytes apart. It takes addresses."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: list[ir.Value]) -> ir.Value:
        codes, scales, blocks, first_row, stride = args
        rows = [builder.add(first_row, builder.mul(stride, _I64(row))) for row in range(count)]
        emitter = _RowEmitter(builder, codes, scales, rows)
        chunks = builder.lshr(blocks, _I64(2))
        with cgutils.for_range(builder, chunks) as loop:
            emitter.whole_chunk(loop.index)
        for left in (1, 2, 3):
            with builder.if_then(builder.icmp_signed("==", builder.and_(blocks, _I64(3)), _I64(left))):
                emitter.last_chunk(chunks, left)
        return context.make_tuple(builder, signature.return_type, emitter.totals())

    @intrinsic
    def dot_products(typing_context: Any, codes: Any, scales: Any, blocks: Any, first_row: Any, stride: Any) -> Any:
        return types.UniTuple(types.float32, count)(*[types.int64] * 5), generate

    return dot_products


_dot1, _dot2, _dot3, _dot4 = (_dot_products(count) for count in (1, 2, 3, 4))


@njit(cache=True, nogil=True)
def multiply(
    codes: np.ndarray, scales: np.ndarray, global_scales: np.ndarray, spans: np.ndarray, x: np.ndarray, y: np.ndarray
) -> None:
    """As `cpu.fused_multiply`, with `x` interleaved. Each decoded chunk serves up to four rows."""
    _, n_out, blocks = scales.shape
    stride = x.strides[0]
    for span in range(len(spans)):
        expert, start, stop = spans[span, 0], spans[span, 1], spans[span, 2]
        factor = global_scales[expert]
        for row in range(start, stop, 4):
            inputs = np.int64(x.ctypes.data) + row * stride
            for out in range(n_out):
                block = (expert * n_out + out) * blocks
                args = np.int64(codes.ctypes.data) + 8 * block, np.int64(scales.ctypes.data) + block, blocks
                if stop - row == 1:
                    (y[row, out],) = _dot1(*args, inputs, stride)
                elif stop - row == 2:
                    y[row, out], y[row + 1, out] = _dot2(*args, inputs, stride)
                elif stop - row == 3:
                    y[row, out], y[row + 1, out], y[row + 2, out] = _dot3(*args, inputs, stride)
                else:
                    y[row, out], y[row + 1, out], y[row + 2, out], y[row + 3, out] = _dot4(*args, inputs, stride)
        for row in range(start, stop):
            for out in range(n_out):
                y[row, out] = y[row, out] * _CORRECTION * factor
