"""Which keys each token may attend to, in padded batches."""

import bisect
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from nibble.policy.layers.stripes import Stripes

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
    stride: int = 1
    """Its queries are one in this many of those last tokens."""

    def reach(self, queries: int) -> int:
        """None of a sample's first `queries` sees more keys than this."""
        width = self.keys.shape[1]
        return min(width, width - (self.queries.shape[1] - queries - 1) * self.stride - 1)

    def within(self, keys: int) -> int:
        """How many of a sample's first queries see at most so many `keys`."""
        return bisect.bisect_right(range(1, self.queries.shape[1] + 1), keys, key=self.reach)

    def striped(self, index: int, count: int) -> "Sequences":
        """With only the queries whose row is `index` modulo `count`, as rows of a tensor of just those."""
        length = self.queries.shape[1]
        steps = (index - self.queries[:, :1]) % count + torch.arange(0, length, count, device=self.keys.device)
        at = steps.clamp(max=length - 1)
        return Sequences(self.queries.gather(1, at) // count, self.keys, self.seen.gather(1, at) * (steps == at), count)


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
        for some in alike(sizes, range(len(sizes))):
            for spans in map(lengths.new_tensor, alike(list(map(operator.add, prefixes, sizes)), some)):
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


@dataclass(frozen=True)
class WholeSamples:
    """A pack as plain samples in padded batches, for what cannot read a tree. Each has its own copy of a prefix."""

    batches: list[Tensor]
    """Each `[samples, length]`, of indices into the pack. Padding comes last, so nothing causal shows it to a token."""
    restore: Tensor
    """Where each token of the pack first lies among the flattened batches."""

    @staticmethod
    def of(lengths: Tensor, parents: Tensor) -> "WholeSamples":
        sizes, earlier = lengths.tolist(), parents.tolist()
        paths: list[Tensor] = []
        for own, parent in zip(torch.arange(sum(sizes), device="cpu").split(sizes), earlier, strict=True):
            paths.append(own if parent < 0 else torch.cat([paths[parent], own]))
        ends, leaves = list(map(len, paths)), sorted(set(range(len(paths))) - set(earlier))
        batches = [
            pad_sequence([paths[leaf] for leaf in some], batch_first=True, padding_value=-1)
            for some in alike(ends, leaves)
        ]
        tokens, firsts = np.unique(torch.cat([batch.flatten() for batch in batches]).numpy(), return_index=True)
        restore = torch.from_numpy(firsts[tokens >= 0]).to(lengths.device)
        return WholeSamples([batch.clamp(min=0).to(lengths.device) for batch in batches], restore)

    def map(self, function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        """From `[tokens, ...]` to the same, by a causal `function` of `[samples, length, ...]` batches."""
        outputs = [function(*(take(x, batch) for x in tensors)).flatten(0, 1) for batch in self.batches]
        return (torch.cat(outputs) if len(outputs) > 1 else outputs[0]).index_select(0, self.restore)


@dataclass
class PackPass:
    """One pass over a pack. transformers hands it to every layer's attention, as `pack=`."""

    lengths: Tensor
    parents: Tensor
    selections: dict[int, Any] = field(default_factory=dict)
    """By layer, the keys that sparse attention chose, which a recomputed layer finds here."""
    context: Stripes = field(default_factory=Stripes)
    """The context-parallel ranks. A layer is given this one's tokens."""
    tensor: Stripes = field(default_factory=Stripes)
    """The tensor-parallel ranks. Each has some of the heads for those tokens."""

    @cached_property
    def layout(self) -> PackLayout:
        return PackLayout.of(self.lengths, self.parents)

    @cached_property
    def own_sequences(self) -> list[Sequences]:
        """With the queries that sparse attention gives this rank: its stripe of its stripe."""
        index, count = (
            self.tensor.index * self.context.count + self.context.index,
            self.tensor.count * self.context.count,
        )
        return [batch.striped(index, count) if count > 1 else batch for batch in self.layout.sequences]

    @cached_property
    def samples(self) -> WholeSamples:
        return WholeSamples.of(self.lengths, self.parents)

    def all_keys(self, name: Hashable, own: Tensor) -> Tensor:
        """What `own_sequences` reads, from this rank's part of it. Only a pass with a cache needs the name."""
        return self.context.all_tokens(own)


def take(tokens: Tensor, batch: Tensor) -> Tensor:
    """From `[tokens, ...]` to `[samples, length, ...]`."""
    return tokens.index_select(0, batch.flatten()).unflatten(0, batch.shape)


def alike(sizes: Sequence[int], spans: Iterable[int]) -> Iterator[list[int]]:
    """Those `spans` in groups that need little padding, from the longest down."""
    left = sorted(spans, key=sizes.__getitem__, reverse=True)
    while left:
        count = sum(sizes[span] * _MAX_PADDING >= sizes[left[0]] for span in left)
        yield left[:count]
        left = left[count:]
