"""Groups of episodes, and DAPO's dynamic sampling."""

from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from itertools import batched
from statistics import fmean, pstdev
from typing import Self

from policy.seeds import derive_seed
from rollout.drops import DropWatch
from rollout.episodes import Episode, EpisodeSeeds, mean, mean_info, undropped
from rollout.settings import GroupSettings

ENV_SEED_LIMIT = 2**31  # Environments hand their seed to libraries that take no more.

Play = Callable[[Sequence[EpisodeSeeds]], list[Episode]]
Start = Callable[[Sequence[EpisodeSeeds]], list[Future[Episode]]]


@dataclass(frozen=True)
class Group:
    episodes: tuple[Episode, ...]
    """Without those that were dropped."""
    dropped: tuple[Episode, ...] = ()

    @classmethod
    def of(cls, played: Sequence[Episode]) -> Self:
        return cls(undropped(played), tuple(episode for episode in played if episode.failure))

    @property
    def rewards(self) -> list[float]:
        """The environment's own, without shaping."""
        return [episode.reward for episode in self.episodes]

    @property
    def is_comparable(self) -> bool:
        """A lone episode is no better or worse than any other, and says nothing of the policy's variety."""
        return len(self.episodes) >= 2

    @property
    def is_constant(self) -> bool:
        return self.is_comparable and max(self.rewards) == min(self.rewards)

    @property
    def is_identical(self) -> bool:
        """Whether every episode sampled the same ids, turn for turn."""
        sampled = {tuple(turn.reply.ids for turn in episode.turns) for episode in self.episodes}
        return self.is_comparable and len(sampled) == 1

    def is_kept(self, settings: GroupSettings) -> bool:
        return self.is_comparable and not (settings.dynamic_sampling and self.is_constant)


@dataclass(frozen=True)
class Collection:
    """A step's groups."""

    drawn: tuple[Group, ...]
    kept: tuple[Group, ...]
    version_lag: int = 0
    """How many steps older their adapter is than the one that will learn from them."""

    def metrics(self) -> dict[str, float]:
        """Over all that was drawn: what was kept leaves out the groups that always win."""
        episodes = [episode for group in self.drawn for episode in group.episodes]
        replies = [turn.reply for episode in episodes for turn in episode.turns]
        dropped = sum(len(group.dropped) for group in self.drawn)
        comparable = max(sum(group.is_comparable for group in self.drawn), 1)
        rewards = [episode.reward for episode in episodes]
        # A group's episodes share a task, so the groups are the independent draws.
        means = [mean(group.rewards) for group in self.drawn if group.episodes]
        return {
            "rollout/raw_reward": mean(rewards),
            **({"rollout/reward_error": standard_error(means)} if len(means) > 1 else {}),
            "rollout/reward_min": min(rewards),
            "rollout/reward_max": max(rewards),
            "rollout/overlong_penalty": fmean(episode.penalty for episode in episodes),
            "rollout/log_probs": fmean(logprob for reply in replies for logprob in reply.logprobs),
            "rollout/response_len/mean": sum(len(reply.ids) for reply in replies) / len(episodes),
            "rollout/truncated_ratio": fmean(reply.truncated for reply in replies),
            "rollout/over_budget_ratio": fmean(episode.is_over_budget for episode in episodes),
            "rollout/capped_ratio": fmean(episode.stop_reason == "episode_tokens" for episode in episodes),
            "rollout/dropped_ratio": dropped / (dropped + len(episodes)),
            "rollout/constant_groups": sum(group.is_constant for group in self.drawn) / comparable,
            "rollout/identical_groups": sum(group.is_identical for group in self.drawn) / comparable,
            "rollout/drawn_groups": len(self.drawn),
            "rollout/kept_groups": len(self.kept),
            "rollout/version_lag": self.version_lag,
            **{f"env/{name}": value for name, value in mean_info(episodes).items()},
        }


def standard_error(values: Sequence[float]) -> float:
    """Of their mean."""
    return pstdev(values) / max(len(values) - 1, 1) ** 0.5


def group_seeds(size: int, *purpose: int | str) -> list[EpisodeSeeds]:
    return [EpisodeSeeds(derive_seed(*purpose) % ENV_SEED_LIMIT, derive_seed(*purpose, i)) for i in range(size)]


def step_seeds(settings: GroupSettings, seed: int, step: int, numbers: range) -> list[EpisodeSeeds]:
    """Of these groups of a step, end to end."""
    return [seeds for number in numbers for seeds in group_seeds(settings.group_size, seed, "dapo", step, number)]


def collect_groups(
    play: Play, settings: GroupSettings, seed: int, step: int, drops: DropWatch | None = None
) -> Collection:
    """Groups are taken in the order of their numbers, never of their ends, which would favour short episodes."""
    drops = drops or DropWatch()
    played: list[Episode] = []
    drawn: list[Group] = []
    kept: list[Group] = []
    for _ in range(settings.max_rounds):
        episodes = play(step_seeds(settings, seed, step, range(len(drawn), len(drawn) + settings.groups - len(kept))))
        played += episodes
        drops.check(played, f"step {step}")
        groups = list(map(Group.of, batched(episodes, settings.group_size, strict=True)))
        drawn += groups
        kept += [group for group in groups if group.is_kept(settings)]
        if len(kept) == settings.groups or not settings.dynamic_sampling:
            break
    drops.report(played, f"step {step}")
    return Collection(tuple(drawn), tuple(kept))


class DrawAhead:
    """A `play` for `collect_groups` that starts groups before they are asked for. The caller aborts what is left."""

    def __init__(self, start: Start, settings: GroupSettings, seed: int, step: int) -> None:
        self._start, self._settings, self._step = start, settings, (seed, step)
        self._episodes: dict[EpisodeSeeds, Future[Episode]] = {}

    def play(self, seeds: Sequence[EpisodeSeeds]) -> list[Episode]:
        while True:
            self._add(seeds)
            running = {future for future in self._episodes.values() if not future.done()}
            ended = {own: future.result() for own, future in self._episodes.items() if future not in running}
            if all(own in ended for own in seeds):
                return [ended[own] for own in seeds]
            if not self._add(self._spare_seeds(ended)):
                wait(running, return_when=FIRST_COMPLETED)

    def _spare_seeds(self, ended: dict[EpisodeSeeds, Episode]) -> list[EpisodeSeeds]:
        """A group that has turned out to teach nothing is replaced at once, even while its round goes on."""
        settings = self._settings
        if not settings.dynamic_sampling:
            return []
        groups = list(batched(self._episodes, settings.group_size, strict=True))
        whole = [Group.of([ended[own] for own in group]) for group in groups if ended.keys() >= {*group}]
        useless = sum(not group.is_kept(settings) for group in whole)
        wanted = min(settings.groups + useless + settings.draw_ahead, settings.groups * settings.max_rounds)
        return step_seeds(settings, *self._step, range(len(groups), wanted))

    def _add(self, seeds: Sequence[EpisodeSeeds]) -> bool:
        new = [own for own in seeds if own not in self._episodes]
        self._episodes.update(zip(new, self._start(new), strict=True))
        return bool(new)
