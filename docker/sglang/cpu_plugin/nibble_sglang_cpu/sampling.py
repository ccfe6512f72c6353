"""The hash from which a request with a `sampling_seed` draws its noise. SGLang has it only as compiled kernels."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_OPERATOR = "sgl_kernel::murmur_hash32_cpu"

Words = NDArray[np.uint32]


def install() -> None:
    torch.library.define(_OPERATOR, "(Tensor seeds, Tensor positions, Tensor columns) -> Tensor")
    torch.library.impl(_OPERATOR, "cpu", murmur_hash)


def murmur_hash(seeds: Tensor, positions: Tensor, columns: Tensor) -> Tensor:
    """32-bit MurmurHash3 of the 16 bytes of seed, position and column: `[rows, columns]`, as the GPU computes it."""
    seed = seeds.numpy().astype(np.uint64)[:, None]
    blocks = (seed, seed >> 32, positions.numpy()[:, None], columns.numpy()[None, :])
    state: Words = np.zeros((1, 1), np.uint32)
    for block in blocks:
        scrambled = _rotated(block.astype(np.uint32) * 0xCC9E2D51, 15) * 0x1B873593
        state = _rotated(state ^ scrambled, 13) * 5 + 0xE6546B64
    state ^= 4 * len(blocks)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        state = (state ^ (state >> shift)) * factor
    return torch.from_numpy(state)


def _rotated(words: Words, bits: int) -> Words:
    return (words << np.uint32(bits)) | (words >> np.uint32(32 - bits))
