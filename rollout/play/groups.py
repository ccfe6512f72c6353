"""Groups of episodes, and DAPO's dynamic sampling."""

from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, replace
from itertools import batched
from statistics import fmean, pstdev
from typing import Self

from nibble.core.seeds import derive_seed
from nibble.rollout.play.charges import charged, ending_cost
from nibble.rollout.play.drops import DropWatch
from nibble.rollout.play.episodes import Episode, EpisodeSeeds, mean_info, undropped
from nibble.rollout.play.epochs import ENV_SEED_LIMIT, TaskOrder
from nibble.rollout.settings import GroupSettings

Play = Callable[[Sequence[EpisodeSeeds]], list[Episode]]
Start = Callable[[Sequence[EpisodeSeeds]], list[Future[Episode]]]


@dataclass(frozen=True)
class Group:
    """Episodes from one `reset` seed, whose rewards are compared with each other."""

    episodes: tuple[Episode, ...]
    """Without those that were dropped."""
    dropped: tuple[Episode, ...] = ()

    @classmethod
    def of(cls, played: Sequence[Episode], failure_reward: float | None = None, step: Sequence[Episode] = ()) -> Self:
        """`step` is all that its step has played so far."""
        return cls(undropped(charged(played, failure_reward, step)), tuple(one for one in played if not one.turns))

    @property
    def rewards(self) -> list[float]:
        """Without shaping."""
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
    next_order: TaskOrder | None = None
    """Where the next step's tasks begin. A spare group that was not drawn has not used up its task."""

    def metrics(self) -> dict[str, float]:
        """Over all that was drawn: what was kept leaves out the groups that always win."""
        episodes = [episode for group in self.drawn for episode in group.episodes]
        replies = [turn.reply for episode in episodes for turn in episode.turns]
        dropped = sum(len(group.dropped) for group in self.drawn)
        failed = dropped + sum(episode.failure is not None for episode in episodes)
        comparable = max(sum(group.is_comparable for group in self.drawn), 1)
        rewards = [episode.reward for episode in episodes]
        # A group's episodes share a task, so the groups are the independent draws.
        means = [fmean(group.rewards) for group in self.drawn if group.episodes]
        return {
            "rollout/raw_reward": fmean(rewards),
            **({"rollout/reward_error": standard_error(means)} if len(means) > 1 else {}),
            "rollout/reward_min": min(rewards),
            "rollout/reward_max": max(rewards),
            "rollout/overlong_penalty": fmean(episode.penalty for episode in episodes),
            "rollout/log_probs": fmean(logprob for reply in replies for logprob in reply.logprobs),
            "rollout/response_len/mean": sum(len(reply.ids) for reply in replies) / len(episodes),
            "rollout/truncated_ratio": fmean(reply.truncated for reply in replies),
            "rollout/branches": fmean(episode.branches for episode in episodes),
            **_tool_metrics(episodes),
            "rollout/over_budget_ratio": fmean(episode.stop_reason == "token_budget" for episode in episodes),
            "rollout/capped_ratio": fmean(episode.stop_reason == "episode_tokens" for episode in episodes),
            **({"rollout/ending_cost": cost} if (cost := ending_cost(episodes)) else {}),
            "rollout/dropped_ratio": failed / (dropped + len(episodes)),
            "rollout/constant_groups": sum(group.is_constant for group in self.drawn) / comparable,
            "rollout/identical_groups": sum(group.is_identical for group in self.drawn) / comparable,
            "rollout/drawn_groups": len(self.drawn),
            "rollout/kept_groups": len(self.kept),
            "rollout/version_lag": self.version_lag,
            **({"rollout/epoch": self.next_order.epochs} if self.next_order else {}),
            **{f"env/{name}": value for name, value in mean_info(episodes).items()},
        }


def _tool_metrics(episodes: Sequence[Episode]) -> dict[str, float]:
    turns = [turn for episode in episodes for turn in episode.turns]
    if not (any(episode.tools for episode in episodes) or any(turn.calls or turn.mistake for turn in turns)):
        return {}
    return {
        "rollout/tool_calls": sum(len(turn.calls) for turn in turns if not turn.mistake) / len(episodes),
        "rollout/malformed_ratio": fmean(bool(turn.mistake) for turn in turns),
    }


def standard_error(values: Sequence[float]) -> float:
    """Of their mean."""
    return pstdev(values) / max(len(values) - 1, 1) ** 0.5


def group_seeds(size: int, *purpose: int | str) -> list[EpisodeSeeds]:
    return [EpisodeSeeds(derive_seed(*purpose) % ENV_SEED_LIMIT, derive_seed(*purpose, i)) for i in range(size)]


def step_seeds(
    settings: GroupSettings, seed: int, step: int, numbers: range, order: TaskOrder | None = None
) -> list[EpisodeSeeds]:
    """Of these groups of a step, end to end. With `order`, each group has the next of its tasks."""
    seeds = []
    for number in numbers:
        group = group_seeds(settings.group_size, seed, "dapo", step, number)
        reset_seed = order.reset_seed(number) if order else group[0].env
        seeds += [replace(own, env=reset_seed) for own in group]
    return seeds


def collect_groups(
    play: Play,
    settings: GroupSettings,
    seed: int,
    step: int,
    drops: DropWatch | None = None,
    failure_reward: float | None = None,
    order: TaskOrder | None = None,
) -> Collection:
    """Groups are taken in the order of their numbers, never of their ends, which would favour short episodes."""
    drops = drops or DropWatch()
    played: list[Episode] = []
    drawn: list[Group] = []
    kept: list[Group] = []
    for _ in range(settings.max_rounds):
        numbers = range(len(drawn), len(drawn) + settings.groups - len(kept))
        episodes = play(step_seeds(settings, seed, step, numbers, order))
        played += episodes
        drops.check(played, f"step {step}")
        groups = [Group.of(own, failure_reward, played) for own in batched(episodes, settings.group_size, strict=True)]
        drawn += groups
        kept += [group for group in groups if group.is_kept(settings)]
        if len(kept) == settings.groups or not settings.dynamic_sampling:
            break
    drops.report(played, f"step {step}")
    return Collection(tuple(drawn), tuple(kept), next_order=order and order.after(len(drawn)))


class DrawAhead:
    """A `play` for `collect_groups`. With `has_spares` it starts groups early, and the caller aborts what is left."""

    def __init__(
        self,
        start: Start,
        settings: GroupSettings,
        seed: int,
        step: int,
        has_spares: bool = True,
        order: TaskOrder | None = None,
    ) -> None:
        self._start, self._settings, self._step, self.has_spares = start, settings, (seed, step), has_spares
        self._order = order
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
        if not (self.has_spares and settings.dynamic_sampling):
            return []
        groups = list(batched(self._episodes, settings.group_size, strict=True))
        whole = [Group.of([ended[own] for own in group]) for group in groups if ended.keys() >= {*group}]
        useless = sum(not group.is_kept(settings) for group in whole)
        wanted = min(settings.groups + useless + settings.draw_ahead, settings.groups * settings.max_rounds)
        return step_seeds(settings, *self._step, range(len(groups), wanted), self._order)

    def _add(self, seeds: Sequence[EpisodeSeeds]) -> bool:
        new = [own for own in seeds if own not in self._episodes]
        self._episodes.update(zip(new, self._start(new), strict=True))
        return bool(new)
