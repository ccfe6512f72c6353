"""The collapse guard: reading a run's metrics for the signs of a policy that has stopped learning.

Its whole state is two counters in each line of metrics.jsonl, so a resume restores it with the lines.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

from rollout.agreement import BF16_GAP

Row = dict[str, Any]
"""A line of metrics.jsonl."""

UNHEALTHY_STEPS, SOLVED_STEPS = "guard/unhealthy_steps", "guard/solved_steps"
_GAP = "train/train_rollout_logprob_abs_diff"

_MOSTLY = 0.9
_CERTAIN_LOGPROB = -0.01
_NORM_DROP = 0.5
_GAP_JUMP, _HARMLESS_GAP, _FIRST_GAP, _GAP_WINDOW = 5.0, 0.1, 0.5, 10


@dataclass(frozen=True)
class Sign:
    title: str
    finding: str
    advice: str
    is_serious: bool = True
    """Whether it stops the run if it lasts."""


def signs_in(row: Row, before: Sequence[Row], first_norm: float, max_gap: float, gap_causes: str) -> list[Sign]:
    """Of a DAPO step. `first_norm` is B's as the stage began, for a run that has no earlier line."""
    healthy = [past for past in before if is_healthy(past)]
    found = [_no_signal(row), _norm_drop(row, healthy[-1]["adapter/b_norm"] if healthy else first_norm)]
    gap = _gap_over_limit(row, max_gap, gap_causes) or _gap_jump(row, healthy, max_gap)
    return [sign for sign in (*found, gap, _certainty(row)) if sign]


def counters(row: Row, signs: Sequence[Sign], before: Sequence[Row]) -> dict[str, int]:
    """For how many steps in a row, this one included."""
    holds = {UNHEALTHY_STEPS: any(sign.is_serious for sign in signs), SOLVED_STEPS: _is_solved(row)}
    return {name: (before[-1].get(name, 0) if before else 0) + 1 if held else 0 for name, held in holds.items()}


def is_healthy(row: Row) -> bool:
    return not row.get(UNHEALTHY_STEPS)


def diagnosis(signs: Sequence[Sign], steps: int) -> str:
    lines = [f"the collapse guard stopped the run, which has been unhealthy for {steps} steps (guard.patience):"]
    lines += [f"  - {sign.finding}" for sign in signs]
    advice = [*(sign.advice for sign in signs if sign.is_serious), "if all this is expected, set guard.patience=null"]
    return "\n".join([*lines, "What to try:", *(f"  - {line}" for line in advice)])


def _is_solved(row: Row) -> bool:
    return row["rollout/constant_groups"] == 1 and row.get("env/is_success") == 1


def _no_signal(row: Row) -> Sign | None:
    is_constant, identical = row["rollout/constant_groups"] == 1, row["rollout/identical_groups"]
    # A policy that nearly always wins also repeats itself, and still learns from the groups in which it does not.
    if _is_solved(row) or (not is_constant and row.get("env/is_success", 0) >= _MOSTLY):
        return None
    if identical >= _MOSTLY:
        return Sign(
            "identical samples",
            f"in {identical:.0%} of groups, every episode sampled the same tokens, so there is nothing to compare",
            "lower dapo.lr, raise rollout.temperature or dapo.clip_high, and keep dapo.entropy at 0",
        )
    if is_constant:
        return Sign(
            "constant groups",
            f"in every group, all episodes got the same reward ({row['rollout/raw_reward']:.4g} on average) although "
            "they differ, so every advantage is 0",
            "check that the reward depends on the actions. If the task is too hard, give more SFT or partial credit. "
            "If the reward was rising until now, lower dapo.lr",
        )
    return None


def _norm_drop(row: Row, before: float) -> Sign | None:
    if not (norm := row["adapter/b_norm"]) < _NORM_DROP * before:
        return None
    return Sign(
        "the adapter's norm dropped",
        f"the norm of the adapter's B fell from {before:.3g} to {norm:.3g}, so what it had learnt is being erased",
        "lower dapo.weight_decay. If that is 0, the optimizer's copy of the adapter was stale: please report it",
    )


def _gap_over_limit(row: Row, max_gap: float, causes: str) -> Sign | None:
    if row["rollout/version_lag"] or row.get(_GAP, 0) <= max_gap:
        return None
    return Sign(
        "the gap between trainer and engine is over its limit",
        f"the trainer's log-probabilities are {row[_GAP]:.2g} from the engine's, and rollout.max_gap allows "
        f"{max_gap:.2g}, so it learns from another policy's episodes",
        f"find why they differ. {causes}",
    )


def _gap_jump(row: Row, healthy: Sequence[Row], max_gap: float) -> Sign | None:
    lag = row["rollout/version_lag"]  # With a lag, the gap also holds a step's change.
    gaps = [past[_GAP] for past in healthy if _GAP in past and past.get("rollout/version_lag", 0) == lag]
    limit = max(_HARMLESS_GAP, _GAP_JUMP * median(gaps[-_GAP_WINDOW:])) if gaps else _FIRST_GAP
    if row.get(_GAP, 0) <= limit:
        return None
    return Sign(
        "the gap between trainer and engine jumped",
        f"the trainer's log-probabilities are {row[_GAP]:.2g} from the engine's, where up to {limit:.2g} is usual, "
        "so it learns from another policy's episodes",
        "lower dapo.lr, or turn off rollout.overlap" if lag else "run `nibble check`, and try rollout.routing_replay",
        is_serious=row[_GAP] > max(max_gap, BF16_GAP),  # A resume on another engine may jump to less, and be sound.
    )


def _certainty(row: Row) -> Sign | None:
    """A policy that has learnt its task looks the same."""
    if (logprob := row["rollout/log_probs"]) < _CERTAIN_LOGPROB:
        return None
    finding = f"the mean log-probability is {logprob:.1g}, so the policy hardly explores"
    return Sign("log-probability near 0", finding, "", is_serious=False)
