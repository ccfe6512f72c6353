"""Packing samples to a token budget. Samples with the same input share one pass through the model."""

from collections.abc import Sequence
from dataclasses import dataclass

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
    rows: Tensor
    """The tokens whose logits are needed, each once."""
    target_rows: Tensor
    """`[targets]`: the entry of `rows` that predicts each target."""
    target_ids: Tensor
    target_order: Tensor
    """`[targets]`: each target's place among all targets of the samples, in the order given."""


def pack_samples(samples: Sequence[Sample], token_budget: int) -> list[Pack]:
    # A token is predicted from the ones before it, so nothing from the last target on is input.
    readers: dict[Ids, list[tuple[Sample, int]]] = {}
    order = 0
    for sample in samples:
        readers.setdefault(sample.ids[: sample.targets[-1]], []).append((sample, order))
        order += len(sample.targets)

    bins: list[list[Ids]] = []
    room: list[int] = []
    for ids in sorted(readers, key=len, reverse=True):
        if len(ids) > token_budget:
            raise InputError(
                f"a sample needs {len(ids)} tokens in one pass, but trainer.token_budget is {token_budget}: raise it"
            )
        index = next((index for index, free in enumerate(room) if free >= len(ids)), len(bins))
        if index == len(bins):
            bins.append([])
            room.append(token_budget)
        bins[index].append(ids)
        room[index] -= len(ids)
    return [_make_pack({ids: readers[ids] for ids in inputs}) for inputs in bins]


def _make_pack(readers: dict[Ids, list[tuple[Sample, int]]]) -> Pack:
    tokens: list[int] = []
    targets = []
    for ids, samples in readers.items():
        for sample, first in samples:
            targets += [(len(tokens) + at - 1, sample.ids[at], first + i) for i, at in enumerate(sample.targets)]
        tokens += ids
    predictors, target_ids, target_order = torch.tensor(targets).T
    rows, target_rows = predictors.unique(return_inverse=True)
    lengths = torch.tensor([len(ids) for ids in readers])
    return Pack(torch.tensor(tokens), lengths, rows, target_rows, target_ids, target_order)
