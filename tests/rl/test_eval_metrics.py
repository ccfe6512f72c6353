"""pass@k, the standard error, and the mean of named sets, against arithmetic by hand."""

from itertools import combinations
from statistics import fmean

import pytest

from nibble.core.user.failures import Failure
from nibble.rl import eval_metrics
from nibble.rl.eval_metrics import metrics_of_sets, task_rewards
from nibble.rl.recipe.schema import TargetSettings
from nibble.rl.steps import _mean_reaches
from nibble.rl.watch.guard import UNHEALTHY_STEPS, judge_evaluation
from nibble.rollout.engines.interface import Reply
from nibble.rollout.play.charges import charged
from nibble.rollout.play.episodes import Episode, EpisodeSeeds, Turn


def episode(task, reward, info=None, **fields):
    return Episode(
        EpisodeSeeds(task, 0), (Turn("", (1,), Reply((2,), (-1.0,), False), "", reward),), info or {}, **fields
    )


def played(*tasks):
    return [episode(task, reward) for task, rewards in enumerate(tasks) for reward in rewards]


def passes(episodes, samples):
    metrics = metrics_of_sets({"": episodes}, samples)
    return {int(name.partition("@")[2]): value for name, value in metrics.items() if "pass@" in name}


def test_pass_at_k_is_the_share_of_all_draws_of_k_samples_that_hold_a_success():
    tasks = [0, 0, 0, 0, 0, 0], [0, 1, 0, 0, 0, 0], [1, 0, 1, 0, 0, 1], [1] * 6
    counted = {k: fmean(any(draw) for task in tasks for draw in combinations(task, k)) for k in (1, 2, 4, 6)}
    assert passes(played(*tasks), 6) == pytest.approx(counted)
    assert list(passes(played([0] * 8), 8)) == [1, 2, 4, 8]
    assert passes(played([1], [0]), 1) == {}


def test_is_success_decides_where_it_is_reported_and_otherwise_a_full_reward(monkeypatch):
    warnings = []
    monkeypatch.setattr(eval_metrics, "_warn_of_the_rule", lambda: warnings.append(1))
    assert passes([episode(0, 0.1, {"is_success": True}), episode(0, 5), episode(1, 5), episode(1, 5)], 2)[2] == 0.5
    assert passes(played([1, -1], [0, 0]), 2)[2] == 0.5 and not warnings
    assert passes(played([0.7 + 0.2 + 0.1, 0], [0.9, 0.9]), 2)[2] == 0.5 and warnings


@pytest.mark.parametrize("info", [{}, {"is_success": True}])
def test_failed_cut_and_dropped_episodes_are_no_successes(info):
    failure = Failure("raised", "the judge is down")
    failed, cut = episode(0, 1, failure=failure), episode(0, 1, info, stop_reason="token_budget")
    dropped = Episode(EpisodeSeeds(0, 0), (), {}, "raised", failure=failure)
    assert passes(charged([episode(0, 1, info), failed, cut, dropped], failure_reward=1), 4) == {1: 0.25, 2: 0.5, 4: 1}


def test_more_samples_of_the_same_tasks_do_not_make_a_fall_surer():
    def falls(best, now, samples):
        rows = []
        for step, rewards in enumerate((best, now), start=1):
            episodes = played(*([reward] * samples for reward in rewards))
            rows.append({"stage": "dapo", "step": step, UNHEALTHY_STEPS: 0} | metrics_of_sets({"": episodes}, samples))
        return bool(judge_evaluation(rows[1], rows[:1], task_rewards(episodes)))

    assert metrics_of_sets({"": played([0] * 16, [1] * 16)}, 16)["noise/eval"] == 0.5
    best, now = [1] * 8 + [0] * 2, [1] * 4 + [0] * 6
    assert not falls(best, now, samples=16)
    assert falls(best * 16, now * 16, samples=1)


def test_named_sets_count_equally_unless_there_is_an_unnamed_one():
    sets = {"small": played([1], [0]), "large": [*played(*[[1]] * 5), episode(5, 1, {"own": 6})]}
    metrics = metrics_of_sets(sets, 1, "start_eval")
    assert [metrics[f"start_eval/{name}reward"] for name in ("", "small/", "large/")] == [0.75, 0.5, 1]
    assert [metrics[f"noise/start_eval{name}"] for name in ("", "/small", "/large")] == [0.25, 0.5, 0]
    assert metrics["start_eval/large/own"] == 6 and "start_eval/own" not in metrics
    assert metrics_of_sets({"": played([0.25])} | sets, 1)["eval/reward"] == 0.25


def test_a_cut_episode_pays_the_worst_ending_in_the_mean_of_sets_and_in_a_sets_target():
    losing, stalling = played([1], [-1]), charged([episode(0, 1), episode(1, 0, stop_reason="token_budget")])
    metrics = metrics_of_sets({"a": losing, "b": stalling}, 1)
    assert (metrics["eval/reward"], metrics["eval/cut_ratio"], metrics["eval/ending_cost"]) == (0, 0.25, -1)
    rows = [{"stage": "dapo"} | metrics_of_sets({"": played([0]), "b": one}, 1) for one in (losing, stalling)]
    assert rows[-1]["eval/b/reward"] == 0.5
    assert not _mean_reaches(TargetSettings(metric="eval/b/reward", value=0.5, steps=1), rows)
