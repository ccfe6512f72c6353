"""A pass over a pack of new tokens, each of which goes on from keys that earlier passes have stored."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nibble.policy.layers.sequences import Sequences, alike
from nibble.policy.layers.stripes import Stripes

States = dict[int, tuple[Tensor, Tensor]]
"""By layer, a delta net's last inputs and its matrices."""


@dataclass
class KeyStore:
    """What the layers keep of each token, in the row of its slot. No weight may change while it is in use."""

    slots: int = 0
    tensors: dict[Hashable, Tensor] = field(default_factory=dict)
    up_projections: dict[int, Any] = field(default_factory=dict)
    """By layer, sparse attention's `kv_b_proj` with its LoRA merged in."""

    def write(self, name: Hashable, slots: Tensor, rows: Tensor) -> Tensor:
        """Returns the rows of all slots. Those that were never written hold anything."""
        held = self.tensors.get(name, rows[:0])
        if len(held) < self.slots:
            self.tensors[name] = grown = rows.new_empty(self.slots, *rows.shape[1:])
            grown[: len(held)] = held
        return self.tensors[name].index_copy_(0, slots, rows)


@dataclass(frozen=True)
class Span:
    """One sequence in a pass."""

    slots: np.ndarray
    """Of all its tokens. Another span of the same pass may be writing some of the earlier ones."""
    new: int
    """How many of the last are in this pass."""
    states: States
    """From before the new tokens. The pass replaces them."""


@dataclass
class CachedPass:
    """transformers hands it to every layer, as `pack=` and as `cache=`."""

    store: KeyStore
    spans: Sequence[Span]
    device: torch.device
    expands_keys: bool = False
    """Whether attention multiplies out every key that `update` gives it, as transformers' latent attention does."""
    stores_index_keys: bool = True
    """They are needless if no sequence will outgrow what sparse attention can see."""
    uses_cpu_kernels: bool = False
    selections: dict[int, Any] = field(default_factory=dict)
    context = tensor = Stripes()

    @cached_property
    def positions(self) -> Tensor:
        return self._joined([np.arange(len(span.slots) - span.new, len(span.slots)) for span in self.spans])

    @cached_property
    def written(self) -> Tensor:
        return self._joined([span.slots[-span.new :] for span in self.spans])

    @cached_property
    def groups(self) -> list[list[int]]:
        """The spans that are padded to one shape, by their places."""
        new, whole = [span.new for span in self.spans], [len(span.slots) for span in self.spans]
        groups: list[list[int]] = []
        for some in alike(new, range(len(new))):  # The CPU's kernel reads no padding.
            groups += [some] if self.uses_cpu_kernels and new[some[0]] == 1 else alike(whole, some)
        return groups

    @cached_property
    def own_sequences(self) -> list[Sequences]:
        """For each of `groups`. Their keys are slots."""
        starts = np.cumsum([0, *(span.new for span in self.spans)])
        return [self._padded([self.spans[at] for at in group], starts[group]) for group in self.groups]

    @cached_property
    def _restore(self) -> Tensor:
        """Where each token lies among the flattened batches' queries."""
        places, offset = {}, 0
        for group in self.groups:
            width = max(self.spans[at].new for at in group)
            for at in group:
                places[at], offset = np.arange(offset, offset + self.spans[at].new), offset + width
        return self._joined([places[at] for at in range(len(self.spans))])

    def is_for_cpu_kernel(self, batch: Sequences) -> bool:
        return self.uses_cpu_kernels and batch.queries.shape[1] == 1

    def in_order(self, outputs: list[Tensor]) -> Tensor:
        """From each batch's flattened queries to the pack's tokens."""
        if self.groups == [list(range(len(self.written)))]:
            return outputs[0]
        return torch.cat(outputs).index_select(0, self._restore)

    def all_keys(self, name: Hashable, own: Tensor) -> Tensor:
        return self.store.write(name, self.written, own)

    def update(self, keys: Tensor, values: Tensor, layer: int, **unused: Any) -> Iterator[Tensor]:
        """As a cache of transformers, for `[1, heads, tokens, dim]`. `key_batches` says what to read of the results."""
        for name, own in (("keys", keys), ("values", values)):
            held = self.all_keys((layer, name), own[0].transpose(0, 1))
            yield (held.index_select(0, self._in_use) if self.expands_keys else held).transpose(0, 1)[None]

    @cached_property
    def key_batches(self) -> list[Sequences]:
        if not self.expands_keys:
            return self.own_sequences
        return [replace(batch, keys=torch.searchsorted(self._in_use, batch.keys)) for batch in self.own_sequences]

    @cached_property
    def _in_use(self) -> Tensor:
        return self._joined([np.unique(np.concatenate([span.slots for span in self.spans]))])

    def _padded(self, spans: Sequence[Span], starts: np.ndarray) -> Sequences:
        new = np.array([span.new for span in spans])[:, None]
        before, steps = np.array([len(span.slots) for span in spans])[:, None] - new, np.arange(new.max())
        keys = np.empty((len(spans), before.max() + len(steps)), np.int64)
        for row, span in zip(keys, spans, strict=True):
            row[: len(span.slots)], row[len(span.slots) :] = span.slots, span.slots[-1]
        tables = starts[:, None] + np.minimum(steps, new - 1), keys, (before + steps + 1) * (steps < new)
        queries, slots, seen = (torch.from_numpy(table).to(self.device) for table in tables)
        return Sequences(queries, slots, seen)

    def _joined(self, parts: Sequence[np.ndarray]) -> Tensor:
        return torch.from_numpy(np.concatenate(parts)).to(self.device)
