"""Packing samples to a token budget. What samples of a pack begin with alike passes through the model once."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nibble.core.errors import InputError
from nibble.core.messages import Ids, Sample

MIN_SHARED = 16  # Tokens. A shorter span would cost attention more than it saves the rest.


@dataclass(frozen=True)
class Pack:
    """One micro-batch: a tree of spans of tokens, in which each sample's input is a path."""

    ids: Tensor
    """`[tokens]`: the spans, end to end."""
    lengths: Tensor
    parents: Tensor
    """For each of `lengths`, the span that it goes on from, or -1."""
    readers: Tensor
    """For each of `lengths`, how many samples share that span."""
    rows: Tensor
    """The tokens whose logits are needed, each once."""
    target_rows: Tensor
    """`[targets]`: the entry of `rows` that predicts each target, rising."""
    target_ids: Tensor
    target_order: Tensor
    """`[targets]`: each target's place among all targets of the samples, in the order given."""
    supports: tuple[bytes, ...]
    """For each target, the int32 ids that it is normalized over. Empty if that is all of them."""
    routes: tuple[bytes, ...]
    """Of each span but the padding."""
    budgeted: int
    """Its tokens as the budget counts them."""

    def stripe(self, index: int, count: int) -> "Pack":
        """With every `count`-th token from `index` on, and the targets they predict. Spans and routes stay whole."""
        predictors = self.rows[self.target_rows]
        is_own = predictors % count == index
        rows, target_rows = (predictors[is_own] // count).unique(return_inverse=True)
        return replace(
            self,
            ids=self.ids[index::count].contiguous(),
            rows=rows,
            target_rows=target_rows,
            target_ids=self.target_ids[is_own],
            target_order=self.target_order[is_own],
            supports=tuple(itertools.compress(self.supports, is_own.tolist())),
        )

    def to(self, device: torch.device) -> "Pack":
        moved: dict[str, Any] = {name: value.to(device) for name, value in vars(self).items() if torch.is_tensor(value)}
        return replace(self, **moved)


class _Input(NamedTuple):
    ids: Ids
    routes: bytes

    def part(self, start: int, stop: int) -> "_Input":
        token_bytes = len(self.routes) // len(self.ids)
        return _Input(self.ids[start:stop], self.routes[start * token_bytes : stop * token_bytes])


class _Span(NamedTuple):
    tokens: _Input
    parent: int
    inputs: range


_Readers = dict[_Input, list[tuple[Sample, int]]]
"""The samples that have each input, with the place of each one's first target."""


def _input_of(sample: Sample) -> _Input:
    """A token is predicted from the ones before it, so nothing from the last target on is input."""
    return _Input(sample.ids[:-1], sample.routes).part(0, sample.targets[-1])


def pack_samples(samples: Sequence[Sample], token_budget: int, ranks: int = 1, multiple: int = 1) -> list[Pack]:
    """Packs of even size, as many for each of `ranks`, even if some are empty. Each has a `multiple` of tokens.

    A shared prefix counts towards the budget for each distinct input, since attention reads it for each.
    """
    readers: _Readers = {}
    order = 0
    for sample in samples:
        readers.setdefault(_input_of(sample), []).append((sample, order))
        order += len(sample.targets)
    if (longest := max((len(given.ids) for given in readers), default=0)) > token_budget:
        raise InputError(
            f"a sample needs {longest} tokens in one pass, but trainer.token_budget is {token_budget}: raise it"
        )

    tokens = sum(len(given.ids) for given in readers)
    bins: list[list[_Input]] = [[] for _ in range(math.ceil(tokens / token_budget / ranks) * ranks)]
    sizes = [0] * len(bins)
    for family in _families(list(readers)):
        index = None
        for given in family:
            if index is None or sizes[index] + len(given.ids) > min(token_budget, tokens / len(bins)):
                if min(sizes) + len(given.ids) > token_budget:
                    bins += [[] for _ in range(ranks)]
                    sizes += [0] * ranks
                index = sizes.index(min(sizes))
            bins[index].append(given)
            sizes[index] += len(given.ids)
    return [_make_pack({given: readers[given] for given in sorted(inputs)}, multiple) for inputs in bins]


def _families(inputs: list[_Input]) -> list[list[_Input]]:
    """Inputs that begin alike stay together, as far as a pack's even share goes. The largest family comes first."""
    grouped = [list(family) for _, family in itertools.groupby(sorted(inputs), lambda given: given.ids[:MIN_SHARED])]
    return sorted(grouped, key=lambda family: sum(len(given.ids) for given in family), reverse=True)


def _shared_tokens(first: _Input, second: _Input) -> int:
    """How many they begin with alike. Under routing replay, that includes the experts."""
    length = min(len(first.ids), len(second.ids))
    first, second = first.part(0, length), second.part(0, length)
    differs = np.not_equal(first.ids, second.ids)
    if first.routes != second.routes:
        ours, theirs = (np.frombuffer(given.routes, np.uint8).reshape(length, -1) for given in (first, second))
        differs |= (ours != theirs).any(1)
    return int(differs.argmax()) if differs.any() else length


def _spans(inputs: list[_Input]) -> list[_Span]:
    """Of sorted inputs, parents first."""
    shared = list(itertools.starmap(_shared_tokens, itertools.pairwise(inputs)))
    spans: list[_Span] = []
    left = [(range(len(inputs)), 0, -1)] if inputs else []  # Neighbours, how much of them is laid out, and where.
    while left:
        members, start, parent = left.pop()
        stop = min((shared[index] for index in members[:-1]), default=len(inputs[members[0]].ids))
        if stop - start >= (MIN_SHARED if len(members) > 1 else 1):
            spans.append(_Span(inputs[members[0]].part(start, stop), parent, members))
            start, parent = stop, len(spans) - 1
        if len(members) > 1:
            cuts = [members.start, *(index + 1 for index in members[:-1] if shared[index] == stop), members.stop]
            left += [(range(*ends), start, parent) for ends in itertools.pairwise(cuts)]
    return spans


def _make_pack(readers: _Readers, multiple: int) -> Pack:
    spans, samples_of = _spans(list(readers)), list(readers.values())
    tokens: list[int] = []
    paths: list[list[int]] = [[] for _ in readers]  # Where each token of each input lies in the pack.
    for span in spans:
        for index in span.inputs:
            paths[index] += range(len(tokens), len(tokens) + len(span.tokens.ids))
        tokens += span.tokens.ids
    targets = [
        (path[at - 1], sample.ids[at], first + i)
        for path, samples in zip(paths, samples_of, strict=True)
        for sample, first in samples
        for i, at in enumerate(sample.targets)
    ]
    padding = -len(tokens) % multiple if tokens else multiple  # A sample of its own, with no target.
    table = [(len(span.tokens.ids), span.parent, sum(len(samples_of[i]) for i in span.inputs)) for span in spans]
    lengths, parents, counts = torch.tensor(table + [(padding, -1, 0)] * bool(padding)).T.contiguous()
    predictors, target_ids, target_order = torch.tensor(sorted(targets), dtype=torch.long).view(-1, 3).T.contiguous()
    rows, target_rows = predictors.unique(return_inverse=True)
    ids, routes = torch.tensor(tokens + [0] * padding), tuple(span.tokens.routes for span in spans)
    kept = {first + i: own for samples in samples_of for one, first in samples for i, own in enumerate(one.supports)}
    supports = tuple(kept[order] for order in target_order.tolist()) if kept else ()
    size = sum(map(len, paths))
    return Pack(ids, lengths, parents, counts, rows, target_rows, target_ids, target_order, supports, routes, size)
