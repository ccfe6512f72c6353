"""Decoding 4-bit weights to fp32, a group at a time. It rounds as the portable decoding does."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import carray, njit, types
from numba.core import cgutils
from numba.extending import intrinsic

from nibble.policy.kernels.cpu import avx2, avx512, jobs
from nibble.policy.kernels.cpu.avx2 import GROUP
from nibble.policy.kernels.cpu.jobs import ANY, floats, pointer
from nibble.policy.kernels.cpu.tiles import I32, I64, REAL, vector
from nibble.policy.kernels.tables import E2M1, E2M1_PAIRS, E4M3, E8M0, INT4, INT4_PAIRS, NF4, NF4_PAIRS

_RUN = 64  # Groups that are looked up and then scaled while they are still in the first-level cache.


@njit
def decode(weights: Any, expert: int, first: int, out: np.ndarray) -> None:
    """Fill `out` with the 4-bit weights from group `first` on."""
    kind, scales, shift = weights.kind, weights.scales, weights.scale_shift
    table = NF4_PAIRS if kind == jobs.NF4 else INT4_PAIRS if kind >= jobs.INT4_BF16 else E2M1_PAIRS
    codes, global_scale = carray(pointer(weights.values), ANY, np.uint8), global_scale_of(weights, expert)
    for done in range(0, len(out) // GROUP, _RUN):
        start = first + done
        source, values = codes[8 * start :], out[GROUP * done : GROUP * (done + _RUN)]
        pairs = carray(pointer(np.int64(values.ctypes.data)), len(values) // 2, np.int64)
        for i in range(len(pairs)):
            pairs[i] = table[source[i]]
        for group in range(len(values) // GROUP):
            scale = _scale(kind, scales, (start + group) >> shift) * global_scale
            for i in range(GROUP):
                values[np.uint64(GROUP * group + i)] *= scale  # Unsigned, or Numba's wrap-around stops vectorizing.


@njit
def decode_with_vectors(weights: Any, expert: int, first: int, out: np.ndarray) -> None:
    kind, scales, shift = weights.kind, weights.scales, weights.scale_shift
    codes, target, global_scale = (
        weights.values + 8 * first,
        np.int64(out.ctypes.data),
        global_scale_of(weights, expert),
    )
    for group in range(len(out) // GROUP):
        scale = _scale(kind, scales, (first + group) >> shift) * global_scale
        _decode_group(kind, codes + 8 * group, scale, target + 4 * GROUP * group)


@njit
def global_scale_of(weights: Any, expert: int) -> np.float32:
    return floats(weights.global_scales)[expert] if weights.global_scales else np.float32(1)


@njit(forceinline=True)
def _scale(kind: int, address: int, index: int) -> np.float32:
    at = np.uint64(index)
    if kind == jobs.NVFP4:
        return E4M3[carray(pointer(address), ANY, np.uint8)[at]]
    if kind == jobs.MXFP4:
        return E8M0[carray(pointer(address), ANY, np.uint8)[at]]
    if kind == jobs.INT4_BF16:
        return np.uint32(carray(pointer(address), ANY, np.uint16)[at] << 16).view(np.float32)
    if kind == jobs.INT4_FP16:  # Numba has no fp16. With its sign and magnitude in their places, it is 2^112 too small.
        bits = np.int32(carray(pointer(address), ANY, np.int16)[at])
        return np.uint32(bits << 13 & 0x8FFFE000).view(np.float32) * np.float32(2.0**112)
    return carray(pointer(address), ANY, np.float32)[at]


@intrinsic
def _decode_group(typing_context: Any, kind: Any, codes: Any, scale: Any, out: Any) -> Any:
    """From the 8 bytes at address `codes` to the 16 numbers at address `out`. Without vectors it does nothing."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        if not avx2.is_supported():
            return
        with builder.if_else(builder.icmp_signed(">=", args[0], I64(jobs.INT4_BF16))) as (int4, others):
            with int4:
                _emit(builder, INT4, 0, *args[1:])
            with others, builder.if_else(builder.icmp_signed("==", args[0], I64(jobs.NF4))) as (nf4, e2m1):
                with nf4:
                    _emit(builder, NF4, 1, *args[1:])
                with e2m1:
                    _emit(builder, E2M1, 0, *args[1:])

    return types.void(types.int64, types.int64, types.float32, types.int64), generate


def _emit(
    b: ir.IRBuilder, table: np.ndarray, first_nibble: int, codes: ir.Value, scale: ir.Value, out: ir.Value
) -> None:
    width = 16 if avx512.is_supported() else 8
    reals, words = ir.VectorType(REAL, width), ir.VectorType(I32, 2)
    both = b.load(b.inttoptr(codes, words.as_pointer()), align=1)
    scales = b.shuffle_vector(one := b.insert_element(reals(None), scale, I32(0)), one, vector(I32, [0] * width))
    for first in range(0, GROUP, width):
        places = range(first, first + width)
        lanes = b.shuffle_vector(both, both, vector(I32, [place // 8 for place in places]))
        indices = b.lshr(lanes, vector(I32, [4 * (place % 8 ^ first_nibble) for place in places]))
        target = b.inttoptr(b.add(out, I64(4 * first)), reals.as_pointer())
        b.store(b.fmul(_look_up(b, table, indices), scales), target, align=1)


def _look_up(b: ir.IRBuilder, table: np.ndarray, indices: ir.Value) -> ir.Value:
    """By each lane's low 4 bits. AVX2 reads only 3, so the fourth chooses between the table's halves."""
    width = indices.type.count
    reals = ir.VectorType(REAL, width)
    name = "llvm.x86.avx512.permvar.sf.512" if width == 16 else "llvm.x86.avx2.permps"
    permute = cgutils.get_or_insert_function(b.module, ir.FunctionType(reals, [reals, indices.type]), name)
    parts = [b.call(permute, [vector(REAL, part.tolist()), indices]) for part in table.reshape(-1, width)]
    is_high = b.icmp_signed("<", b.shl(indices, vector(I32, [28] * width)), indices.type(None))
    return parts[0] if width == 16 else b.select(is_high, parts[1], parts[0])
