"""Episodes: what was played, and how it becomes samples."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from policy.messages import Ids, Sample
from rollout.engine import Reply


@dataclass(frozen=True)
class EpisodeSeeds:
    env: int
    """For `reset`. A group shares it."""
    sampling: int


@dataclass(frozen=True)
class Turn:
    observation: str
    prompt: Ids
    reply: Reply
    action: str
    reward: float
    continues: bool = False
    """Whether the prompt began with the whole turn before. `prompt` is then only the rest, to save memory."""


@dataclass(frozen=True)
class Episode:
    seeds: EpisodeSeeds
    turns: tuple[Turn, ...]
    info: dict[str, float]
    """The numbers and flags in the last step's `info`."""
    is_over_budget: bool = False
    """Whether it was ended because another turn would not fit one pass of the trainer."""

    @property
    def reward(self) -> float:
        return math.fsum(turn.reward for turn in self.turns)

    def samples(self, advantage: float = 0.0) -> list[Sample]:
        """A sample for each turn, except that a turn whose prompt extends the turn before joins its sample."""
        samples: list[Sample] = []
        for turn in self.turns:
            before = samples.pop() if turn.continues else Sample((), ())
            ids = before.ids + turn.prompt + turn.reply.ids
            targets = before.targets + tuple(range(len(ids) - len(turn.reply.ids), len(ids)))
            logprobs, routes = before.engine_logprobs + turn.reply.logprobs, before.routes + turn.reply.routes
            samples.append(Sample(ids, targets, logprobs, advantage, routes))
        return samples


def mean_info(episodes: Sequence[Episode]) -> dict[str, float]:
    """Each number's mean over the episodes that gave it. A flag is false where it is absent, or it would average 1."""
    means = {}
    for name in dict.fromkeys(name for episode in episodes for name in episode.info):
        values = [episode.info[name] for episode in episodes if name in episode.info]
        is_flag = name == "is_success" or isinstance(values[0], bool)
        means[name] = math.fsum(values) / len(episodes if is_flag else values)
    return means
