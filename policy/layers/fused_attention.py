"""Sparse attention on a GPU: the functions of `sparse_attention`, on Triton's kernels.

No kernel is used for a shape and a type before it has agreed there with the portable path.
"""

import functools
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from nibble.core.errors import CheckFailed
from nibble.policy.kernels.gpu import import_kernel
from nibble.policy.layers import sparse_attention as portable
from nibble.policy.layers.kernel_check import TOLERANCES, compare, in_isolation
from nibble.policy.layers.sequences import PackLayout, Sequences, take
from nibble.policy.layers.sparse_attention import TIE_BREAK, Selection, top_keys

_MEND = "set model.matmul=portable, or give nibble.load dtype=torch.float32"
# A prefix with two branches, a sample of one token, and one that takes every loop past its first tile.
_LENGTHS, _PARENTS, _TOP_K = (20, 33, 29, 1, 139), (-1, 0, 0, -1, -1), 48


def suits(dtype: torch.dtype, device: torch.device) -> bool:
    """fp32 would run on no tensor core, and fp16 would lose small gradients."""
    return device.type == "cuda" and dtype == torch.bfloat16


def select_in(batch: Sequences, queries: Tensor, keys: Tensor, head_weights: Tensor, top_k: int) -> Tensor | None:
    check_indexer(*queries.shape[1:], queries.dtype, queries.device)
    return _select(batch, queries, keys.to(queries.dtype), head_weights, top_k)


def attend_in(
    batches: list[Sequences], queries: Tensor, keys: Tensor, value_dim: int, scale: float, selection: Selection | None
) -> Tensor:
    check_attention(*queries.shape[1:], value_dim, queries.dtype, queries.device)
    return _Attend.apply(batches, queries, keys.to(queries.dtype), value_dim, scale, selection or [None] * len(batches))


def _kernels() -> ModuleType:
    return import_kernel("triton_attention", "Triton", f"install triton, or {_MEND}")


def _select(batch: Sequences, queries: Tensor, keys: Tensor, head_weights: Tensor, top_k: int) -> Tensor | None:
    kernels, given = _kernels(), (queries.contiguous(), head_weights.float().contiguous())

    def scores_of(group: slice, span: slice, end: int) -> Tensor:
        seen, own = batch.seen[group, span].contiguous(), keys[group].contiguous()
        scores = seen.new_empty(*seen.shape, end, dtype=torch.float32)
        programs, arguments = kernels.scores_launch(queries, batch.queries[group, span], end)
        with torch.cuda.device_of(queries):  # Triton launches on the current device, wherever the tensors lie.
            kernels.index_scores[(programs,)](
                *given, own, scores, seen=seen, width=own.shape[1], tie_break=TIE_BREAK, **arguments
            )
        return scores

    return top_keys(batch, scores_of, top_k, 2 * batch.keys.shape[1])


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, batches: Any, queries: Tensor, keys: Tensor, value_dim: int, scale: float, selection: Selection
    ) -> Tensor:
        output = queries.new_zeros(len(queries), queries.shape[1] * value_dim)
        tensors = (
            queries.contiguous(),
            keys.contiguous(),
            output,
            keys.new_zeros(queries.shape[:2], dtype=torch.float32),
        )
        ctx.save_for_backward(*tensors)
        ctx.launch = functools.partial(_launch, value_dim, scale, batches, selection)
        ctx.launch(False, *tensors)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        queries, keys, *others = ctx.saved_tensors
        query_grad, key_grad = torch.zeros_like(queries), torch.zeros_like(keys, dtype=torch.float32)
        ctx.launch(True, queries, keys, *others, grad.contiguous(), query_grad, key_grad)
        return None, query_grad, key_grad.to(keys.dtype), None, None, None


def _launch(
    value_dim: int, scale: float, batches: list[Sequences], selection: Selection, is_backward: bool, *tensors: Tensor
) -> None:
    kernels, queries = _kernels(), tensors[0]
    kernel, shared = kernels.attend_backward if is_backward else kernels.attend, _shared_bytes(queries.device)
    for batch, chosen in zip(batches, selection, strict=True):
        tables = batch.queries, batch.keys, batch.seen
        programs, arguments = kernels.attention_launch(queries, value_dim, tables, chosen, is_backward, shared)
        with torch.cuda.device_of(queries):
            kernel[(programs,)](*tensors, scale=scale, **arguments)


@functools.cache
def _shared_bytes(device: torch.device) -> int:
    """Triton's interpreter, which runs on a CPU, has no limit."""
    return torch.cuda.get_device_properties(device).shared_memory_per_block_optin if device.type == "cuda" else 2**30


@functools.cache
def check_attention(heads: int, dim: int, value_dim: int, dtype: torch.dtype, device: torch.device) -> None:
    """The output and both gradients."""
    with in_isolation(device) as generator:
        batches, index = _made_up(generator, device, torch.float32, (4, 8), (8,), (4,))
        selection = [portable.select_in(one, index[0], take(index[1], one.keys), index[2], _TOP_K) for one in batches]
        *given, above = _made_up(generator, device, dtype, (heads, dim), (dim,), (heads * value_dim,))[1]
        results = []
        for core in (_Attend.apply, portable.attend_in):
            queries, keys = (x.detach().requires_grad_() for x in given)
            output = core(batches, queries, keys, value_dim, dim**-0.5, selection)
            results.append((output, *torch.autograd.grad(output, (queries, keys), above)))
        for name, found, expected in zip(("output", "query gradient", "key gradient"), *results, strict=True):
            what = f"the fused sparse attention's {name} for {heads} heads of {dim}"
            compare(what, found, expected, 3 * TOLERANCES[dtype], _MEND)  # The first keys' gradients are the largest.


@functools.cache
def check_indexer(heads: int, dim: int, dtype: torch.dtype, device: torch.device) -> None:
    """On small whole numbers, whose sums are exact in any order, so that both must choose the same keys."""
    with in_isolation(device) as generator:
        batches, drawn = _made_up(generator, device, dtype, (heads, dim), (dim,), (heads,))
        queries, keys, weights = (x.mul(2).round() for x in drawn)
        for batch in batches:
            own = take(keys, batch.keys)
            found, expected = (select(batch, queries, own, weights, _TOP_K) for select in (_select, portable.select_in))
            if found is None or expected is None:
                continue
            rows, seen = (table[:, -found.shape[1] :] for table in (batch.queries, batch.seen))
            dots = torch.einsum("sqhd,skd->sqhk", take(queries, rows).double(), own.double())
            scores = torch.einsum("sqhk,sqh->sqk", dots.relu(), take(weights, rows).double())
            # Equal scores may be chosen in either order.
            ours, theirs = (
                (scores.gather(2, at.long()) * (at < seen[..., None])).sort().values for at in (found, expected)
            )
            if not ours.equal(theirs):
                raise CheckFailed(
                    f"the fused indexer, with {heads} heads of {dim} in {dtype} on {device}, chooses other keys than "
                    f"the portable path: {_MEND}"
                )


def _made_up(
    generator: torch.Generator, device: torch.device, dtype: torch.dtype, *shapes: tuple[int, ...]
) -> tuple[list[Sequences], list[Tensor]]:
    """A small pack, and a tensor of each shape for its tokens."""
    layout = PackLayout.of(torch.tensor(_LENGTHS, device=device), torch.tensor(_PARENTS, device=device))
    return layout.sequences, [torch.randn(sum(_LENGTHS), *one, generator=generator).to(device, dtype) for one in shapes]
