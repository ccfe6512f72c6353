"""Transformer Engine's FP4 matmul on the stored NVFP4 bytes. Forward only; it rounds the rows to 4 bits too."""

from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor
from transformer_engine.pytorch.constants import DType
from transformer_engine.pytorch.cpp_extensions.gemm import general_grouped_gemm
from transformer_engine.pytorch.tensor.nvfp4_tensor import NVFP4Quantizer, NVFP4Tensor

from nibble.policy.kernels import plain
from nibble.policy.kernels.cpu.products import Span

_TILE_ROWS, _TILE_COLUMNS = 128, 4  # cuBLAS reads block scales in tiles.
_AMAX_PER_GLOBAL_SCALE = 6.0 * 448.0


def multiply(parts: tuple[Tensor, ...], rows: Tensor, spans: list[Span]) -> Tensor:
    """`rows @ W.T` for each span. `parts` is `Nvfp4Stack.parts()`. All rows are rounded under one global scale."""
    codes, scales, global_scales = parts
    if not spans:
        return rows.new_empty(0, codes.shape[1])
    # Each expert's rows are padded to whole tiles, so that its share of the rounded rows is a plain slice.
    counts = [stop - start for _, start, stop in spans]
    sizes = [count + -count % _TILE_ROWS for count in counts]
    edges = list(accumulate(sizes, initial=0))
    moves = [edge - start for edge, (_, start, _) in zip(edges, spans, strict=False)]
    shifts, repeats = plain.integers_on(rows.device, [moves, counts])
    places = torch.arange(len(rows), device=rows.device) + shifts.repeat_interleave(repeats, output_size=len(rows))
    padded = rows.new_zeros(edges[-1], rows.shape[1]).index_copy_(0, places, rows)
    result = rows.new_empty(edges[-1], codes.shape[1])

    padding = 0, -scales.shape[2] % _TILE_COLUMNS, 0, -scales.shape[1] % _TILE_ROWS
    scales = F.pad(scales, padding) if any(padding) else scales
    amax = global_scales * _AMAX_PER_GLOBAL_SCALE
    with torch.cuda.device_of(rows):
        quantizer = NVFP4Quantizer(rowwise=True, columnwise=False)
        rounded = quantizer.quantize(padded).get_metadata()

        def wrap(data: Tensor, block_scales: Tensor, largest: Tensor) -> NVFP4Tensor:
            return NVFP4Tensor(
                shape=(len(data), rows.shape[1]),
                dtype=rows.dtype,
                device=rows.device,
                rowwise_data=data,
                rowwise_scale_inv=block_scales,
                amax_rowwise=largest,
                columnwise_data=None,
                columnwise_scale_inv=None,
                amax_columnwise=None,
                fp4_dtype=DType.kFloat4E2M1,
                quantizer=quantizer,
                with_gemm_swizzled_scales=False,
            )

        shares = zip(rounded["rowwise_data"].split(sizes), rounded["rowwise_scale_inv"].split(sizes), strict=True)
        general_grouped_gemm(
            A=[wrap(codes[expert], scales[expert], amax[expert : expert + 1]) for expert, _, _ in spans],
            B=[wrap(data, block_scales, rounded["amax_rowwise"]) for data, block_scales in shares],
            out=[result],
            quantization_params=[None] * len(spans),
            out_dtype=rows.dtype,
            layout="TN",
            m_splits=sizes,
            single_output=True,
        )
    return result.index_select(0, places)
