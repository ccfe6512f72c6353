"""Episodes: what was played, and how it becomes samples."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

from nibble.core.messages import Ids, Sample
from nibble.core.scalars import LARGEST, is_usable, numbers_and_labels
from nibble.core.transcripts import Score
from nibble.core.turns import Message, Tool, assistant, user
from nibble.core.user.failures import Failure
from nibble.rollout.engines.interface import Reply
from nibble.rollout.settings import RolloutSettings


@dataclass(frozen=True)
class EpisodeSeeds:
    env: int
    """For `reset`. A group shares it."""
    sampling: int
    is_evaluation: bool = False
    """Whether the environment is made with `eval.args`, or with those of `eval_set`."""
    eval_set: str = ""
    """Its name in `eval.sets`. The episodes that are played together have one set, and one temperature."""
    temperature: float | None = None
    """In place of the rollout's. 0 is greedy."""
    progress: tuple[int, int] = field(default=(0, 1), compare=False)
    """The DAPO steps that are done, and all of them, for a reward that has a schedule."""


@dataclass(frozen=True)
class Turn:
    observation: str
    prompt: Ids
    reply: Reply
    action: str
    reward: float
    parent: int | None = None
    """The turn whose ids, with its reply, the prompt began with. `prompt` is then only the rest, to save memory."""
    thinking: str = ""
    """The part of the reply that the environment did not get."""
    calls: tuple[dict[str, Any], ...] = ()
    """The tools that the reply called, as `core.turns.tool_call` writes them."""
    mistake: str = ""
    """What was wrong with the reply's tool calls, if anything was."""
    messages: tuple[Message, ...] = ()
    """What the prompt added to its parent, or without one all its messages. Empty if that is just `observation`."""
    is_corrected: bool = False
    """Whether nibble answered its mistake with a tool error, so that neither environment nor agent saw it."""

    @property
    def shown(self) -> tuple[Message, ...]:
        return self.messages or (user(self.observation),)

    @property
    def said(self) -> Message:
        """The reply as a message. Wrong calls are in it only if a tool error follows them."""
        return assistant(self.action, self.thinking, () if self.mistake and not self.is_corrected else self.calls)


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
    """It then has no info. If no reply of its own can have caused that, it has no turns either, and is dropped."""
    system: str = ""
    """The system prompt."""
    labels: dict[str, str] = field(default_factory=dict)
    """The short strings in the last step's `info`."""
    assigned: float | None = None
    """Its reward, in place of what it earned, if it failed or was cut off. See `nibble.rollout.play.charges`."""
    task: dict[str, Any] = field(default_factory=dict)
    """Its row, if it was played from a file of tasks."""
    tools: tuple[Tool, ...] = ()
    """Those that its environment offered."""

    @classmethod
    def of(cls, seeds: EpisodeSeeds, turns: tuple[Turn, ...], stop_reason: str, settings: RolloutSettings) -> "Episode":
        return cls(seeds, turns, {}, stop_reason, settings.overlong_penalty(max(len(turn.reply.ids) for turn in turns)))

    @classmethod
    def dropped(cls, seeds: EpisodeSeeds, failure: Failure) -> "Episode":
        return cls(seeds, (), {}, failure.kind, failure=failure)

    def failed(self, failure: Failure) -> "Episode":
        if failure.is_collateral:
            return self.dropped(self.seeds, failure)
        return replace(self, info={}, labels={}, stop_reason=failure.kind, failure=failure)

    def scored(self, score: Score | Failure) -> "Episode":
        """With a reward for the whole of it, which its last turn earns."""
        if isinstance(score, Failure):
            return self.failed(score)
        if failure := unusable(score.reward, self.turns[-1]):
            return self.failed(failure)
        numbers, labels = numbers_and_labels(score.info)
        turns = (*self.turns[:-1], replace(self.turns[-1], reward=score.reward))
        return replace(self, turns=turns, info=self.info | numbers, labels=self.labels | labels)

    @property
    def is_cut(self) -> bool:
        """Whether one of nibble's limits ended it."""
        return self.stop_reason in ("token_budget", "episode_tokens")

    @property
    def has_ended(self) -> bool:
        """Whether its environment ended it."""
        return not (self.failure or self.is_cut)

    @property
    def branches(self) -> int:
        """How many of its turns no other continues."""
        return len(self.turns) - len({turn.parent for turn in self.turns} - {None})

    @property
    def earned(self) -> float:
        return math.fsum(turn.reward for turn in self.turns)

    @property
    def reward(self) -> float:
        return self.earned if self.assigned is None else self.assigned

    def samples(self, advantage: float | list[float] = 0.0, mask_truncated: bool = False) -> list[Sample]:
        """A sample for each branch. A reply that several branches hold carries its loss in only the first.

        `advantage` is the episode's, or each turn's.
        """
        parents, trained = {turn.parent for turn in self.turns}, set[int]()
        samples = []
        for last in (at for at in range(len(self.turns)) if at not in parents):
            ids, targets, logprobs, supports = list[int](), list[int](), list[float](), list[bytes]()
            turns: list[int] = []  # Each target's.
            for at in (line := lineage(self.turns, last)):
                turn = self.turns[at]
                ids += turn.prompt + turn.reply.ids
                if at not in trained and not (mask_truncated and turn.reply.truncated):
                    targets += range(len(ids) - len(turn.reply.ids), len(ids))
                    logprobs += turn.reply.logprobs
                    supports += turn.reply.supports
                    turns += [at] * len(turn.reply.ids)
            trained.update(line)
            routes = b"".join(self.turns[at].reply.routes for at in line)
            own = tuple(advantage[at] for at in turns) if isinstance(advantage, list) else advantage
            samples.append(Sample(tuple(ids), tuple(targets), tuple(logprobs), own, routes, tuple(supports)))
        return [sample for sample in samples if sample.targets]


def unusable(reward: float, turn: Turn) -> Failure | None:
    if is_usable(reward):
        return None
    beyond = f", which is beyond ±{LARGEST:g}" if math.isfinite(reward) else ""
    return Failure("non_finite_reward", f"its reward for {turn.action!r:.80} is {reward}{beyond}")


def lineage(turns: Sequence[Turn], last: int) -> list[int]:
    """`last` and the turns that it continues, the oldest first."""
    line = [last]
    while (parent := turns[line[-1]].parent) is not None:
        line.append(parent)
    return line[::-1]


def undropped(episodes: Sequence[Episode]) -> tuple[Episode, ...]:
    return tuple(episode for episode in episodes if episode.turns)


def unfailed(episodes: Sequence[Episode]) -> tuple[Episode, ...]:
    return tuple(episode for episode in episodes if not episode.failure)


def mean_info(episodes: Sequence[Episode]) -> dict[str, float]:
    """Each number's mean over the episodes that gave it.

    A flag is false where it is absent, or it would average 1. A number that a failure or a cut left out counts as the
    lower of 0 and the lowest.
    """
    means = {}
    for name in dict.fromkeys(name for episode in episodes for name in episode.info):
        values = [episode.info[name] for episode in episodes if name in episode.info]
        is_flag = name == "is_success" or isinstance(values[0], bool)
        unfinished = sum(name not in episode.info and not episode.has_ended for episode in episodes)
        absent = [0.0] * (len(episodes) - len(values)) if is_flag else [min(0.0, *values)] * unfinished
        means[name] = fmean(values + absent)
    return means
