"""From groups of episodes to samples with advantages."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, chain

import numpy as np

from nibble.core.messages import Sample
from nibble.rollout.play.groups import Group

_EPSILON = 1e-6


def advantages(rewards: Sequence[float], scaled: bool = True) -> list[float]:
    values = np.array(rewards, dtype=np.float64)
    if values.max() == values.min():  # The mean of equal floats can differ from them by a rounding error.
        return [0.0] * len(values)
    return ((values - values.mean()) / (values.std(ddof=1) + _EPSILON if scaled else 1)).tolist()


def turn_advantages(group: Group, discount: float, scaled: bool = True) -> list[list[float]]:
    """For each episode, each turn's discounted return against the group's at the same turn.

    An episode that has ended stands in with its last return. So with a discount of 1, and a reward only at the end,
    every turn has its episode's plain advantage.
    """
    paid = [[turn.reward for turn in episode.turns] for episode in group.episodes]
    if group.is_constant:
        return [[0.0] * len(own) for own in paid]
    totals, has_ended = np.array(_shaped_rewards(group)), np.array([episode.has_ended for episode in group.episodes])
    for own, episode, total in zip(paid, group.episodes, totals, strict=True):
        own[-1] += total - episode.earned  # A charge or a penalty.
    returns = _returns(paid, discount)
    for at in np.flatnonzero(~has_ended):  # Or it would pay to put off a charge, or to fail before a cost is due.
        returns[at] = np.vstack([returns[at], returns[has_ended & (totals >= totals[at])]]).min(axis=0)
    spread = returns.var(axis=0, ddof=1).mean() ** 0.5 + _EPSILON if scaled else 1
    return [row[: len(own)].tolist() for row, own in zip((returns - returns.mean(axis=0)) / spread, paid, strict=True)]


def with_advantages(
    groups: Sequence[Group], scaled: bool = True, mask_truncated: bool = False, discount: float | None = None
) -> list[Sample]:
    """An episode whose replies are masked still counts in its group's mean."""

    def of(group: Group) -> Sequence[float | list[float]]:
        if discount is None:
            return advantages(_shaped_rewards(group), scaled)
        return turn_advantages(group, discount, scaled)

    rated = (zip(group.episodes, of(group), strict=True) for group in groups)
    return [
        replace(sample, episode=number)
        for number, (episode, advantage) in enumerate(chain.from_iterable(rated))
        for sample in episode.samples(advantage, mask_truncated)
    ]


def truncated_share(groups: Sequence[Group]) -> float:
    """Of the sampled tokens, those in replies that were cut off."""
    replies = [turn.reply for group in groups for episode in group.episodes for turn in episode.turns]
    return sum(len(one.ids) for one in replies if one.truncated) / max(sum(len(one.ids) for one in replies), 1)


def _shaped_rewards(group: Group) -> list[float]:
    """A constant group is left constant: alone, the smallest penalty would be normalized into a full advantage."""
    return group.rewards if group.is_constant else [episode.reward - episode.penalty for episode in group.episodes]


def _returns(paid: Sequence[Sequence[float]], discount: float) -> np.ndarray:
    """`[episodes, most turns]`, from each turn's reward."""
    backwards = (list(accumulate(reversed(own), lambda later, now: now + discount * later)) for own in paid)
    return np.array([np.pad(own[::-1], (0, max(map(len, paid)) - len(own)), "edge") for own in backwards])
