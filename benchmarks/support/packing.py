"""Weights `[experts, out, in]` as 4-bit stacks, in memory."""

from collections.abc import Callable

import torch
from torch import Tensor

from nibble.policy.quant import nf4, nvfp4
from nibble.policy.quant.stacks import Stack


def pack_nvfp4(weights: Tensor, global_scales: Tensor | None = None) -> Stack:
    if global_scales is None:
        global_scales = torch.stack([nvfp4.global_scale_for(weight) for weight in weights])
    codes, scales = zip(*map(nvfp4.encode, weights, global_scales), strict=True)
    return nvfp4.Nvfp4Stack(torch.stack(codes), torch.stack(scales), global_scales)


def pack_nf4(weights: Tensor, encode: Callable[[Tensor], tuple[Tensor, Tensor]] = nf4.encode) -> Stack:
    codes, absmax = zip(*map(encode, weights), strict=True)
    return nf4.Nf4Stack(torch.stack(codes), torch.stack(absmax), weights.shape[1:])
