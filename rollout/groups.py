"""Groups of episodes, and DAPO's dynamic sampling."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

from policy.seeds import derive_seed
from rollout.episodes import Episode, EpisodeSeeds, mean_info
from rollout.settings import GroupSettings

ENV_SEED_LIMIT = 2**31  # Environments hand their seed to libraries that take no more.

Play = Callable[[Sequence[EpisodeSeeds]], list[Episode]]


@dataclass(frozen=True)
class Group:
    episodes: tuple[Episode, ...]

    @property
    def rewards(self) -> list[float]:
        return [episode.reward for episode in self.episodes]

    @property
    def is_constant(self) -> bool:
        return max(self.rewards) == min(self.rewards)


@dataclass(frozen=True)
class Collection:
    """A step's groups."""

    drawn: tuple[Group, ...]
    kept: tuple[Group, ...]

    def metrics(self) -> dict[str, float]:
        """Over all that was drawn: what was kept leaves out the groups that always win."""
        episodes = [episode for group in self.drawn for episode in group.episodes]
        replies = [turn.reply for episode in episodes for turn in episode.turns]
        return {
            "rollout/raw_reward": fmean(episode.reward for episode in episodes),
            "rollout/log_probs": fmean(logprob for reply in replies for logprob in reply.logprobs),
            "rollout/response_len/mean": sum(len(reply.ids) for reply in replies) / len(episodes),
            "rollout/truncated_ratio": fmean(reply.truncated for reply in replies),
            "rollout/over_budget_ratio": fmean(episode.is_over_budget for episode in episodes),
            "rollout/constant_groups": fmean(group.is_constant for group in self.drawn),
            "rollout/kept_groups": len(self.kept),
            **{f"env/{name}": value for name, value in mean_info(episodes).items()},
        }


def group_seeds(size: int, *purpose: int | str) -> list[EpisodeSeeds]:
    return [EpisodeSeeds(derive_seed(*purpose) % ENV_SEED_LIMIT, derive_seed(*purpose, i)) for i in range(size)]


def collect_groups(play: Play, settings: GroupSettings, seed: int, step: int) -> Collection:
    drawn: list[Group] = []
    kept: list[Group] = []
    size = settings.group_size
    for _ in range(settings.max_rounds):
        numbers = range(len(drawn), len(drawn) + settings.groups - len(kept))
        episodes = play([seeds for number in numbers for seeds in group_seeds(size, seed, "dapo", step, number)])
        groups = [Group(tuple(episodes[start : start + size])) for start in range(0, len(episodes), size)]
        drawn += groups
        kept += [group for group in groups if not (settings.dynamic_sampling and group.is_constant)]
        if len(kept) == settings.groups:
            break
    return Collection(tuple(drawn), tuple(kept))
