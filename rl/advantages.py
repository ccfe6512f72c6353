"""From groups of episodes to samples with advantages."""

from collections.abc import Sequence

import numpy as np

from policy.messages import Sample
from rollout.groups import Group

_EPSILON = 1e-6


def advantages(rewards: Sequence[float]) -> list[float]:
    values = np.array(rewards, dtype=np.float64)
    if values.max() == values.min():  # The mean of equal floats can differ from them by a rounding error.
        return [0.0] * len(values)
    return ((values - values.mean()) / (values.std(ddof=1) + _EPSILON)).tolist()


def with_advantages(groups: Sequence[Group]) -> list[Sample]:
    return [
        sample
        for group in groups
        for episode, advantage in zip(group.episodes, advantages(group.rewards), strict=True)
        for sample in episode.samples(advantage)
    ]
