"""The inner loops for 4-bit weights on AVX2, which decode with byte shuffles.

A chunk is 64 weights of a line, which is 4 groups, 32 bytes, or 8 lanes of 32 bits. Lane j holds weights 8j to
8j+7, so all of a lane lies in one group and shares a scale. Pass k takes weight 8j+k from every lane, and
`interleaved` puts the activations in that order.
"""

from abc import abstractmethod

import numpy as np
from llvmlite import ir
from numba import njit
from numba.core import cgutils

from nibble.policy.kernels.cpu import jobs
from nibble.policy.kernels.cpu.tiles import I8, I16, I32, I64, LANES, REAL, Tile, features, vector
from nibble.policy.kernels.tables import E2M1, INT4, NF4

GROUP = 16
CHUNK = 64
_BYTES = ir.VectorType(I8, 32)


def is_supported() -> bool:
    return {"+avx2", "+fma", "+f16c"} <= features()


@njit
def interleaved(rows: np.ndarray) -> np.ndarray:
    """Padded with zeros to whole chunks, each of which is transposed as 8 x 8."""
    width = -(-rows.shape[1] // CHUNK) * CHUNK
    room = np.zeros(len(rows) * width + 16, np.float32)
    start = -np.int64(room.ctypes.data) % 64 // 4  # A load that straddles two cache lines costs double.
    result = room[start : start + len(rows) * width].reshape(len(rows), width)
    for row in range(len(rows)):
        for i in range(rows.shape[1]):
            result[row, np.uint64(i & -CHUNK | (i & 7) << 3 | i >> 3 & 7)] = rows[row, i]
    return result


class PackedTile(Tile):
    """Its rows are `interleaved`, and its lines are whole groups."""

    lines_by_rows: tuple[int, ...] = (1, 1, 1, 1)  # Decoding one line takes all the registers.
    tails: tuple[int, ...] = (1, 2, 3)  # How many groups a line may have after its last whole chunk.

    @abstractmethod
    def weights(self, codes: ir.Value) -> list[ir.Value]:
        """A chunk's 32 bytes as the unscaled weights of its 8 passes, in order."""

    @abstractmethod
    def lane_scales(self, first: ir.Value, chunk: ir.Value, groups: int) -> ir.Value:
        """Of a line that starts at group `first`. Only those of the chunk's first `groups` groups may be read."""

    def add_lines(self, lines: list[ir.Value]) -> None:
        b = self.builder
        groups, chunks = (b.lshr(self.operands.n_in, I64(bits)) for bits in (4, 6))
        firsts = [b.mul(line, groups) for line in lines]
        with cgutils.for_range(b, chunks) as loop:
            self.add_chunk(firsts, loop.index, 4)
        for left in self.tails:
            with b.if_then(b.icmp_signed("==", b.and_(groups, I64(3)), I64(left))):
                self.add_chunk(firsts, chunks, left)

    def add_chunk(self, firsts: list[ir.Value], chunk: ir.Value, groups: int) -> None:
        b = self.builder
        for first, sums in zip(firsts, self.sums, strict=True):
            codes = self.address(self.address(self.operands.values, first, GROUP // 2), chunk, 32)
            self.prefetch(codes)
            weights, scales = self.weights(self.load_groups(codes, groups, 8)), self.lane_scales(first, chunk, groups)
            partials: list[ir.Value] = []
            for k, weight in enumerate(weights):
                places = [b.add(self.address(row, chunk, 4 * CHUNK), I64(4 * self.width * k)) for row in self.rows]
                inputs = [self.load(place, self.floats) for place in places]
                if partials:
                    partials = [self.fma(weight, x, partial) for x, partial in zip(inputs, partials, strict=True)]
                else:
                    partials = [b.fmul(weight, x) for x in inputs]
            for partial, total in zip(partials, sums, strict=True):
                self.accumulate(total, partial, scales)

    def load_groups(self, address: ir.Value, groups: int, size: int) -> ir.Value:
        """Read `size` bytes for each group, and pad to four groups with zeros: a line may end inside a chunk."""
        return self.load_padded(address, I8, groups * size, 4 * size)

    @property
    def lane_groups(self) -> list[int]:
        """Which of a chunk's groups each lane of a vector lies in."""
        return [lane % 8 // 2 for lane in range(self.width)]

    @property
    def lane_halves(self) -> list[int]:
        return [group // 2 for group in self.lane_groups]

    def shuffle_bytes(self, table: ir.Value, indices: ir.Value) -> ir.Value:
        """Each half of `indices` picks from the same half of `table`. A negative index gives 0."""
        return self.call("llvm.x86.avx2.pshuf.b", _BYTES, table, indices)

    def nibbles(self, codes: ir.Value) -> list[ir.Value]:
        """The low nibble of every byte, and the high one."""
        b = self.builder
        shifted = b.bitcast(b.lshr(b.bitcast(codes, LANES), vector(I32, [4] * 8)), _BYTES)
        return [b.and_(part, vector(I8, [15] * 32)) for part in (codes, shifted)]


class _ByteTile(PackedTile):
    """For codes that are stored low nibble first. Each is decoded to twice its value, in a lane's top byte."""

    table: np.ndarray
    correction = 2.0**-1 * 2.0**-24

    def weights(self, codes: ir.Value) -> list[ir.Value]:
        b = self.builder
        doubled = vector(I8, [int(2 * value) for value in self.table] * 2)
        even_and_odd = [self.shuffle_bytes(doubled, nibbles) for nibbles in self.nibbles(codes)]
        passes = []
        for k in range(8):
            to_top_byte = vector(I8, [i % 16 - 3 + k // 2 if i % 4 == 3 else -128 for i in range(32)])
            passes.append(b.sitofp(b.bitcast(self.shuffle_bytes(even_and_odd[k % 2], to_top_byte), LANES), self.floats))
        return passes


class Nvfp4Tile(_ByteTile):
    table, correction = E2M1, _ByteTile.correction * 2.0**8  # E4M3 bits read as fp16 are 2^8 too small.

    def lane_scales(self, first: ir.Value, chunk: ir.Value, groups: int) -> ir.Value:
        """The reader refuses negative scales, so an E4M3 byte is an fp16 number shifted by 7 bits."""
        b = self.builder
        four = self.load_groups(self.address(b.add(self.operands.scales, first), chunk, 4), groups, 1)
        per_lane = self.pick(four, four, self.lane_groups)
        halves = b.shl(b.zext(per_lane, ir.VectorType(I16, self.width)), vector(I16, [7] * self.width))
        return self.from_fp16(halves)


class Mxfp4Tile(_ByteTile):
    table, tails = E2M1, (2,)

    def lane_scales(self, first: ir.Value, chunk: ir.Value, groups: int) -> ir.Value:
        """An E8M0 byte is the exponent of an fp32 number. The least, 2^-127, is read as 0."""
        b = self.builder
        start = b.add(self.operands.scales, b.lshr(first, I64(1)))
        two = self.load_padded(self.address(start, chunk, 2), I8, groups // 2, 2)
        exponents = b.zext(self.pick(two, two, self.lane_halves), ir.VectorType(I32, self.width))
        return b.bitcast(b.shl(exponents, vector(I32, [23] * self.width)), self.floats)


class Int4Fp32Tile(_ByteTile):
    table, tails = INT4, (2,)
    element: ir.Type = REAL
    element_bytes = 4

    def lane_scales(self, first: ir.Value, chunk: ir.Value, groups: int) -> ir.Value:
        """The halves of a chunk have a scale each, or the same one where it serves 64 weights or more."""
        b, given, start = self.builder, self.operands, self.address(first, chunk, 4)
        indices = (b.lshr(b.add(start, I64(group)), given.scale_shift) for group in (0, groups - 2))
        return self.spread(
            *(self.load(self.address(given.scales, i, self.element_bytes), self.element) for i in indices)
        )

    def spread(self, low: ir.Value, high: ir.Value) -> ir.Value:
        lanes = [half * self.width + lane for lane, half in enumerate(self.lane_halves)]
        return self.pick(self.broadcast(low), self.broadcast(high), lanes)


class Int4Bf16Tile(Int4Fp32Tile):
    element, element_bytes = I16, 2
    widen = Tile.from_bf16

    def spread(self, low: ir.Value, high: ir.Value) -> ir.Value:
        """As one word. Given two 16-bit numbers, LLVM fills the lanes one by one, which adds a third to the time."""
        b = self.builder
        word = b.or_(b.zext(low, I32), b.shl(b.zext(high, I32), I32(16)))
        pairs = b.bitcast(self.broadcast(word), ir.VectorType(I16, 2 * self.width))
        return self.widen(self.pick(pairs, pairs, self.lane_halves))


class Int4Fp16Tile(Int4Bf16Tile):
    widen = Tile.from_fp16


class Nf4Tile(PackedTile):
    def weights(self, codes: ir.Value) -> list[ir.Value]:
        """Looks up each of a weight's four bytes in a table of its own, and zips the bytes together."""
        tables = [vector(I8, column.tolist() * 2) for column in NF4.view(np.int8).reshape(16, 4).T]
        # Zipping sends four neighbouring bytes to four lanes, so each half is first transposed as 4 x 4.
        transposed = self.shuffle_bytes(codes, vector(I8, [4 * (i % 4) + i % 16 // 4 for i in range(32)]))
        odd_and_even = []
        for nibbles in self.nibbles(transposed):
            planes = [self.shuffle_bytes(table, nibbles) for table in tables]
            halves = zip(self.zip(planes[0], planes[1], I8), self.zip(planes[2], planes[3], I8), strict=True)
            odd_and_even.append([words for low, high in halves for words in self.zip(low, high, I16)])
        return [self.builder.bitcast(odd_and_even[1 - k % 2][k // 2], self.floats) for k in range(8)]

    def zip(self, a: ir.Value, b: ir.Value, element: ir.IntType) -> list[ir.Value]:
        """Alternate the elements of `a` and `b` within each half, as punpckl and punpckh do."""
        n = 256 // element.width
        a, b = (self.builder.bitcast(vector, ir.VectorType(element, n)) for vector in (a, b))
        low = [half + i + side for half in (0, n // 2) for i in range(n // 4) for side in (0, n)]
        return [self.pick(a, b, [index + offset for index in low]) for offset in (0, n // 4)]

    def lane_scales(self, first: ir.Value, chunk: ir.Value, groups: int) -> ir.Value:
        """A line may start inside a block. A chunk then ends in the block after the one that it starts in."""
        b = self.builder
        ends = []
        for group in (0, groups - 1):
            block = b.add(b.lshr(b.add(first, I64(group)), I64(2)), chunk)
            ends.append(self.broadcast(self.load(self.address(self.operands.scales, block, 4), REAL)))
        skipped = self.broadcast(b.trunc(b.and_(first, I64(3)), I32))
        return b.select(b.icmp_signed("<", skipped, vector(I32, [4 - group for group in self.lane_groups])), *ends)


TILES: dict[int, type[Tile]] = {
    jobs.NVFP4: Nvfp4Tile,
    jobs.NF4: Nf4Tile,
    jobs.MXFP4: Mxfp4Tile,
    jobs.INT4_BF16: Int4Bf16Tile,
    jobs.INT4_FP16: Int4Fp16Tile,
    jobs.INT4_FP32: Int4Fp32Tile,
}
