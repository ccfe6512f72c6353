"""The fused kernel's inner loop for AVX2, as LLVM IR: Numba cannot derive a byte shuffle from loops.

A chunk is 64 weights of a row, which is 4 groups, 32 bytes, or 8 lanes of 32 bits. Lane j holds weights 8j to
8j+7, so all of a lane lies in one group and shares a scale. Pass k takes weight 8j+k from every lane, and
`_interleave` puts the activations in that order.

The emitters share the driver's file because Numba's cache notices changes to that file alone.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from policy.kernels.tables import E2M1, NF4

GROUP = 16
CHUNK = 64
_I8, _I16, _I32, _I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
_REAL = ir.FloatType()
_BYTES, _LANES, _FLOATS = ir.VectorType(_I8, 32), ir.VectorType(_I32, 8), ir.VectorType(_REAL, 8)


def is_supported() -> bool:
    """Whether the processor that Numba compiles for has the instructions."""
    _, _, features = cpu_target.target_context.codegen().magic_tuple()
    return {"+avx2", "+fma", "+f16c"} <= set(features.split(","))


def _vector(element: ir.Type, values: list[Any]) -> ir.Constant:
    return ir.Constant(ir.VectorType(element, len(values)), values)


class _RowEmitter(ABC):
    """Emits the dot products of one packed row, which starts at group `first`, with a few rows of activations."""

    correction = 1.0  # Undoes any constant factor that `weights` and `lane_scales` leave in.

    def __init__(
        self, builder: ir.IRBuilder, codes: ir.Value, scales: ir.Value, first: ir.Value, rows: list[ir.Value]
    ) -> None:
        self.builder, self.scales, self.first, self.rows = builder, scales, first, rows
        self.codes = self.address(codes, first, GROUP // 2)
        self.sums = [cgutils.alloca_once_value(builder, ir.Constant(_FLOATS, [0.0] * 8)) for _ in rows]

    @abstractmethod
    def weights(self, codes: ir.Value) -> list[ir.Value]:
        """A chunk's 32 bytes as the unscaled weights of its 8 passes."""

    @abstractmethod
    def lane_scales(self, chunk: ir.Value, groups: int) -> ir.Value:
        """The scale of each lane. Only those of the chunk's first `groups` groups may be read."""

    def add_chunk(self, chunk: ir.Value, groups: int) -> None:
        b = self.builder
        weights = self.weights(self.load_groups(self.address(self.codes, chunk, 32), groups, 8))
        scales = self.lane_scales(chunk, groups)
        partials: list[ir.Value] = []
        for k, weight in enumerate(weights):
            inputs = [self.load(b.add(self.address(row, chunk, 4 * CHUNK), _I64(32 * k)), _FLOATS) for row in self.rows]
            if partials:
                partials = [self.fma(weight, x, partial) for x, partial in zip(inputs, partials, strict=True)]
            else:
                partials = [b.fmul(weight, x) for x in inputs]
        for partial, total in zip(partials, self.sums, strict=True):
            b.store(self.fma(partial, scales, b.load(total)), total)

    def totals(self) -> list[ir.Value]:
        b, reduce = self.builder, "llvm.vector.reduce.fadd.v8f32"
        totals = [self.call(reduce, _REAL, _REAL(-0.0), b.load(total), fastmath=("reassoc",)) for total in self.sums]
        return [b.fmul(total, _REAL(self.correction)) for total in totals]

    def call(self, name: str, returns: ir.Type, *args: ir.Value, **flags: Any) -> ir.Value:
        signature = ir.FunctionType(returns, [arg.type for arg in args])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, signature, name), args, **flags)

    def address(self, base: ir.Value, index: ir.Value, stride: int) -> ir.Value:
        return self.builder.add(base, self.builder.mul(index, _I64(stride)))

    def load(self, address: ir.Value, kind: ir.Type) -> ir.Value:
        return self.builder.load(self.builder.inttoptr(address, kind.as_pointer()), align=1)

    def load_groups(self, address: ir.Value, groups: int, size: int) -> ir.Value:
        """Read `size` bytes for each group, and pad to four groups with zeros: a row may end inside a chunk."""
        kind = ir.VectorType(_I8, groups * size)
        return self.pick(self.load(address, kind), kind(None), [min(i, groups * size) for i in range(4 * size)])

    def pick(self, a: ir.Value, b: ir.Value, indices: list[int]) -> ir.Value:
        return self.builder.shuffle_vector(a, b, _vector(_I32, indices))

    def shuffle_bytes(self, table: ir.Value, indices: ir.Value) -> ir.Value:
        """Each half of `indices` picks from the same half of `table`. A negative index gives 0."""
        return self.call("llvm.x86.avx2.pshuf.b", _BYTES, table, indices)

    def nibbles(self, codes: ir.Value) -> list[ir.Value]:
        """The low nibble of every byte, and the high one."""
        b = self.builder
        shifted = b.bitcast(b.lshr(b.bitcast(codes, _LANES), _vector(_I32, [4] * 8)), _BYTES)
        return [b.and_(part, _vector(_I8, [15] * 32)) for part in (codes, shifted)]

    def fma(self, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
        return self.call("llvm.fma.v8f32", _FLOATS, a, b, c)


class _Nvfp4Emitter(_RowEmitter):
    # Codes are decoded to twice their value, in a lane's top byte. E4M3 bits read as fp16 are 2^8 too small.
    correction = 2.0**-1 * 2.0**-24 * 2.0**8

    def weights(self, codes: ir.Value) -> list[ir.Value]:
        b = self.builder
        doubled = _vector(_I8, [int(2 * value) for value in E2M1] * 2)
        even_and_odd = [self.shuffle_bytes(doubled, nibbles) for nibbles in self.nibbles(codes)]
        passes = []
        for k in range(8):
            to_top_byte = _vector(_I8, [i % 16 - 3 + k // 2 if i % 4 == 3 else -128 for i in range(32)])
            passes.append(b.sitofp(b.bitcast(self.shuffle_bytes(even_and_odd[k % 2], to_top_byte), _LANES), _FLOATS))
        return passes

    def lane_scales(self, chunk: ir.Value, groups: int) -> ir.Value:
        """The reader refuses negative scales, so an E4M3 byte is an fp16 number shifted by 7 bits."""
        b = self.builder
        four = self.load_groups(self.address(b.add(self.scales, self.first), chunk, 4), groups, 1)
        per_lane = self.pick(four, four, [lane // 2 for lane in range(8)])
        halves = b.shl(b.zext(per_lane, ir.VectorType(_I16, 8)), _vector(_I16, [7] * 8))
        return b.fpext(b.bitcast(halves, ir.VectorType(ir.HalfType(), 8)), _FLOATS)


class _Nf4Emitter(_RowEmitter):
    def weights(self, codes: ir.Value) -> list[ir.Value]:
        """Looks up each of a weight's four bytes in a table of its own, and zips the bytes together."""
        tables = [_vector(_I8, column.tolist() * 2) for column in NF4.view(np.int8).reshape(16, 4).T]
        # Zipping sends four neighbouring bytes to four lanes, so each half is first transposed as 4 x 4.
        transposed = self.shuffle_bytes(codes, _vector(_I8, [4 * (i % 4) + i % 16 // 4 for i in range(32)]))
        odd_and_even = []
        for nibbles in self.nibbles(transposed):
            planes = [self.shuffle_bytes(table, nibbles) for table in tables]
            halves = zip(self.zip(planes[0], planes[1], _I8), self.zip(planes[2], planes[3], _I8), strict=True)
            odd_and_even.append([words for low, high in halves for words in self.zip(low, high, _I16)])
        return [self.builder.bitcast(odd_and_even[1 - k % 2][k // 2], _FLOATS) for k in range(8)]

    def zip(self, a: ir.Value, b: ir.Value, element: ir.IntType) -> list[ir.Value]:
        """Alternate the elements of `a` and `b` within each half, as punpckl and punpckh do."""
        n = 256 // element.width
        a, b = (self.builder.bitcast(vector, ir.VectorType(element, n)) for vector in (a, b))
        low = [half + i + side for half in (0, n // 2) for i in range(n // 4) for side in (0, n)]
        return [self.pick(a, b, [index + offset for index in low]) for offset in (0, n // 4)]

    def lane_scales(self, chunk: ir.Value, groups: int) -> ir.Value:
        """A row may start inside a block. A chunk then ends in the block after the one that it starts in."""
        b = self.builder
        ends = []
        for group in (0, groups - 1):
            block = b.add(b.lshr(b.add(self.first, _I64(group)), _I64(2)), chunk)
            ends.append(self.broadcast(self.load(self.address(self.scales, block, 4), _REAL)))
        skipped = self.broadcast(b.trunc(b.and_(self.first, _I64(3)), _I32))
        return b.select(b.icmp_signed("<", skipped, _vector(_I32, [4 - lane // 2 for lane in range(8)])), *ends)

    def broadcast(self, value: ir.Value) -> ir.Value:
        one = self.builder.insert_element(ir.VectorType(value.type, 1)(None), value, _I32(0))
        return self.pick(one, one, [0] * 8)


def _dot_products(count: int) -> Callable[..., tuple[float, ...]]:
    """An intrinsic for `count` rows of activations, `stride` bytes apart. It takes addresses."""

    @intrinsic
    def dot_products(
        typing_context: Any, scale_type: Any, codes: Any, scales: Any, first: Any, groups: Any, x: Any, stride: Any
    ) -> Any:
        return types.UniTuple(types.float32, count)(scale_type, *[types.int64] * 6), generate

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: list[ir.Value]) -> ir.Value:
        _, codes, scales, first, groups, x, stride = args
        rows = [builder.add(x, builder.mul(stride, _I64(row))) for row in range(count)]
        is_nf4 = signature.args[0].dtype == types.float32
        emitter = (_Nf4Emitter if is_nf4 else _Nvfp4Emitter)(builder, codes, scales, first, rows)
        chunks = builder.lshr(groups, _I64(2))
        with cgutils.for_range(builder, chunks) as loop:
            emitter.add_chunk(loop.index, 4)
        for left in (1, 2, 3):
            with builder.if_then(builder.icmp_signed("==", builder.and_(groups, _I64(3)), _I64(left))):
                emitter.add_chunk(chunks, left)
        return context.make_tuple(builder, signature.return_type, emitter.totals())

    return dot_products


_dot1, _dot2, _dot3, _dot4 = (_dot_products(count) for count in (1, 2, 3, 4))


@njit(cache=True, nogil=True)
def _interleave(rows: np.ndarray, out: np.ndarray) -> None:
    """Copy `rows` to the top of `out`, transposing each chunk as 8 x 8."""
    for row in range(len(rows)):
        for i in range(rows.shape[1]):
            out[row, np.uint64(i & -CHUNK | (i & 7) << 3 | i >> 3 & 7)] = rows[row, i]


@njit(cache=True, nogil=True)
def multiply(
    codes: np.ndarray, scales: np.ndarray, global_scales: np.ndarray, spans: np.ndarray, x: np.ndarray, y: np.ndarray
) -> None:
    """As `cpu.fused_multiply`. Each decoded chunk serves up to four rows."""
    n_out, groups = y.shape[1], x.shape[1] // GROUP
    inputs = np.zeros((4, -(-x.shape[1] // CHUNK) * CHUNK), np.float32)  # The padding stays zero.
    weights = scales.dtype, np.int64(codes.ctypes.data), np.int64(scales.ctypes.data)
    for span in range(len(spans)):
        expert, start, stop = spans[span, 0], spans[span, 1], spans[span, 2]
        for row in range(start, stop, 4):
            _interleave(x[row : min(row + 4, stop)], inputs)
            activations = np.int64(inputs.ctypes.data), inputs.strides[0]
            for out in range(n_out):
                args = (*weights, (expert * n_out + out) * groups, groups, *activations)
                if stop - row == 1:
                    (y[row, out],) = _dot1(*args)
                elif stop - row == 2:
                    y[row, out], y[row + 1, out] = _dot2(*args)
                elif stop - row == 3:
                    y[row, out], y[row + 1, out], y[row + 2, out] = _dot3(*args)
                else:
                    y[row, out], y[row + 1, out], y[row + 2, out], y[row + 3, out] = _dot4(*args)
        for row in range(start, stop):
            for out in range(n_out):
                y[row, out] *= global_scales[expert]
