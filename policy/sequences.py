"""Which keys each token may attend to, in padded batches."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

_MAX_PADDING = 1.25  # Spans are batched together while the longest is at most this much longer.


@dataclass(frozen=True)
class Sequences:
    """A padded batch. Its queries are its last tokens: all of them, unless a cache or a shared prefix has others."""

    queries: Tensor
    """`[samples, queries]`, of rows of the query tensor."""
    keys: Tensor
    """`[samples, keys]`, of rows of the key tensor. Padding comes last."""
    seen: Tensor
    """`[samples, queries]`: how many of its sample's first keys a query may see. 0 for padding, whose output is 0."""


@dataclass(frozen=True)
class PackLayout:
    """How to cut a pack into padded batches of spans of similar length, and how to put it back."""

    sequences: list[Sequences]
    """Of indices into the pack. Padding repeats a span's last token."""
    restore: Tensor
    """Where each token of the pack lies among the flattened batches' queries."""
    positions: Tensor
    """Each token's position in its sample."""

    @staticmethod
    def of(lengths: Tensor, parents: Tensor | None = None) -> "PackLayout":
        """A span goes on from its parent, which lies earlier in the pack, or begins a sample if that is -1."""
        device, sizes = lengths.device, lengths.tolist()
        parents = torch.full_like(lengths, -1) if parents is None else parents
        prefixes: list[int] = []
        for parent in parents.tolist():
            prefixes.append(0 if parent < 0 else prefixes[parent] + sizes[parent])
        before, starts = lengths.new_tensor(prefixes), lengths.cumsum(0) - lengths
        shifts, ends = starts - before, before + lengths  # A token's index is its position plus its span's shift.
        positions = torch.arange(sum(sizes), device=device) - shifts.repeat_interleave(lengths)

        def keys_of(spans: Tensor, width: int) -> Tensor:
            places = torch.arange(width, device=device).minimum(ends[spans, None] - 1)
            owners = spans[:, None].expand_as(places)
            while (is_earlier := places < before[owners]).any():
                owners = torch.where(is_earlier, parents[owners], owners)
            return places + shifts[owners]

        sequences, restore, offset = [], torch.empty_like(positions), 0
        for alike in _alike(lengths, torch.arange(len(sizes), device=device)):
            for spans in _alike(ends, alike):
                steps, last = torch.arange(int(lengths[spans].max()), device=device), lengths[spans, None] - 1
                queries, is_real = starts[spans, None] + steps.minimum(last), steps <= last
                restore[queries[is_real]] = offset + is_real.flatten().nonzero()[:, 0]
                keys = keys_of(spans, len(steps) + prefix) if (prefix := int(before[spans].max())) else queries
                sequences.append(Sequences(queries, keys, (before[spans, None] + steps + 1) * is_real))
                offset += queries.numel()
        return PackLayout(sequences, restore, positions)

    @property
    def longest(self) -> int:
        """No sample is longer."""
        return max(batch.keys.shape[1] for batch in self.sequences)


def take(tokens: Tensor, batch: Tensor) -> Tensor:
    """From `[tokens, ...]` to `[samples, length, ...]`."""
    return tokens.index_select(0, batch.flatten()).unflatten(0, batch.shape)


def _alike(sizes: Tensor, spans: Tensor) -> Iterator[Tensor]:
    left = spans[sizes[spans].argsort(descending=True, stable=True)]
    while len(left):
        count = int((sizes[left] * _MAX_PADDING >= sizes[left[0]]).sum())
        yield left[:count]
        left = left[count:]
