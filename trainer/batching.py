"""Packing samples to a token budget. Samples with the same input share one pass through the model."""

import math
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
    """`[targets]`: the entry of `rows` that predicts each target, rising."""
    target_ids: Tensor
    target_order: Tensor
    """`[targets]`: each target's place among all targets of the samples, in the order given."""

    def to(self, device: torch.device) -> "Pack":
        return Pack(*(tensor.to(device) for tensor in vars(self).values()))


def pack_samples(samples: Sequence[Sample], token_budget: int, ranks: int = 1, multiple: int = 1) -> list[Pack]:
    """Packs of even size, as many for each of `ranks`, even if some are empty. Each has a `multiple` of tokens."""
    # A token is predicted from the ones before it, so nothing from the last target on is input.
    readers: dict[Ids, list[tuple[Sample, int]]] = {}
    order = 0
    for sample in samples:
        readers.setdefault(sample.ids[: sample.targets[-1]], []).append((sample, order))
        order += len(sample.targets)

    bins: list[list[Ids]] = [[] for _ in range(math.ceil(sum(map(len, readers)) / token_budget / ranks) * ranks)]
    sizes = [0] * len(bins)
    for ids in sorted(readers, key=len, reverse=True):
        if len(ids) > token_budget:
            raise InputError(
                f"a sample needs {len(ids)} tokens in one pass, but trainer.token_budget is {token_budget}: raise it"
            )
        if min(sizes) + len(ids) > token_budget:
            bins += [[] for _ in range(ranks)]
            sizes += [0] * ranks
        index = sizes.index(min(sizes))
        bins[index].append(ids)
        sizes[index] += len(ids)
    return [_make_pack({ids: readers[ids] for ids in inputs}, multiple) for inputs in bins]


def _make_pack(readers: dict[Ids, list[tuple[Sample, int]]], multiple: int) -> Pack:
    tokens: list[int] = []
    targets = []
    for ids, samples in readers.items():
        for sample, first in samples:
            targets += [(len(tokens) + at - 1, sample.ids[at], first + i) for i, at in enumerate(sample.targets)]
        tokens += ids
    padding = -len(tokens) % multiple if tokens else multiple  # A sample of its own, with no target.
    lengths = torch.tensor([len(ids) for ids in readers] + [padding] * bool(padding))
    predictors, target_ids, target_order = torch.tensor(sorted(targets), dtype=torch.long).view(-1, 3).T.contiguous()
    rows, target_rows = predictors.unique(return_inverse=True)
    return Pack(torch.tensor(tokens + [0] * padding), lengths, rows, target_rows, target_ids, target_order)
