"""FP8: E4M3 values times a scale for each block, row or matrix. It is decoded on load."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from nibble.policy.cuts import Shape
from nibble.policy.kernels import plain, tables
from nibble.policy.quant.encodings import FLOATS, Headers, Parts, Plain
from nibble.policy.quant.quantization_config import FP8_BLOCK

_E4M3_MAX = 448.0
_SCALE_MIN = torch.finfo(torch.float32).tiny
_E4M3 = plain.Table(tables.E4M3)  # Several times faster than torch's cast on a CPU.

type _Window = tuple[slice, slice]


@torch.no_grad()
def encode(weight: Tensor, block: tuple[int, int] = FP8_BLOCK) -> tuple[Tensor, Tensor]:
    """Round `[out, in]` to E4M3 values of that shape and an fp32 scale for each block. Edge blocks may be partial."""
    values = weight.new_empty(weight.shape, dtype=torch.float8_e4m3fn)
    scales = weight.new_empty(_grid(weight, block), dtype=torch.float32)
    for window, at in _tiles(weight, block):
        blocks = _to_blocks(weight[window].float(), block)
        largest = blocks.abs().amax(1).amax(-1)
        scales[at] = torch.where(largest > 0, (largest / _E4M3_MAX).clamp_(min=_SCALE_MIN), 1.0)
        _write_blocks(blocks / scales[at][:, None, :, None], values[window])
    return values, scales


def decode(values: Tensor, scales: Tensor, block: tuple[int, int] = FP8_BLOCK) -> Tensor:
    """One matrix in fp32."""
    result = values.new_empty(values.shape, dtype=torch.float32)
    for window, at in _tiles(values, block):
        tile = values[window]
        blocks = _to_blocks(_E4M3[tile.view(torch.uint8)] if tile.dtype == torch.float8_e4m3fn else tile.float(), block)
        _write_blocks(blocks * scales[at].float()[:, None, :, None], result[window])
    return result


class BlockFp8(Plain):
    """DeepSeek's and GLM's scales are called `_scale_inv`, and compressed-tensors' `_scale`. Both are multipliers."""

    def __init__(self, block: tuple[int, int], suffix: str = "_scale_inv") -> None:
        self._block, self._suffix = block, suffix

    def headers(self, shape: Shape) -> Headers:
        blocks = tuple(math.ceil(size / side) for size, side in zip(shape[-2:], self._block, strict=False))
        return {"": (shape, ("F8_E4M3",)), self._suffix: (shape[:-2] + blocks, FLOATS)}

    def decode(self, parts: Parts, shape: Shape) -> Tensor:
        return decode(parts[""], parts[self._suffix].float(), self._block)


class ChannelFp8(Plain):
    """compressed-tensors' scale for each row."""

    def __init__(self, suffix: str = "_scale") -> None:
        self._suffix = suffix

    def headers(self, shape: Shape) -> Headers:
        return {"": (shape, ("F8_E4M3",)), self._suffix: ((*shape[:-1], 1), FLOATS)}

    def decode(self, parts: Parts, shape: Shape) -> Tensor:
        n_out, n_in = parts[""].shape
        return decode(parts[""], parts[self._suffix].reshape(-1, 1).expand(n_out, 1), (1, n_in))


class TensorFp8(ChannelFp8):
    """ModelOpt's, compressed-tensors' and Mistral's scale for a whole matrix."""

    def headers(self, shape: Shape) -> Headers:
        return {"": (shape, ("F8_E4M3",)), self._suffix: (shape[:-2], FLOATS)}


def _grid(matrix: Tensor, block: tuple[int, int]) -> tuple[int, int]:
    return math.ceil(matrix.shape[0] / block[0]), math.ceil(matrix.shape[1] / block[1])


def _tiles(matrix: Tensor, block: tuple[int, int]) -> Iterator[tuple[_Window, _Window]]:
    """Cut `matrix` into chunks of whole blocks: where each lies in the matrix, and where among the scales."""
    (height, width), (down, across) = block, _grid(matrix, block)
    for rows in plain.chunks(down, height * width * across, matrix.device):
        for columns in plain.chunks(across, height * width, matrix.device):
            window = slice(rows.start * height, rows.stop * height), slice(columns.start * width, columns.stop * width)
            yield window, (rows, columns)


def _to_blocks(tile: Tensor, block: tuple[int, int]) -> Tensor:
    """`[down, height, across, width]`, with partial blocks filled by zeros."""
    padding = 0, -tile.shape[1] % block[1], 0, -tile.shape[0] % block[0]
    whole = F.pad(tile, padding) if any(padding) else tile
    return whole.unflatten(1, (-1, block[1])).unflatten(0, (-1, block[0]))


def _write_blocks(blocks: Tensor, tile: Tensor) -> None:
    tile.copy_(blocks.flatten(2).flatten(0, 1)[: tile.shape[0], : tile.shape[1]])
