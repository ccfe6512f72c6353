"""Causal top-k attention in plain torch, a chunk of queries at a time, so that memory grows linearly with the length.

A chunk is computed in fp32 whatever the inputs' type. Backward computes its attention weights again.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from nibble.policy.layers.sequences import PackLayout, Sequences, take

_HIDDEN = -1e30  # Finite, because padding sees no key and its softmax must not be NaN.
TIE_BREAK = 1e-30  # ReLU makes scores of exactly 0, among which `topk` would choose by the row's width.
_FEW_KEYS = 16  # With fewer, a CPU multiplies much faster with the keys on the left.
_CPU_BYTES = 32 * 2**20  # Larger blocks come fresh from the system each time, and are slow to touch.
_CPU_SPAN = 128  # Queries. All of a chunk's are multiplied by the keys that its last one sees.
_GPU_BYTES = 2**30  # Enough work to hide the cost of launching a chunk's kernels.


def working_bytes(device_type: str) -> int:
    """The bound on a chunk's temporaries, unless a single query needs more."""
    return _CPU_BYTES if device_type == "cpu" else _GPU_BYTES


Selection = list[Tensor | None]
"""For each batch, the keys chosen for its queries past `top_k`: int32 `[samples, those queries, top_k]`, or None."""


def select_keys(queries: Tensor, keys: Tensor, head_weights: Tensor, layout: PackLayout, top_k: int) -> Selection:
    """The indexer's choice. Its `queries` are `[tokens, heads, dim]`, and `keys` `[tokens, dim]`."""
    return [select_in(batch, queries, take(keys, batch.keys), head_weights, top_k) for batch in layout.sequences]


def select_in(batch: Sequences, queries: Tensor, keys: Tensor, head_weights: Tensor, top_k: int) -> Tensor | None:
    """The choice for one batch, whose indexer `keys` are already in its order: `[samples, keys, dim]`."""
    (heads, dim), keys = queries.shape[1:], keys.float()

    def scores_of(group: slice, span: slice, end: int) -> Tensor:
        rows = batch.queries[group, span]
        scores = (take(queries, rows).float().flatten(1, 2) @ keys[group, :end].mT).relu_()
        scores = (take(head_weights, rows).float()[:, :, None] @ scores.view(*rows.shape, heads, end))[:, :, 0]
        scores.add_(places := torch.arange(end, device=keys.device), alpha=TIE_BREAK)
        return scores.masked_fill_(places >= batch.seen[group, span, None], -torch.inf)

    return top_keys(batch, scores_of, top_k, (heads + 4) * batch.keys.shape[1] + 2 * heads * dim)


@torch.no_grad()
def top_keys(
    batch: Sequences, scores_of: Callable[[slice, slice, int], Tensor], top_k: int, floats: int
) -> Tensor | None:
    """`scores_of` some samples, some of their queries and their first keys takes so many `floats` for each query."""
    (samples, length), first, device = batch.queries.shape, batch.within(top_k), batch.keys.device
    if first == length:
        return None
    chosen = torch.empty(samples, length - first, top_k, dtype=torch.int32, device=device)
    with _without_autocast(device.type):
        for group, span in _tiles(samples, range(first, length), 0, floats + 3 * top_k, device):
            best = scores_of(group, span, batch.reach(span.stop)).topk(top_k, sorted=False)
            chosen[group, span.start - first : span.stop - first] = best.indices
    return chosen


def attend(
    queries: Tensor, keys: Tensor, value_dim: int, scale: float, layout: PackLayout, selection: Selection | None
) -> Tensor:
    """Absorbed MLA: every head of `queries`, `[tokens, heads, dim]`, reads the same `keys`, `[tokens, dim]`.

    The values are the keys' first `value_dim` channels. The result is `[tokens, heads * value_dim]`.
    """
    return attend_in(layout.sequences, queries, keys, value_dim, scale, selection)


def attend_in(
    batches: list[Sequences], queries: Tensor, keys: Tensor, value_dim: int, scale: float, selection: Selection | None
) -> Tensor:
    """As `attend`, for batches that need not come from a pack."""
    return _Attend.apply(queries, keys, value_dim, scale, batches, selection or [None] * len(batches))


