"""What Python hands to the compiled kernels, and how those read an address.

A job is a `JOB` record followed by `MATRICES` records, three for each projection: its weights, its A and its B.
"""

from typing import Any

import numpy as np
from numba import carray, njit, types
from numba.extending import intrinsic

DECODE, MULTIPLY, RUN_EXPERTS = range(3)
# Kinds of weights. Those from NVFP4 on have 4 bits, and INT4 has a kind for each type of scale.
ABSENT, FP32, BF16, NVFP4, NF4, MXFP4, INT4_BF16, INT4_FP16, INT4_FP32 = range(9)
_FIELDS = "task", "has_vectors", "x", "y", "spans", "pairs", "weights", "top_k", "span_count", "taken"
JOB = np.dtype([(name, np.int64) for name in _FIELDS])
_INTEGERS = "kind", "experts", "n_out", "n_in", "values", "scales", "global_scales", "scale_shift"
MATRICES = np.dtype([*((name, np.int64) for name in _INTEGERS), ("factor", np.float64)])
F32 = np.float32
ANY = 2**40  # The length of an array whose end is not known here.


@intrinsic
def pointer(typing_context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(types.voidptr))

    return types.voidptr(types.int64), generate


@njit
def floats(address: int) -> np.ndarray:
    return carray(pointer(address), ANY, np.float32)


@njit
def integers(address: int) -> np.ndarray:
    return carray(pointer(address), ANY, np.int64)


@intrinsic
def take_next(typing_context: Any, address: Any) -> Any:
    """The count at that address, which goes up by one. Threads share out uneven tasks with it."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        integer = context.get_value_type(types.int64)
        return builder.atomic_rmw("add", builder.inttoptr(args[0], integer.as_pointer()), integer(1), "monotonic")

    return types.int64(types.int64), generate


@njit(forceinline=True, fastmath=False, error_model="numpy")
def exp(x: np.float32) -> np.float32:
    """Within 3e-7 of it from -87 to 88, and constant outside. Unlike the C library's, a loop over it is vectorized."""
    within = F32(-87) if x < F32(-87) else F32(88) if x > F32(88) else x  # NaN stays NaN.
    twos = np.floor((within if within == within else F32(0)) * F32(1.4426950408889634) + F32(0.5))
    rest = within - twos * F32(0.693359375) + twos * F32(2.1219444e-4)  # ln 2, in two parts.
    series = F32(1 / 24) + rest * (F32(1 / 120) + rest * (F32(1 / 720) + rest * F32(1 / 5040)))
    series = F32(1) + rest * (F32(1) + rest * (F32(1 / 2) + rest * (F32(1 / 6) + rest * series)))
    return series * _power_of_two(twos)


@intrinsic
def _power_of_two(typing_context: Any, exponent: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        integer = context.get_value_type(types.int32)
        biased = builder.add(builder.fptosi(args[0], integer), integer(127))
        return builder.bitcast(builder.shl(biased, integer(23)), args[0].type)

    return types.float32(types.float32), generate
