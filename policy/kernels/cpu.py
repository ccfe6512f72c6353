"""Dequantizing and multiplying 4-bit experts on any processor. Arrays are C-contiguous."""

from dataclasses import dataclass

import numpy as np
from numba import njit

from policy.kernels import avx2
from policy.kernels.avx2 import GROUP
from policy.kernels.tables import E2M1_PAIRS, E4M3, NF4_PAIRS

HAS_VECTOR_PATH = avx2.is_supported()
_RUN = 64  # Groups that are looked up and then scaled while they are still in the first-level cache.

type Span = tuple[int, int, int]  # An expert, its first row, and the row after its last.


@dataclass(frozen=True)
class Packed:
    """Experts as the kernels read them: flat, in groups of 16 weights. The dtype of `scales` tells the format."""

    shape: tuple[int, int, int]  # experts, out, in
    codes: np.ndarray
    scales: np.ndarray  # NVFP4 has an E4M3 byte for each group, and NF4 an fp32 number for every four.
    global_scales: np.ndarray  # [experts]

    @property
    def is_fusable(self) -> bool:
        return self.shape[2] % GROUP == 0


def dequantize(packed: Packed, expert: int, out: np.ndarray) -> None:
    """Decode one expert into `out`, fp32 `[out, in]`."""
    first = expert * out.size // GROUP
    _decode_groups(packed.codes, packed.scales, packed.global_scales[expert], first, out.reshape(-1))


def fused_multiply(packed: Packed, spans: list[Span], x: np.ndarray, y: np.ndarray) -> None:
    """For each span, set `y[start:stop] = x[start:stop] @ W[expert].T`, never holding W. No bound is checked."""
    weights, table = (packed.codes, packed.scales, packed.global_scales), np.array(spans, np.int64)
    if HAS_VECTOR_PATH:
        avx2.multiply(*weights, table, x, y)
    else:
        _multiply_portably(*weights, table, x, y)


@njit(cache=True, nogil=True)
def _decode_groups(
    codes: np.ndarray, scales: np.ndarray, global_scale: np.float32, first: int, out: np.ndarray
) -> None:
    """Fill `out` with the weights from group `first` on."""
    is_nf4 = scales.itemsize == 4
    table = NF4_PAIRS if is_nf4 else E2M1_PAIRS
    for done in range(0, len(out) // GROUP, _RUN):
        start = first + done
        source, values = codes[8 * start :], out[GROUP * done : GROUP * (done + _RUN)]
        pairs = values.view(np.int64)
        for i in range(len(pairs)):
            pairs[i] = table[source[i]]
        for group in range(len(values) // GROUP):
            at = np.uint64(start + group)  # Unsigned, or Numba's wrap-around stops vectorizing.
            scale = np.float32(scales[at // np.uint64(4)]) if is_nf4 else E4M3[np.uint8(scales[at])] * global_scale
            for i in range(GROUP):
                values[np.uint64(GROUP * group + i)] *= scale


@njit(cache=True, nogil=True, fastmath={"reassoc", "contract"})
def _multiply_portably(
    codes: np.ndarray, scales: np.ndarray, global_scales: np.ndarray, spans: np.ndarray, x: np.ndarray, y: np.ndarray
) -> None:
    n_in, n_out = x.shape[1], y.shape[1]
    weights = np.empty(n_in, np.float32)
    for span in range(len(spans)):
        expert = spans[span, 0]
        for out in range(n_out):
            _decode_groups(codes, scales, global_scales[expert], (expert * n_out + out) * n_in // GROUP, weights)
            for row in range(spans[span, 1], spans[span, 2]):
                total = np.float32(0)
                for i in range(n_in):
                    total += weights[i] * x[row, i]
                y[row, out] = total
