"""An evaluation's numbers. The samples of a task are alike, so the tasks are the independent draws."""

import functools
import math
from collections.abc import Mapping, Sequence
from itertools import groupby
from statistics import fmean

from nibble.core.progress import log
from nibble.rl.watch.cut_steps import with_cuts_charged
from nibble.rollout.play.charges import ending_cost
from nibble.rollout.play.episodes import Episode, mean_info, undropped, unfailed
from nibble.rollout.play.groups import standard_error

_FULL_MARKS = 1 - 1e-9  # Weights that add up to 1 may fall short by their rounding.


def section_of(eval_set: str, section: str = "eval") -> str:
    return f"{section}/{eval_set}" if eval_set else section


def metrics_of_sets(played: Mapping[str, Sequence[Episode]], samples: int, section: str = "eval") -> dict[str, float]:
    """What has no set's name is of the unnamed set, or without one, the mean of the named sets."""
    means = {name: evaluation_metrics(episodes) | _pass_rates(episodes, samples) for name, episodes in played.items()}
    errors = {name: standard_error(task_rewards(episodes)) for name, episodes in played.items()}
    if "" not in played:
        means = {"": _mean_of(list(means.values()))} | means
        errors = {"": math.hypot(*errors.values()) / len(errors)} | errors
    metrics: dict[str, float] = {}
    for name, own in means.items():
        metrics |= {section_of(name, section) + key.removeprefix("eval"): value for key, value in own.items()}
    return metrics | {f"noise/{section_of(name, section)}": error for name, error in errors.items()}


def evaluation_metrics(episodes: Sequence[Episode], section: str = "eval") -> dict[str, float]:
    left = undropped(episodes)
    numbers = {name: value for name, value in mean_info(left).items() if name != "reward"}
    dropped = (len(episodes) - len(unfailed(episodes))) / len(episodes)
    metrics = {"reward": fmean([episode.reward for episode in left]), **numbers, "dropped_ratio": dropped}
    if cut := sum(episode.is_cut for episode in left):
        metrics["cut_ratio"] = cut / len(left)
    if cost := ending_cost(left):
        metrics["ending_cost"] = cost
    return {f"{section}/{name}": value for name, value in metrics.items()}


def task_rewards(episodes: Sequence[Episode]) -> list[float]:
    """The mean of each task's samples."""
    return [fmean(episode.reward for episode in task) for task in _by_task(undropped(episodes))]


def _by_task(episodes: Sequence[Episode]) -> list[list[Episode]]:
    return [list(task) for _, task in groupby(episodes, key=lambda episode: episode.seeds.env)]


def _pass_rates(episodes: Sequence[Episode], samples: int) -> dict[str, float]:
    """The chance that K of a task's samples, drawn without replacement, hold a success. That is unbiased."""
    if samples == 1:
        return {}
    is_reported = any("is_success" in episode.info for episode in episodes)
    if not is_reported and any(episode.reward not in (-1, 0, 1) for episode in episodes if episode.has_ended):
        _warn_of_the_rule()

    def is_success(episode: Episode) -> bool:
        mark = episode.info.get("is_success", 0) if is_reported else episode.reward
        return episode.has_ended and mark >= _FULL_MARKS

    misses = [samples - sum(map(is_success, task)) for task in _by_task(episodes)]
    sizes = [*(2**power for power in range((samples - 1).bit_length())), samples]
    return {f"eval/pass@{k}": fmean(1 - math.comb(own, k) / math.comb(samples, k) for own in misses) for k in sizes}


@functools.cache
def _warn_of_the_rule() -> None:
    log.warning(
        "no episode reported is_success, so pass@K takes a reward of 1 or more for a success. If that is wrong for "
        "your reward, return is_success in its dict, or in the environment's last info"
    )


def _mean_of(sets: Sequence[dict[str, float]]) -> dict[str, float]:
    """Of what every set reports. All their cut episodes pay one price, as the guard takes for granted."""
    sets = with_cuts_charged(sets)
    means = {name: fmean(one[name] for one in sets) for name in sets[0] if all(name in one for one in sets)}
    if cut := fmean(one.get("eval/cut_ratio", 0) for one in sets):
        means["eval/cut_ratio"] = cut
    if cost := min(one.get("eval/ending_cost", 0) for one in sets):
        means["eval/ending_cost"] = cost
    return means
