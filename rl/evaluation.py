"""Measuring a policy on episodes that it is not trained on."""

from collections.abc import Sequence
from pathlib import Path

from rollout.episodes import Episode, mean, mean_info, undropped
from rollout.groups import group_seeds
from rollout.rollouts import Rollouts


def play_evaluation(rollouts: Rollouts, episodes: int, seed: int) -> list[Episode]:
    """Every evaluation of a run uses the same seeds, so that two of them differ only by the policy."""
    return rollouts.play([group_seeds(1, seed, "eval", number)[0] for number in range(episodes)])


def evaluation_metrics(episodes: Sequence[Episode]) -> dict[str, float]:
    left = undropped(episodes)
    numbers = {f"eval/{name}": value for name, value in mean_info(left).items() if name != "reward"}
    dropped = (len(episodes) - len(left)) / len(episodes)
    return {"eval/reward": mean([episode.reward for episode in left]), **numbers, "eval/dropped_ratio": dropped}


def film_best(rollouts: Rollouts, episodes: Sequence[Episode], path: Path) -> None:
    path.write_bytes(rollouts.film(max(undropped(episodes), key=lambda episode: episode.reward)))
