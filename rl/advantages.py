"""From groups of episodes to samples with advantages."""

import math
from collections.abc import Sequence

import numpy as np

from policy.messages import Sample
from rollout.groups import Group

_EPSILON = 1e-6


def advantages(rewards: Sequence[float]) -> list[float]:
    values = np.array(rewards, dtype=np.float64)
    if values.max() == values.min():  # The mean of equal floats can differ from them by a rounding error.
        return [0.0] * len(values)
    # Squares overflow from 1e154. Dividing by a power of two rounds nothing, so it changes no result.
    scale = 2.0 ** -max(math.frexp(np.abs(values).max())[1], 0)
    values *= scale
    return ((values - values.mean()) / (values.std(ddof=1) + _EPSILON * scale)).tolist()


def with_advantages(groups: Sequence[Group]) -> list[Sample]:
    return [
        sample
        for group in groups
        for episode, advantage in zip(group.episodes, advantages(_shaped_rewards(group)), strict=True)
        for sample in episode.samples(advantage)
    ]


def _shaped_rewards(group: Group) -> list[float]:
    """A constant group is left constant: alone, the smallest penalty would be normalized into a full advantage."""
    return group.rewards if group.is_constant else [episode.reward - episode.penalty for episode in group.episodes]
