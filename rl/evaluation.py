"""Measuring a policy on episodes that it is not trained on."""

from collections.abc import Sequence
from pathlib import Path

from policy.seeds import derive_seed
from rollout.episodes import Episode, EpisodeSeeds, mean, mean_info, undropped
from rollout.groups import ENV_SEED_LIMIT
from rollout.rollouts import Rollouts


def play_evaluation(rollouts: Rollouts, episodes: int, seed: int) -> list[Episode]:
    """Every evaluation of a run uses the same seeds, so that two of them differ only by the policy.

    The environment's are consecutive, so one that takes its task by the seed's remainder plays each in turn.
    """
    first = derive_seed(seed, "eval") % (ENV_SEED_LIMIT // 2)
    return rollouts.play([EpisodeSeeds(first + n, derive_seed(seed, "eval", n, 0), True) for n in range(episodes)])


def evaluation_metrics(episodes: Sequence[Episode], section: str = "eval") -> dict[str, float]:
    left = undropped(episodes)
    numbers = {name: value for name, value in mean_info(left).items() if name != "reward"}
    dropped = (len(episodes) - len(left)) / len(episodes)
    metrics = {"reward": mean([episode.reward for episode in left]), **numbers, "dropped_ratio": dropped}
    return {f"{section}/{name}": value for name, value in metrics.items()}


def film_best(rollouts: Rollouts, episodes: Sequence[Episode], path: Path) -> None:
    path.write_bytes(rollouts.film(max(undropped(episodes), key=lambda episode: episode.reward)))
