"""The signs of a collapse, each as one step shows it."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

from nibble.rl.watch.reward_curve import REWARD, RewardCurve
from nibble.rollout.fleet.agreement import BF16_GAP

Row = dict[str, Any]
"""A line of metrics.jsonl."""

_GAP, _LOGPROB = "train/train_rollout_logprob_abs_diff", "rollout/log_probs"

DIVERGENCE = "train/teacher_kl"

MOSTLY = 0.9
_STARVED_STEPS, STARVED_WINDOW = 12, 15
_CERTAIN_LOGPROB = -0.01
_RANDOM_FACTOR, _RANDOM_NATS = 2.0, 0.25
_NORM_DROP = 0.5
_GAP_JUMP, _HARMLESS_GAP, _FIRST_GAP, _GAP_WINDOW = 5.0, 0.1, 0.5, 10


@dataclass(frozen=True)
class Sign:
    title: str
    finding: str
    advice: str
    is_serious: bool = True
    """Whether it stops the run if it lasts."""
    steps: int = 1
    """For how many steps it is known to have lasted."""
    is_of_reward: bool = False
    """Whether it can have come on slowly, so that the run should go back to its best, and not only to before it."""


def is_constant(row: Row) -> bool:
    return bool(row["rollout/constant_groups"] == 1)


def is_starved(steps: Sequence[Row]) -> bool:
    return sum(map(is_constant, steps[-STARVED_WINDOW:])) >= _STARVED_STEPS


def reward_fall(curve: RewardCurve) -> Sign | None:
    if not (fall := curve.fall()):
        return None
    return Sign(
        "the reward fell",
        f"the reward fell from {fall.best:.3g} to {fall.now:.3g}, which is far more than its noise",
        "lower dapo.lr, and keep dapo.entropy at 0",
        steps=fall.steps,
        is_of_reward=True,
    )


def divergence_rise(steps: Sequence[Row], is_rewarded: bool) -> Sign | None:
    """A little is usual, as the policy meets new states. Rewards that differ may rightly draw it from its teacher."""
    if is_rewarded and not all(map(is_constant, steps[-STARVED_WINDOW:])):
        return None
    curve = [{REWARD: -row[DIVERGENCE]} for row in steps if DIVERGENCE in row]
    if not (curve and (rise := RewardCurve(curve).fall())) or rise.best - rise.now < max(-rise.best, _RANDOM_NATS):
        return None
    return Sign(
        "the divergence from the teacher rose",
        f"the divergence from the teacher rose from {-rise.best:.3g} to {-rise.now:.3g} nats a token",
        "lower dapo.lr, or raise dapo.teacher.weight",
        steps=rise.steps,
    )


def randomness(steps: Sequence[Row]) -> Sign | None:
    """Of a run whose reward has not improved."""
    first, now = median(row[_LOGPROB] for row in steps[:3]), steps[-1][_LOGPROB]
    if now > min(_RANDOM_FACTOR * first, first - _RANDOM_NATS):
        return None
    return Sign(
        "replies are turning random",
        f"the mean log-probability fell from {first:.2g} to {now:.2g}, and the reward has not risen",
        "lower dapo.entropy or dapo.lr",
        is_of_reward=True,
    )


def no_signal(steps: Sequence[Row]) -> Sign | None:
    row, more = steps[-1], "If the task is too hard, give more SFT or partial credit"
    if (identical := row["rollout/identical_groups"]) >= MOSTLY:
        return Sign(
            "identical samples",
            f"in {identical:.0%} of groups, every episode sampled the same tokens, so there is nothing to compare",
            "lower dapo.lr, raise rollout.temperature or dapo.clip_high, and keep dapo.entropy at 0",
        )
    if is_constant(row):
        return Sign(
            "constant groups",
            f"in every group, all episodes got the same reward ({row[REWARD]:.4g} on average) although "
            "they differ, so every advantage is 0",
            f"check that the reward depends on the actions. {more}. If the reward was rising until now, lower dapo.lr",
        )
    if is_starved(steps):
        finding = f"{_STARVED_STEPS} of the last {STARVED_WINDOW} steps had no group with different rewards"
        return Sign("constant groups", f"{finding}, and the reward has not risen", f"raise dapo.group_size. {more}")
    return None


def all_masked(row: Row) -> Sign | None:
    if row.get("train/masked_truncated") != 1:
        return None
    return Sign(
        "every reply is masked",
        "every reply reached its token limit, so dapo.mask_truncated left nothing to train on",
        "raise rollout.max_tokens, or set dapo.mask_truncated=false",
    )


def norm_drop(row: Row, before: float) -> Sign | None:
    if not (norm := row["adapter/b_norm"]) < _NORM_DROP * before:
        return None
    return Sign(
        "the adapter's norm dropped",
        f"the norm of the adapter's B fell from {before:.3g} to {norm:.3g}, so what it had learnt is being erased",
        "lower dapo.weight_decay. If that is 0, the optimizer's copy of the adapter was stale: please report it",
    )


def gap_over_limit(row: Row, max_gap: float, causes: str) -> Sign | None:
    if row["rollout/version_lag"] or row.get(_GAP, 0) <= max_gap:
        return None
    return Sign(
        "the gap between trainer and engine is over its limit",
        f"the trainer's log-probabilities are {row[_GAP]:.2g} from the engine's, and rollout.max_gap allows "
        f"{max_gap:.2g}, so it learns from another policy's episodes",
        f"find why they differ. {causes}",
    )


def gap_jump(row: Row, healthy: Sequence[Row], max_gap: float) -> Sign | None:
    lag = row["rollout/version_lag"]  # With a lag, the gap also holds a step's change.
    gaps = [past[_GAP] for past in healthy if _GAP in past and past.get("rollout/version_lag", 0) == lag]
    usual = min(median(gaps[:_GAP_WINDOW]), median(gaps[-_GAP_WINDOW:])) if gaps else None  # It may creep up.
    limit = _FIRST_GAP if usual is None else max(_HARMLESS_GAP, _GAP_JUMP * usual)
    if row.get(_GAP, 0) <= limit:
        return None
    return Sign(
        "the gap between trainer and engine jumped",
        f"the trainer's log-probabilities are {row[_GAP]:.2g} from the engine's, where up to {limit:.2g} is usual, "
        "so it learns from another policy's episodes",
        "lower dapo.lr, or turn off rollout.overlap" if lag else "run `nibble check`, and try rollout.routing_replay",
        is_serious=row[_GAP] > max(max_gap, BF16_GAP),  # A resume on another engine may jump to less, and be sound.
    )


def certainty(row: Row) -> Sign | None:
    """A policy that has learnt its task looks the same."""
    if (logprob := row[_LOGPROB]) < _CERTAIN_LOGPROB:
        return None
    finding = f"the mean log-probability is {logprob:.1g}, so the policy hardly explores"
    return Sign("log-probability near 0", finding, "", is_serious=False)
