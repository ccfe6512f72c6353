"""What an episode is worth when its environment failed, or when a limit cut it off. Neither may pay."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from nibble.rollout.play.episodes import Episode


def charged(
    episodes: Sequence[Episode], failure_reward: float | None = None, others: Sequence[Episode] = ()
) -> list[Episode]:
    """`episodes` are compared with each other. If none of them was played to its end, those of `others` stand in."""
    ended = [one for one in episodes if one.has_ended] or [one for one in others if one.has_ended]
    cuts = [_costs_to_come(one) for one in episodes if one.is_cut]
    ending = ending_cost(ended) if cuts else 0.0

    def for_the_cut(episode: Episode) -> Episode:
        # Nor may it gain on other cut episodes by having had fewer turns.
        spared = min(costs[len(episode.turns)] for costs in cuts if len(costs) > len(episode.turns))
        return replace(episode, assigned=episode.earned + ending + spared)

    priced = [for_the_cut(one) if one.is_cut else one for one in episodes]
    if failure_reward is None:
        beside = [one.earned if one.failure else one.reward for one in (*priced, *ended)]
        failure_reward = min(0.0, *beside) if beside else 0.0
    return [replace(one, assigned=failure_reward) if one.failure and one.turns else one for one in priced]


def ending_cost(episodes: Sequence[Episode]) -> float:
    """The most that one of them lost from any turn to its end, at most 0. A cut episode may have had all that ahead."""
    return min((min(_costs_to_come(one)) for one in episodes if one.has_ended), default=0.0)


def _costs_to_come(episode: Episode) -> list[float]:
    """After each number of turns, from none to all: the sum of the later rewards, where that is negative."""
    sums = accumulate((turn.reward for turn in reversed(episode.turns)), initial=0.0)
    return [min(total, 0.0) for total in sums][::-1]
