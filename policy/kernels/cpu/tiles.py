"""The CPU kernels' inner loops, as LLVM IR: the dot products of a few lines of weights with a few rows.

Numba's own loops would keep neither several sums in registers, nor a decoded weight for a second row.
"""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils
from numba.core.registry import cpu_target

MAX_ROWS = 4
I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
REAL = ir.FloatType()
LANES = ir.VectorType(I32, 8)


class Operands(NamedTuple):
    """`y[row, i] += factor * dot(x[row], line first + i)` for `i` below `lines`. Addresses and strides are in bytes."""

    values: ir.Value
    scales: ir.Value
    scale_shift: ir.Value
    first: ir.Value
    lines: ir.Value
    n_in: ir.Value
    x: ir.Value
    x_stride: ir.Value
    y: ir.Value
    y_stride: ir.Value
    factor: ir.Value


def features() -> set[str]:
    """Of the processor that Numba compiles for."""
    return set(cpu_target.target_context.codegen().magic_tuple()[2].split(","))


def vector(element: ir.Type, values: list[Any]) -> ir.Constant:
    return ir.Constant(ir.VectorType(element, len(values)), values)


class Tile(ABC):
    """Emits the loop over the lines, for a fixed number of rows."""

    lines_by_rows: tuple[int, ...]
    """How many lines go together, for 1 to `MAX_ROWS` rows: enough independent sums to hide each one's latency."""
    width = 8  # Of a vector, in fp32 numbers.
    prefetch_bytes = 4096
    correction = 1.0  # Undoes any constant factor that decoding leaves in.

    def __init__(self, builder: ir.IRBuilder, operands: Operands, rows: int) -> None:
        self.builder, self.operands, self.floats = builder, operands, ir.VectorType(REAL, self.width)
        self.rows = [self.address(operands.x, operands.x_stride, row) for row in range(rows)]
        self.sums = [
            [cgutils.alloca_once(builder, self.floats) for _ in self.rows] for _ in range(self.lines_by_rows[rows - 1])
        ]

    @abstractmethod
    def add_lines(self, lines: list[ir.Value]) -> None:
        """Add to `sums[line][row]` terms whose total is that dot product."""

    def emit(self) -> None:
        b, given = self.builder, self.operands
        factor, last = b.fmul(given.factor, REAL(self.correction)), b.sub(given.lines, I64(1))
        with cgutils.for_range_slice(b, I64(0), given.lines, I64(len(self.sums))) as (top, _):
            outs = [b.add(top, I64(line)) for line in range(len(self.sums))]
            are_real = [b.icmp_signed("<=", out, last) for out in outs]  # The others repeat the last line.
            for total in (total for sums in self.sums for total in sums):
                b.store(self.floats(None), total)
            self.add_lines([b.add(given.first, b.select(*pair, last)) for pair in zip(are_real, outs, strict=True)])
            for out, is_real, sums in zip(outs, are_real, self.sums, strict=True):
                with b.if_then(is_real, likely=True):
                    for row, total in enumerate(sums):
                        place = self.address(self.address(given.y, given.y_stride, row), out, 4)
                        self._add_total(b.load(total), factor, b.inttoptr(place, REAL.as_pointer()))

    def _add_total(self, terms: ir.Value, factor: ir.Value, place: ir.Value) -> None:
        b = self.builder
        total = self.call(f"llvm.vector.reduce.fadd.v{self.width}f32", REAL, REAL(-0.0), terms, fastmath=("reassoc",))
        b.store(b.fadd(b.load(place), b.fmul(total, factor)), place)

    def call(self, name: str, returns: ir.Type, *args: ir.Value, **flags: Any) -> ir.Value:
        signature = ir.FunctionType(returns, [arg.type for arg in args])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, signature, name), args, **flags)

    def address(self, base: ir.Value, index: ir.Value, stride: int) -> ir.Value:
        return self.builder.add(base, self.builder.mul(index, I64(stride)))

    def load(self, address: ir.Value, kind: ir.Type) -> ir.Value:
        return self.builder.load(self.builder.inttoptr(address, kind.as_pointer()), align=1)

    def prefetch(self, address: ir.Value) -> None:
        """Of what lies further on, as a processor's own prefetcher stops at each page. It cannot fault."""
        ahead = self.builder.inttoptr(self.builder.add(address, I64(self.prefetch_bytes)), I8.as_pointer())
        self.call("llvm.prefetch.p0", ir.VoidType(), ahead, I32(0), I32(2), I32(1))  # To read, into L2, as data.

    def load_padded(self, address: ir.Value, element: ir.Type, count: int, length: int) -> ir.Value:
        """Only `count` elements are read. Zeros follow them."""
        kind = ir.VectorType(element, count)
        return self.pick(self.load(address, kind), kind(None), [min(i, count) for i in range(length)])

    def pick(self, a: ir.Value, b: ir.Value, indices: list[int]) -> ir.Value:
        return self.builder.shuffle_vector(a, b, vector(I32, indices))

    def broadcast(self, value: ir.Value) -> ir.Value:
        one = self.builder.insert_element(ir.VectorType(value.type, 1)(None), value, I32(0))
        return self.pick(one, one, [0] * self.width)

    def from_bf16(self, bits: ir.Value) -> ir.Value:
        words = self.builder.zext(bits, ir.VectorType(I32, self.width))
        return self.builder.bitcast(self.builder.shl(words, vector(I32, [16] * self.width)), self.floats)

    def from_fp16(self, bits: ir.Value) -> ir.Value:
        return self.builder.fpext(self.builder.bitcast(bits, ir.VectorType(ir.HalfType(), self.width)), self.floats)

    def fma(self, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
        return self.call(f"llvm.fmuladd.v{self.width}f32", self.floats, a, b, c)

    def accumulate(self, total: ir.Value, a: ir.Value, b: ir.Value) -> None:
        self.builder.store(self.fma(a, b, self.builder.load(total)), total)


class Fp32Tile(Tile):
    """For any processor, and lines of any length."""

    lines_by_rows: tuple[int, ...] = (8, 4, 3, 3)
    element: ir.Type = REAL
    element_bytes = 4
    prefetch_bytes = 16384

    def widen(self, weights: ir.Value) -> ir.Value:
        return weights

    def add_lines(self, lines: list[ir.Value]) -> None:
        b, n_in = self.builder, self.operands.n_in
        starts = [self.address(self.operands.values, b.mul(line, n_in), self.element_bytes) for line in lines]
        done = I64(0)
        for step in sorted({self.width, 8, 1}, reverse=True):
            with cgutils.for_range_slice(b, done, done := b.and_(n_in, I64(-step)), I64(step)) as (at, _):
                places = [self.address(start, at, self.element_bytes) for start in starts]
                for place in places if step == self.width else ():
                    self.prefetch(place)
                weights = [self.widen(self.load_padded(place, self.element, step, self.width)) for place in places]
                for index, row in enumerate(self.rows):
                    inputs = self.load_padded(self.address(row, at, 4), REAL, step, self.width)
                    for weight, sums in zip(weights, self.sums, strict=True):
                        self.accumulate(sums[index], weight, inputs)


class Bf16Tile(Fp32Tile):
    element, element_bytes = I16, 2

    def widen(self, weights: ir.Value) -> ir.Value:
        return self.from_bf16(weights)
