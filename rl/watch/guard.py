"""The collapse guard: judging a run against its own history, as healthy, finished or collapsed.

Its whole state is in the lines of metrics.jsonl, so a resume restores it with the lines.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

from nibble.rl.watch.cut_steps import with_cuts_charged
from nibble.rl.watch.reward_curve import REWARD, RewardCurve, well_below
from nibble.rl.watch.signs import (
    MOSTLY,
    STARVED_WINDOW,
    Row,
    Sign,
    all_masked,
    certainty,
    divergence_rise,
    gap_jump,
    gap_over_limit,
    is_constant,
    is_starved,
    no_signal,
    norm_drop,
    randomness,
    reward_fall,
)
from nibble.trainer.settings import TeacherSettings

UNHEALTHY_STEPS, SOLVED_STEPS = "guard/unhealthy_steps", "guard/solved_steps"
_ERROR, _FALLEN = "noise/{}", "guard/eval_fallen_steps"

_ENOUGH_GROUPS, _NORM_WINDOW = 40, 20
_SURE_OF_AN_EVALUATION, _ENOUGH_TASKS = 3.0, 8  # Standard errors, which fewer tasks would not show.


def judge(
    row: Row,
    histories: Sequence[Sequence[Row]],
    first_norm: float,
    max_gap: float,
    causes: str,
    teacher: TeacherSettings | None = None,
) -> list[Sign]:
    """The signs of a DAPO step, whose line gets the counters.

    `histories` are the earlier lines, cut where the task changed. `first_norm` is B's as the stage began, and `causes`
    are those of a gap. With a `teacher`, a run learns from equal rewards too, and may rightly grow more random.
    """
    before = histories[-1]
    steps = with_cuts_charged([*(past for past in before if past["stage"] == "dapo"), row])
    curve, healthy = RewardCurve(steps), healthy_rows(before)
    is_rewarded = not teacher or teacher.reward_weight > 0
    fall, may_have_fallen = reward_fall(curve) if is_rewarded else None, bool(curve.fall(is_sure=False))
    has_improved = _has_improved(curve, row) or (len(histories) > 1 and _is_as_good_as_before(row, histories))
    has_learnt = _is_success(row) or (has_improved and not may_have_fallen)
    norms = [past["adapter/b_norm"] for past in healthy[-_NORM_WINDOW:]]
    if teacher:
        drift, silence = None if has_improved and is_rewarded else divergence_rise(steps, is_rewarded), None
    else:
        drift, silence = None if has_improved else randomness(steps), None if has_learnt else no_signal(steps)
    found = (
        fall,
        drift,
        silence and replace(silence, is_of_reward=may_have_fallen),
        all_masked(row),
        norm_drop(row, max(norms, default=first_norm)),
        gap_over_limit(row, max_gap, causes) or gap_jump(row, healthy, max_gap),
        certainty(row),
    )
    signs, last = [sign for sign in found if sign], before[-1] if before else {}
    lasted = [max(sign.steps, last.get(UNHEALTHY_STEPS, 0) + 1) for sign in signs if sign.is_serious]
    row[UNHEALTHY_STEPS] = max(lasted, default=0)
    is_finished = has_learnt and not (lasted or teacher) and _has_no_signal_left(steps)
    row[SOLVED_STEPS] = last.get(SOLVED_STEPS, 0) + 1 if is_finished else 0
    return signs


def judge_evaluation(row: Row, before: Sequence[Row], rewards: Sequence[float]) -> Sign | None:
    """`rewards` has the mean of each task that `row` was evaluated on. It is unhealthy if they have fallen."""
    error: float = row[_ERROR.format("eval")]
    *before, now = with_cuts_charged([*before, row])
    earlier = [
        (past[f"{name}/reward"], past.get(_ERROR.format(name), error), past)
        for past in (*before, now)
        for name in ("start_eval", "eval")
        if f"{name}/reward" in past and (past is not now or name != "eval")
    ]
    if not earlier or len(rewards) < _ENOUGH_TASKS:
        return None
    best, best_error, _ = max(earlier, key=lambda one: one[0] - 2 * one[1])
    least = well_below(best, earlier[0][0], min(rewards), max(rewards))
    if best - now["eval/reward"] <= max(least, _SURE_OF_AN_EVALUATION * math.hypot(error, best_error)):
        return None
    # One low evaluation may pass. After a second, every step since the first counts.
    previous = earlier[-1][2]
    row[_FALLEN] = steps = previous[_FALLEN] + row["step"] - previous["step"] if _FALLEN in previous else 1
    row[UNHEALTHY_STEPS], row[SOLVED_STEPS] = max(row[UNHEALTHY_STEPS], steps), 0
    return Sign(
        "the evaluation fell",
        f"eval/reward fell from {best:.3g} to {now['eval/reward']:.3g}",
        "if the training reward fell too, lower dapo.lr. If not, train on more tasks, or take fewer steps",
        steps=steps,
        is_of_reward=True,
    )


def healthy_rows(rows: Sequence[Row]) -> list[Row]:
    """A fall in noisy rewards shows only some steps later, and its counter then reaches back to where it began."""
    healthy, reach = [], 0
    for row in reversed(rows):
        if not (reach := max(reach - 1, row.get(UNHEALTHY_STEPS, 0))):
            healthy.append(row)
    return healthy[::-1]


def diagnosis(signs: Sequence[Sign], steps: int) -> str:
    lines = [f"the collapse guard stopped the run, which has been unhealthy for {steps} steps (guard.patience):"]
    lines += [f"  - {sign.finding}" for sign in signs]
    advice = [*(sign.advice for sign in signs if sign.is_serious), "if all this is expected, set guard.patience=null"]
    return "\n".join([*lines, "What to try:", *(f"  - {line}" for line in advice)])


def _is_success(row: Row) -> bool:
    """A policy that nearly always wins also repeats itself, and still learns from the groups in which it does not."""
    return bool(row.get("env/is_success", 0) >= (1 if is_constant(row) else MOSTLY))


def _has_no_signal_left(steps: Sequence[Row]) -> bool:
    """A few groups can all be constant by chance, and dynamic sampling's defaults draw enough in one step."""
    if is_constant(steps[-1]) and _is_success(steps[-1]):
        return True
    recent = steps[-STARVED_WINDOW:] if is_starved(steps) else []
    spans = filter(is_constant, recent), takewhile(is_constant, reversed(steps))
    return any(sum(row.get("rollout/drawn_groups", 0) for row in span) >= _ENOUGH_GROUPS for span in spans)


def _has_improved(curve: RewardCurve, row: Row) -> bool:
    return curve.has_risen() or (curve.is_at_the_top() and row.get("env/is_success") != 0)


def _is_as_good_as_before(row: Row, histories: Sequence[Sequence[Row]]) -> bool:
    """Whether the run had improved before its task changed, and the change has left its reward where it was."""
    earlier = [past for history in histories[:-1] for past in history if past["stage"] == "dapo"]
    if not earlier or row[REWARD] > max(
        max(past[REWARD], past.get("rollout/reward_max", -math.inf)) for past in earlier
    ):
        return False
    whole = RewardCurve([*earlier, *(past for past in histories[-1] if past["stage"] == "dapo"), row])
    return _has_improved(whole, row) and not whole.fall(is_sure=False)
