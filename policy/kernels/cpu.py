"""Dequantizing and multiplying NVFP4 on any processor. Arrays are C-contiguous, and scales are E4M3 bytes."""

import numpy as np
from numba import njit

from policy.kernels import avx2

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
_BYTES = np.arange(256)
# A byte's two weights as one 64-bit word, so that decoding a byte is one load and one store.
_PAIRS = np.stack([E2M1[_BYTES & 15], E2M1[_BYTES >> 4]], axis=1).view(np.uint64).ravel()
# E4M3 is fp16 with its exponent's top bit missing and a bias 8 lower. The reader refuses negative scales.
_E4M3 = ((_BYTES & 127) << 7).astype(np.uint16).view(np.float16).astype(np.float32) * 256

HAS_VECTOR_PATH = avx2.is_supported()


@njit(cache=True, nogil=True)
def dequantize(codes: np.ndarray, scales: np.ndarray, global_scale: np.float32, out: np.ndarray) -> None:
    """Decode `[rows, in/2]` codes into `out`, fp32 `[rows, in]`."""
    for row in range(len(codes)):
        packed, values = codes[row], out[row]
        pairs = values.view(np.uint64)
        for i in range(len(packed)):
            pairs[i] = _PAIRS[packed[i]]
        for block in range(scales.shape[1]):
            scale = _E4M3[scales[row, block]] * global_scale
            for i in range(16):
                values[np.uint64(16 * block + i)] *= scale  # Unsigned, or Numba's wrap-around stops vectorizing.


@njit(cache=True, nogil=True, fastmath={"reassoc", "contract"})
def _multiply_portably(
    codes: np.ndarray, scales: np.ndarray, global_scales: np.ndarray, spans: np.ndarray, x: np.ndarray, y: np.ndarray
) -> None:
    weights = np.empty((1, x.shape[1]), np.float32)
    for span in range(len(spans)):
        expert = spans[span, 0]
        for out in range(y.shape[1]):
            dequantize(codes[expert, out : out + 1], scales[expert, out : out + 1], global_scales[expert], weights)
            for row in range(spans[span, 1], spans[span, 2]):
                total = np.float32(0)
                for i in range(x.shape[1]):
                    total += weights[0, i] * x[row, i]
                y[row, out] = total


def fused_multiply(
    codes: np.ndarray,
    scales: np.ndarray,
    global_scales: np.ndarray,
    spans: list[tuple[int, int, int]],
    x: np.ndarray,
    y: np.ndarray,
) -> None:
    """For each `(expert, start, stop)`, set `y[start:stop] = x[start:stop] @ W[expert].T`, never holding W."""
    experts, n_out, n_bytes = codes.shape
    table = np.array(spans, np.int64)
    # The kernels check no bounds.
    if x.shape[1] != 2 * n_bytes or y.shape != (len(x), n_out) or table[-1, 0] >= experts or table[-1, 2] > len(x):
        raise ValueError(f"cannot multiply {x.shape} by experts {(experts, n_out, 2 * n_bytes)} in spans {spans}")
    if HAS_VECTOR_PATH:
        avx2.multiply(codes, scales, global_scales, table, avx2.interleave(x), y)
    else:
        _multiply_portably(codes, scales, global_scales, table, x, y)
