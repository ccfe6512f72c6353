"""Episodes: what was played, and how it becomes samples."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Literal

from policy.messages import Ids, Sample
from rollout.engine import Reply


@dataclass(frozen=True)
class EpisodeSeeds:
    env: int
    """For `reset`. A group shares it."""
    sampling: int
    is_evaluation: bool = False
    """Whether the environment is made with `eval.args`."""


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
class Failure:
    """How the environment misbehaved."""

    kind: Literal["raised", "hung", "non_finite_reward"]
    cause: str
    """One line."""
    traceback: str = ""

    def __str__(self) -> str:
        return f"{self.cause}\n{self.traceback}".rstrip()


@dataclass(frozen=True)
class Episode:
    seeds: EpisodeSeeds
    turns: tuple[Turn, ...]
    info: dict[str, float]
    """The numbers and flags in the last step's `info`."""
    stop_reason: str = "terminated"
    """Or `truncated` by the environment, `token_budget`, `episode_tokens`, or the kind of its failure."""
    penalty: float = 0.0
    """For an overlong reply. Only advantages see it."""
    failure: Failure | None = None
    """Why it was dropped. It then has no turns and no info, so that nothing of it can be trained on."""
    system: str = ""
    """The system prompt."""
    labels: dict[str, str] = field(default_factory=dict)
    """The short strings in the last step's `info`."""

    @property
    def is_over_budget(self) -> bool:
        """Whether it was ended because another turn would not fit one pass of the trainer."""
        return self.stop_reason == "token_budget"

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


def undropped(episodes: Sequence[Episode]) -> tuple[Episode, ...]:
    return tuple(episode for episode in episodes if not episode.failure)


def mean(values: Sequence[float]) -> float:
    """`statistics.fmean`, also of values whose sum is too large for a float."""
    try:
        return math.fsum(values) / len(values)
    except OverflowError:
        return float(sum(map(Fraction, values)) / len(values))


def mean_info(episodes: Sequence[Episode]) -> dict[str, float]:
    """Each number's mean over the episodes that gave it. A flag is false where it is absent, or it would average 1."""
    means = {}
    for name in dict.fromkeys(name for episode in episodes for name in episode.info):
        values = [episode.info[name] for episode in episodes if name in episode.info]
        is_flag = name == "is_success" or isinstance(values[0], bool)
        means[name] = mean(values + [0.0] * (len(episodes) - len(values)) if is_flag else values)
    return means
