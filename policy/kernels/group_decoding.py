"""Decoding one group of 4-bit weights to fp32, on AVX2 or AVX-512. It rounds as the portable decoding does."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from policy.kernels import avx2, avx512
from policy.kernels.tables import E2M1, NF4
from policy.kernels.tiles import I32, I64, REAL, vector


@intrinsic
def decode_group(typing_context: Any, is_nf4: Any, codes: Any, scale: Any, out: Any) -> Any:
    """From the 8 bytes at address `codes` to the 16 numbers at address `out`. Without vectors it does nothing."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        if avx2.is_supported():
            with builder.if_else(args[0]) as (nf4, nvfp4):
                with nf4:
                    _emit(builder, NF4, 1, *args[1:])
                with nvfp4:
                    _emit(builder, E2M1, 0, *args[1:])

    return types.void(types.boolean, types.int64, types.float32, types.int64), generate


def _emit(
    b: ir.IRBuilder, table: np.ndarray, first_nibble: int, codes: ir.Value, scale: ir.Value, out: ir.Value
) -> None:
    width = 16 if avx512.is_supported() else 8
    floats, words = ir.VectorType(REAL, width), ir.VectorType(I32, 2)
    both = b.load(b.inttoptr(codes, words.as_pointer()), align=1)
    scales = b.shuffle_vector(one := b.insert_element(floats(None), scale, I32(0)), one, vector(I32, [0] * width))
    for first in range(0, avx2.GROUP, width):
        places = range(first, first + width)
        lanes = b.shuffle_vector(both, both, vector(I32, [place // 8 for place in places]))
        indices = b.lshr(lanes, vector(I32, [4 * (place % 8 ^ first_nibble) for place in places]))
        target = b.inttoptr(b.add(out, I64(4 * first)), floats.as_pointer())
        b.store(b.fmul(_look_up(b, table, indices), scales), target, align=1)


def _look_up(b: ir.IRBuilder, table: np.ndarray, indices: ir.Value) -> ir.Value:
    """By each lane's low 4 bits. AVX2 reads only 3, so the fourth chooses between the table's halves."""
    width = indices.type.count
    floats = ir.VectorType(REAL, width)
    name = "llvm.x86.avx512.permvar.sf.512" if width == 16 else "llvm.x86.avx2.permps"
    permute = cgutils.get_or_insert_function(b.module, ir.FunctionType(floats, [floats, indices.type]), name)
    parts = [b.call(permute, [vector(REAL, part.tolist()), indices]) for part in table.reshape(-1, width)]
    is_high = b.icmp_signed("<", b.shl(indices, vector(I32, [28] * width)), indices.type(None))
    return parts[0] if width == 16 else b.select(is_high, parts[1], parts[0])
