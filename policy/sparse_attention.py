"""Causal top-k attention over a pack of samples, at a cost that follows each sample's own length."""

from dataclasses import dataclass

import torch
from torch import Tensor

_MAX_PADDING = 1.25  # Samples are batched together while the longest is at most this much longer.


@dataclass(frozen=True)
class PackLayout:
    """How to cut a pack into padded batches of samples of similar length, and how to put it back."""

    batches: list[Tensor]
    """Each `[samples, length]`, of indices into the pack. Padding repeats a sample's last token."""
    restore: Tensor
    """Where each token of the pack lies in the flattened batches."""
    positions: Tensor
    """Each token's position in its sample."""

    @staticmethod
    def of(lengths: Tensor) -> "PackLayout":
        starts = lengths.cumsum(0) - lengths
        positions = torch.arange(int(lengths.sum()), device=lengths.device) - starts.repeat_interleave(lengths)
        batches, restore, offset = [], torch.empty_like(positions), 0
        left = lengths.argsort(descending=True, stable=True)
        while len(left):
            longest = int(lengths[left[0]])
            count = int((lengths[left] * _MAX_PADDING >= longest).sum())
            members, left = left[:count], left[count:]
            steps, last = torch.arange(longest, device=lengths.device), lengths[members, None] - 1
            batch, is_real = starts[members, None] + steps.minimum(last), steps <= last
            restore[batch[is_real]] = offset + is_real.flatten().nonzero()[:, 0]
            batches.append(batch)
            offset += batch.numel()
        return PackLayout(batches, restore, positions)

    @property
    def longest(self) -> int:
        return self.batches[0].shape[1]


Selection = list[Tensor | None]
"""For each batch of a layout, the keys that each query may see, `[samples, length, top_k]`, or None for all."""


def select_keys(queries: Tensor, keys: Tensor, head_weights: Tensor, layout: PackLayout, top_k: int) -> Selection:
    """The indexer's choice. Its `queries` are `[tokens, heads, dim]`, `keys` `[tokens, dim]`, all fp32."""
    selection: Selection = []
    for batch in layout.batches:
        if batch.shape[1] <= top_k:
            selection.append(None)
            continue
        batch_keys = take(keys, batch).mT
        scores = keys.new_zeros(*batch.shape, batch.shape[1])
        for query, weight in zip(queries.unbind(1), head_weights.unbind(1), strict=True):
            scores.addcmul_((take(query, batch) @ batch_keys).relu_(), take(weight, batch)[..., None])
        selection.append(scores.masked_fill_(_future(batch), -torch.inf).topk(top_k).indices)
    return selection


def attend(
    queries: Tensor, keys: Tensor, value_dim: int, scale: float, layout: PackLayout, selection: Selection | None
) -> Tensor:
    """Absorbed MLA: every head of `queries`, `[tokens, heads, dim]`, reads the same `keys`, `[tokens, dim]`.

    The values are the keys' first `value_dim` channels. The result is `[tokens, heads * value_dim]`.
    """
    outputs = []
    for batch, selected in zip(layout.batches, selection or [None] * len(layout.batches), strict=True):
        hidden = _future(batch)[None]  # [1 or samples, length, length]
        if selected is not None:
            hidden = hidden | hidden.new_ones(*batch.shape, batch.shape[1]).scatter_(2, selected, False)
        batch_keys = take(keys, batch)
        scores = (take(queries, batch).flatten(1, 2) @ batch_keys.mT).unflatten(1, (batch.shape[1], -1))
        weights = (scores.float() * scale).masked_fill(hidden[:, :, None], -torch.inf).softmax(-1).to(keys.dtype)
        outputs.append((weights.flatten(1, 2) @ batch_keys[..., :value_dim]).view(batch.numel(), -1))
    return torch.cat(outputs).index_select(0, layout.restore)


def take(tokens: Tensor, batch: Tensor) -> Tensor:
    """From `[tokens, ...]` to `[samples, length, ...]`."""
    return tokens.index_select(0, batch.flatten()).unflatten(0, batch.shape)


def _future(batch: Tensor) -> Tensor:
    """Padding comes last, so hiding the future hides it from every real token too."""
    length = batch.shape[1]
    return torch.ones(length, length, dtype=torch.bool, device=batch.device).triu(1)
