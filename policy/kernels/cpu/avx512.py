"""The inner loops on AVX-512, where one instruction looks up 16 weights. The chunks are those of `avx2`."""

import numpy as np
from llvmlite import ir

from nibble.policy.kernels.cpu import avx2, jobs, tiles
from nibble.policy.kernels.cpu.tiles import I32, LANES, REAL, vector
from nibble.policy.kernels.tables import NF4


def is_supported() -> bool:
    return avx2.is_supported() and "+avx512f" in tiles.features()


class _LookupTile(avx2.PackedTile):
    width, lines_by_rows = 16, (2, 2, 2, 2)
    table: np.ndarray
    correction = 1.0
    first_nibble = 0  # 0 where a byte's low nibble is the earlier weight, else 1.

    def weights(self, codes: ir.Value) -> list[ir.Value]:
        """A vector has two passes. The lookup reads only the low 4 bits of a lane."""
        lanes, table = self.builder.bitcast(codes, LANES), vector(REAL, self.table.tolist())
        twice = self.pick(lanes, lanes, [*range(8)] * 2)
        shifts = ([4 * ((k + lane // 8) ^ self.first_nibble) for lane in range(16)] for k in range(0, 8, 2))
        indices = (self.builder.lshr(twice, vector(I32, shift)) for shift in shifts)
        return [self.call("llvm.x86.avx512.permvar.sf.512", self.floats, table, index) for index in indices]


class Nvfp4Tile(_LookupTile, avx2.Nvfp4Tile):
    correction = 2.0**8


class Nf4Tile(_LookupTile, avx2.Nf4Tile):
    table, first_nibble = NF4, 1


class Mxfp4Tile(_LookupTile, avx2.Mxfp4Tile):
    pass


class Int4Bf16Tile(_LookupTile, avx2.Int4Bf16Tile):
    pass


class Int4Fp16Tile(_LookupTile, avx2.Int4Fp16Tile):
    pass


class Int4Fp32Tile(_LookupTile, avx2.Int4Fp32Tile):
    pass


class Fp32Tile(tiles.Fp32Tile):
    width, lines_by_rows = 16, (8, 6, 4, 4)


class Bf16Tile(Fp32Tile, tiles.Bf16Tile):
    pass


TILES: dict[int, type[tiles.Tile]] = {
    jobs.FP32: Fp32Tile,
    jobs.BF16: Bf16Tile,
    jobs.NVFP4: Nvfp4Tile,
    jobs.NF4: Nf4Tile,
    jobs.MXFP4: Mxfp4Tile,
    jobs.INT4_BF16: Int4Bf16Tile,
    jobs.INT4_FP16: Int4Fp16Tile,
    jobs.INT4_FP32: Int4Fp32Tile,
}
