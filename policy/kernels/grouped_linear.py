"""A trainable matrix for each expert, on torch's `grouped_mm`.

That is one kernel for bf16 on sm_90 and sm_100. For other types and devices, torch loops over the experts in C++.
"""

from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nibble.policy.kernels.plain import integers_on

_ALIGNMENT_BYTES = 16  # Of each operand's address, and of its rows.
_ALIGNMENT = _ALIGNMENT_BYTES // 2


def grouped_linear(x: Tensor, weights: Tensor, counts: list[int]) -> Tensor:
    """`x` is `[sum(counts), in]`, sorted by expert. `weights` is `[experts, out, in]`, or `[1, out, in]` if shared."""
    experts, n_out, n_in = weights.shape
    # With no rows the result still hangs on both inputs, so that this rank's gradient hooks run like the others'.
    if experts == 1 or not len(x):
        return F.linear(x, weights[0])
    more_out, more_in = -n_out % _ALIGNMENT, -n_in % _ALIGNMENT
    if more_out or more_in:
        x = F.pad(x, (0, more_in)) if more_in else x  # Padding by nothing would still save a copy of every row.
        return grouped_linear(x, F.pad(weights, (0, more_in, 0, more_out)), counts)[:, :n_out]
    # Under autocast, a shared factor has already changed the dtype of `x`.
    return _GroupedLinear.apply(_aligned(x), _aligned(weights.to(x.dtype)), counts)


def _aligned(tensor: Tensor) -> Tensor:
    """`contiguous()` is not enough: it keeps an odd address, and any stride of an axis of length 1."""
    strides = tuple(tensor.shape[axis + 1 :].numel() for axis in range(tensor.ndim))
    if tensor.stride() == strides and tensor.data_ptr() % _ALIGNMENT_BYTES == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


class _GroupedLinear(torch.autograd.Function):
    """torch's own backward refuses a gradient that is not aligned, and has an idle expert's wrong on sm_100.

    See https://github.com/pytorch/pytorch/issues/172439.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, counts: list[int]) -> Tensor:
        ctx.counts, ctx.ends = counts, integers_on(x.device, list(accumulate(counts)))
        ctx.save_for_backward(x, weights)
        return F.grouped_mm(x, weights.mT, offs=ctx.ends)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        (x, weights), grad = ctx.saved_tensors, _aligned(grad)
        x_grad = F.grouped_mm(grad, weights, offs=ctx.ends) if ctx.needs_input_grad[0] else None
        if not ctx.needs_input_grad[1]:
            return x_grad, None, None
        busy = integers_on(x.device, [expert for expert, count in enumerate(ctx.counts) if count]).long()
        # Only with the left operand column-major and the right one row-major may a group have any number of rows.
        busy_grads = F.grouped_mm(grad.T, x, offs=ctx.ends[busy])
        return x_grad, torch.zeros_like(weights).index_copy_(0, busy, busy_grads), None
