"""The CPU kernels' inner loops, as LLVM IR: the dot products of a few lines of weights with a few rows.

Numba's own loops would keep neither several sums in registers, nor a decoded weight for a second row.
"""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

MAX_ROWS = 4
I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
REAL = ir.FloatType()
LANES, FLOATS = ir.VectorType(I32, 8), ir.VectorType(REAL, 8)


class Operands(NamedTuple):
    """`y[row, i] += factor * dot(x[row], line first + i)` for `i` below `lines`. Addresses and strides are in bytes."""

    values: ir.Value
    scales: ir.Value
    first: ir.Value
    lines: ir.Value
    n_in: ir.Value
    x: ir.Value
    x_stride: ir.Value
    y: ir.Value
    y_stride: ir.Value
    factor: ir.Value


def vector(element: ir.Type, values: list[Any]) -> ir.Constant:
    return ir.Constant(ir.VectorType(element, len(values)), values)


class Tile(ABC):
    """Emits the loop over the lines, for a fixed number of rows."""

    lines_by_rows: tuple[int, ...]
    """How many lines go together, for 1 to `MAX_ROWS` rows: enough independent sums to hide each one's latency."""
    correction = 1.0  # Undoes any constant factor that decoding leaves in.

    def __init__(self, builder: ir.IRBuilder, operands: Operands, rows: int) -> None:
        self.builder, self.operands = builder, operands
        self.rows = [self.address(operands.x, operands.x_stride, row) for row in range(rows)]
        self.sums = [
            [cgutils.alloca_once(builder, FLOATS) for _ in self.rows] for _ in range(self.lines_by_rows[rows - 1])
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
                b.store(FLOATS(None), total)
            self.add_lines([b.add(given.first, b.select(*pair, last)) for pair in zip(are_real, outs, strict=True)])
            for out, is_real, sums in zip(outs, are_real, self.sums, strict=True):
                with b.if_then(is_real, likely=True):
                    for row, total in enumerate(sums):
                        place = self.address(self.address(given.y, given.y_stride, row), out, 4)
                        self._add_total(b.load(total), factor, b.inttoptr(place, REAL.as_pointer()))

    def _add_total(self, terms: ir.Value, factor: ir.Value, place: ir.Value) -> None:
        b = self.builder
        total = self.call("llvm.vector.reduce.fadd.v8f32", REAL, REAL(-0.0), terms, fastmath=("reassoc",))
        b.store(b.fadd(b.load(place), b.fmul(total, factor)), place)

    def call(self, name: str, returns: ir.Type, *args: ir.Value, **flags: Any) -> ir.Value:
        signature = ir.FunctionType(returns, [arg.type for arg in args])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, signature, name), args, **flags)

    def address(self, base: ir.Value, index: ir.Value, stride: int) -> ir.Value:
        return self.builder.add(base, self.builder.mul(index, I64(stride)))

    def load(self, address: ir.Value, kind: ir.Type) -> ir.Value:
        return self.builder.load(self.builder.inttoptr(address, kind.as_pointer()), align=1)

    def fma(self, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
        return self.call("llvm.fmuladd.v8f32", FLOATS, a, b, c)

    def accumulate(self, total: ir.Value, a: ir.Value, b: ir.Value) -> None:
        self.builder.store(self.fma(a, b, self.builder.load(total)), total)


class Fp32Tile(Tile):
    """For any processor, and lines of any length."""

    lines_by_rows = (8, 4, 3, 3)
    element: ir.Type = REAL
    element_bytes = 4

    def widen(self, weights: ir.Value) -> ir.Value:
        return weights

    def add_lines(self, lines: list[ir.Value]) -> None:
        b, n_in = self.builder, self.operands.n_in
        starts = [self.address(self.operands.values, b.mul(line, n_in), self.element_bytes) for line in lines]

        def add(at: ir.Value, read: Any) -> None:
            weights = [self.widen(read(self.address(start, at, self.element_bytes), self.element)) for start in starts]
            for index, row in enumerate(self.rows):
                inputs = read(self.address(row, at, 4), REAL)
                for weight, sums in zip(weights, self.sums, strict=True):
                    self.accumulate(sums[index], weight, inputs)

        whole = b.and_(n_in, I64(-8))
        with cgutils.for_range_slice(b, I64(0), whole, I64(8)) as (at, _):
            add(at, lambda address, element: self.load(address, ir.VectorType(element, 8)))
        with cgutils.for_range_slice(b, whole, n_in, I64(1)) as (at, _):
            add(at, self._load_one)

    def _load_one(self, address: ir.Value, element: ir.Type) -> ir.Value:
        return self.builder.insert_element(ir.VectorType(element, 8)(None), self.load(address, element), I32(0))


class Bf16Tile(Fp32Tile):
    element, element_bytes = I16, 2

    def widen(self, weights: ir.Value) -> ir.Value:
        b = self.builder
        return b.bitcast(b.shl(b.zext(weights, LANES), vector(I32, [16] * 8)), FLOATS)
