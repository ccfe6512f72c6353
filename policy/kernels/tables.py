"""What the codes of the quantized formats stand for."""

import numpy as np

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
INT4 = np.arange(-8, 8, dtype=np.float32)
# QLoRA's quantiles of a normal distribution, each in the fewest digits that give its fp32 value.
NF4 = np.array(
    [
        *(-1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0),
        *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1),
    ],
    np.float32,
)

_BYTES = np.arange(256)
# A byte's two fp32 weights as one 64-bit word, so that decoding a byte is one load and one store.
E2M1_PAIRS = np.stack([E2M1[_BYTES & 15], E2M1[_BYTES >> 4]], axis=1).view(np.int64).ravel()
NF4_PAIRS = np.stack([NF4[_BYTES >> 4], NF4[_BYTES & 15]], axis=1).view(np.int64).ravel()
INT4_PAIRS = np.stack([INT4[_BYTES & 15], INT4[_BYTES >> 4]], axis=1).view(np.int64).ravel()
# E4M3 is fp16 with its exponent's top bit missing and a bias 8 lower.
E4M3 = ((_BYTES & 127) << 7).astype(np.uint16).view(np.float16).astype(np.float32) * 256
E4M3[_BYTES & 127 == 127] = np.nan
E4M3[128:] *= -1
E8M0 = np.append(np.exp2(_BYTES[:-1] - 127.0), np.nan).astype(np.float32)