@dataclass(frozen=True)
class _Chunk:
    """Groups of queries. Those of a group read the same keys."""

    rows: Tensor  # [groups, queries]
    columns: Tensor  # [groups, keys]
    places: Tensor  # Of those keys in their sample: [keys] or [groups, 1, keys]
    seen: Tensor  # [groups, queries, 1]
    chosen: Tensor | None = None  # [groups, queries, top_k]: of the places, the only ones that each query reads

    def weigh(self, queries: Tensor, keys: Tensor, scale: float) -> tuple[Tensor, Tensor, Tensor]:
        """Its scaled queries, `[groups, queries * heads, dim]`, its keys, and the attention weights between them."""
        q, k = take(queries, self.rows).float().mul_(scale).flatten(1, 2), take(keys, self.columns).float()
        bias = torch.where(self.places < self.seen, 0.0, _HIDDEN)
        if self.chosen is not None:
            bias = torch.full_like(bias, _HIDDEN).scatter_(2, self.chosen, bias.gather(2, self.chosen))
        scores = _dots(q, k).unflatten(1, (self.rows.shape[1], -1)).add_(bias[:, :, None])
        return q, k, scores.softmax(-1).mul_(self.seen[..., None] > 0).flatten(1, 2)


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, queries: Tensor, keys: Tensor, value_dim: int, scale: float, batches: Any, selection: Selection
    ) -> Tensor:
        ctx.save_for_backward(queries, keys)
        ctx.scale, ctx.batches, ctx.selection = scale, batches, selection
        output = queries.new_zeros(len(queries), queries.shape[1] * value_dim)

        def add(chunk: _Chunk) -> None:
            _, k, weights = chunk.weigh(queries, keys, scale)
            _add_rows(output, chunk.rows, weights @ k[..., :value_dim])

        with _without_autocast(keys.device.type):
            for chunk in _chunks(batches, selection, queries):
                add(chunk)  # As a call, so that one chunk's temporaries are gone before the next one's are made.
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        queries, keys = ctx.saved_tensors
        grad = grad.unflatten(1, (queries.shape[1], -1))
        query_grad, key_grad = queries.new_zeros(queries.shape), keys.new_zeros(keys.shape, dtype=torch.float32)

        def add(chunk: _Chunk) -> None:
            q, k, weights = chunk.weigh(queries, keys, ctx.scale)
            # Padded to the keys' width, so that the values' gradient adds to the keys' in place.
            above = F.pad(take(grad, chunk.rows).float().flatten(1, 2), (0, k.shape[2] - grad.shape[2]))
            score_grad = _dots(above, k).mul_(weights)
            score_grad.addcmul_(weights, score_grad.sum(-1, keepdim=True), value=-1)
            _add_rows(query_grad, chunk.rows, (score_grad @ k).mul_(ctx.scale))
            _add_rows(key_grad, chunk.columns, torch.bmm(score_grad.mT, q, out=k).baddbmm_(weights.mT, above))

        with _without_autocast(keys.device.type):
            for chunk in _chunks(ctx.batches, ctx.selection, queries):
                add(chunk)
        return query_grad, key_grad.to(keys.dtype), None, None, None, None


def _without_autocast(device_type: str) -> AbstractContextManager[Any]:
    return torch.autocast(device_type, enabled=False) if torch.amp.is_autocast_available(device_type) else nullcontext()


def _dots(rows: Tensor, keys: Tensor) -> Tensor:
    if keys.shape[1] < _FEW_KEYS:
        return (keys @ rows.mT).mT.contiguous()
    return rows @ keys.mT


def _add_rows(total: Tensor, rows: Tensor, terms: Tensor) -> None:
    total.view(len(total), -1).index_add_(0, rows.flatten(), terms.reshape(rows.numel(), -1).to(total.dtype))


def _chunks(batches: list[Sequences], selection: Selection, queries: Tensor) -> Iterator[_Chunk]:
    """Queries within the first `top_k` share their sample's keys, and so do the next, under the selection's mask.

    Once that would cost more than gathering, each query is a group, with keys of its own.
    """
    heads, dim = queries.shape[1:]

    def floats(keys: int) -> tuple[int, int]:
        """The most that backward holds for a group's keys, and for one query."""
        return keys * (3 * dim // 2 + 8), heads * (2 * keys + 4 * dim) + 2 * keys

    for batch, chosen in zip(batches, selection, strict=True):
        samples, length = batch.queries.shape
        first = masked = length - (0 if chosen is None else chosen.shape[1])
        if chosen is not None:
            masked = max(first, batch.within(int(chosen.shape[2] * _masked_up_to(heads, dim, length))))
        for part in (range(first), range(first, masked)):
            for group, span in _tiles(samples, part, *floats(batch.reach(part.stop)), queries.device) if part else ():
                places = torch.arange(batch.reach(span.stop), device=queries.device)
                own = None
                if chosen is not None and span.start >= first:  # One that sees few keys has chosen any others too.
                    own = chosen[group, span.start - first : span.stop - first].long().clamp_(max=len(places) - 1)
                columns = batch.keys[group, : len(places)]
                yield _Chunk(batch.queries[group, span], columns, places, batch.seen[group, span, None], own)
        if chosen is None:
            continue
        for group, span in _tiles(samples, range(masked, length), 0, sum(floats(chosen.shape[2])), queries.device):
            places = chosen[group, span.start - first : span.stop - first].long()
            columns = batch.keys[group].gather(1, places.flatten(1)).view(-1, places.shape[2])
            rows, seen = batch.queries[group, span].reshape(-1, 1), batch.seen[group, span].reshape(-1, 1, 1)
            yield _Chunk(rows, columns, places.view(len(rows), 1, -1), seen)


def _masked_up_to(heads: int, dim: int, queries: int) -> float:
    """In multiples of `top_k`, the keys for which a mask over them all is as fast on a CPU as gathering."""
    copy = min(16, dim / 5)  # Copying a key costs as much as multiplying it by so many heads.
    return (heads + copy) / (heads + copy / min(queries, 64))  # A chunk's queries share one copy.


def _tiles(
    samples: int, queries: range, sample_floats: int, query_floats: int, device: torch.device
) -> Iterator[tuple[slice, slice]]:
    """Slices of samples and of queries that fit the budget."""
    budget = working_bytes(device.type) // 4
    span = max(1, min((budget - sample_floats) // query_floats, _CPU_SPAN if device.type == "cpu" else budget))
    group = max(1, budget // (sample_floats + max(1, min(span, len(queries))) * query_floats))
    for sample, query in itertools.product(range(0, samples, group), queries[::span]):
        yield slice(sample, sample + group), slice(query, min(query + span, queries.stop))
