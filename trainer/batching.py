"""Packing samples to a token budget. Samples with the same input and routes share one pass through the model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from policy.errors import InputError
from policy.messages import Ids, Sample


@dataclass(frozen=True)
class Pack:
    """One micro-batch."""

    ids: Tensor
    """`[tokens]`: distinct inputs, end to end."""
    lengths: Tensor
    readers: Tensor
    """For each of `lengths`, how many samples share that input."""
    rows: Tensor
    """The tokens whose logits are needed, each once."""
    target_rows: Tensor
    """`[targets]`: the entry of `rows` that predicts each target, rising."""
    target_ids: Tensor
    target_order: Tensor
    """`[targets]`: each target's place among all targets of the samples, in the order given."""
    routes: tuple[bytes, ...]
    """Of each input but the padding."""

    def to(self, device: torch.device) -> "Pack":
        moved: dict[str, Any] = {name: value.to(device) for name, value in vars(self).items() if torch.is_tensor(value)}
        return replace(self, **moved)


class _Input(NamedTuple):
    ids: Ids
    routes: bytes


def _input_of(sample: Sample) -> _Input:
    """A token is predicted from the ones before it, so nothing from the last target on is input."""
    length, token_bytes = sample.targets[-1], len(sample.routes) // (len(sample.ids) - 1)
    return _Input(sample.ids[:length], sample.routes[: length * token_bytes])


def pack_samples(samples: Sequence[Sample], token_budget: int, ranks: int = 1, multiple: int = 1) -> list[Pack]:
    """Packs of even size, as many for each of `ranks`, even if some are empty. Each has a `multiple` of tokens."""
    readers: dict[_Input, list[tuple[Sample, int]]] = {}
    order = 0
    for sample in samples:
        readers.setdefault(_input_of(sample), []).append((sample, order))
        order += len(sample.targets)

    tokens = sum(len(given.ids) for given in readers)
    bins: list[list[_Input]] = [[] for _ in range(math.ceil(tokens / token_budget / ranks) * ranks)]
    sizes = [0] * len(bins)
    for given in sorted(readers, key=lambda given: len(given.ids), reverse=True):
        ids = given.ids
        if len(ids) > token_budget:
            raise InputError(
                f"a sample needs {len(ids)} tokens in one pass, but trainer.token_budget is {token_budget}: raise it"
            )
        if min(sizes) + len(ids) > token_budget:
            bins += [[] for _ in range(ranks)]
            sizes += [0] * ranks
        index = sizes.index(min(sizes))
        bins[index].append(given)
        sizes[index] += len(ids)
    return [_make_pack({given: readers[given] for given in inputs}, multiple) for inputs in bins]


def _make_pack(readers: dict[_Input, list[tuple[Sample, int]]], multiple: int) -> Pack:
    tokens: list[int] = []
    targets = []
    for (ids, _), samples in readers.items():
        for sample, first in samples:
            targets += [(len(tokens) + at - 1, sample.ids[at], first + i) for i, at in enumerate(sample.targets)]
        tokens += ids
    padding = -len(tokens) % multiple if tokens else multiple  # A sample of its own, with no target.
    lengths = torch.tensor([len(ids) for ids, _ in readers] + [padding] * bool(padding))
    counts = torch.tensor([len(samples) for samples in readers.values()] + [0] * bool(padding))
    routes = tuple(given.routes for given in readers)
    predictors, target_ids, target_order = torch.tensor(sorted(targets), dtype=torch.long).view(-1, 3).T.contiguous()
    rows, target_rows = predictors.unique(return_inverse=True)
    return Pack(
        torch.tensor(tokens + [0] * padding), lengths, counts, rows, target_rows, target_ids, target_order, routes
    )
