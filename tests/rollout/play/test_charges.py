"""No reply profits from a failure, or from being cut off."""

import random
from statistics import fmean

import pytest

from nibble.core.user.failures import Failure
from nibble.rl.eval_metrics import evaluation_metrics
from nibble.rl.watch.cut_steps import with_cuts_charged
from nibble.rollout.engines.interface import Reply
from nibble.rollout.play.charges import charged
from nibble.rollout.play.episodes import Episode, EpisodeSeeds, Turn
from nibble.rollout.play.groups import collect_groups
from nibble.rollout.settings import EnvSettings, GroupSettings, RolloutSettings
from tests.support.builders import make_trainer, model_settings
from tests.support.curves import ending
from tests.support.local import LocalTrainer, local_rollouts, local_run
from tests.support.toy_envs import env_id


def ended(*rewards, stop_reason="terminated", failure=None, info=None):
    turns = tuple(Turn("", (1,), Reply((2,), (-1.0,), False), "", reward) for reward in rewards)
    return Episode(EpisodeSeeds(0, 0), turns, info or {}, stop_reason, failure=failure)


def cut(*rewards):
    return ended(*rewards, stop_reason="token_budget")


def failed(*rewards):
    return ended(*rewards, 0, stop_reason="raised", failure=Failure("raised", ""))


def rewards_of(*episodes, **keys):
    return [episode.reward for episode in charged(episodes, **keys)]


@pytest.mark.parametrize(
    ("episodes", "expected"),
    [
        pytest.param([ended(0.8), failed(), ended(1)], [0.8, 0, 1], id="0, beside gains"),
        pytest.param([ended(-3), failed(), ended(1)], [-3, -3, 1], id="the lowest, beside losses"),
        pytest.param([ended(1), failed(5)], [1, 0], id="what it had won is forfeit"),
        pytest.param([ended(-3), failed(-4, -1)], [-3, -5], id="what it had lost is not forgiven"),
        pytest.param([ended(*[-1] * 5), cut(-1, -1)], [-5, -7], id="a cost for each turn"),
        pytest.param([ended(0, 0, -3), cut(0, 0, 0, 0)], [-3, -3], id="a cost at the end"),
        pytest.param([ended(0.5, -1), cut(0.2)], [-0.5, -0.8], id="gains, and then a cost"),
        pytest.param([ended(*[-1] * 5), cut(0, 0, 0, 0)], [-5, -5], id="stalling"),
        pytest.param([ended(0.1), cut(0.3, 0.3), ended(1, 0.5)], [0.1, 0.6, 1.5], id="Mario"),
        pytest.param([ended(0.1, -1), cut(0.3, 0.3)], [-0.9, -0.4], id="Mario with a cost for dying"),
        pytest.param([ended(0, -1), cut(0, 0, 0)], [-1, -1], id="dying does not beat surviving"),
        pytest.param([cut(1, 0), cut(1, 1), cut(1)], [1, 2, 1], id="no end, and gains"),
        pytest.param([cut(-1, -2), cut(-1, 0), cut(-1)], [-3, -1, -3], id="no end, and costs"),
        pytest.param([ended(-1, -1), cut(-1), failed()], [-2, -3, -3], id="a failure is no better than a cut"),
    ],
)
def test_what_an_episode_is_worth(episodes, expected):
    assert rewards_of(*episodes) == pytest.approx(expected)


def test_a_cut_episode_that_has_gained_nothing_is_never_above_one_that_ended():
    draw = random.Random(0)
    for _ in range(500):
        some = [[draw.uniform(-1, 0.5) for _ in range(draw.randint(1, 6))] for _ in range(6)]
        episodes = charged([ended(*own) for own in some[:3]] + [cut(*own) for own in some[3:]])
        lowest = min(episode.reward for episode in episodes[:3])
        assert all(one.reward <= one.earned and (one.earned > 0 or one.reward <= lowest + 1e-9) for one in episodes[3:])


@pytest.mark.parametrize(("failure_reward", "expected"), [(None, -4), (-9, -9)])
def test_a_group_in_which_none_ended_goes_by_its_step(failure_reward, expected):
    played = [failed(), failed(), cut(-1), cut(-1), ended(-4), ended(-2), ended(-2), ended(-2)]
    settings = GroupSettings(groups=4, group_size=2, dynamic_sampling=False)
    collected = collect_groups(lambda seeds: played, settings, 0, 1, failure_reward=failure_reward)
    assert [group.rewards for group in collected.drawn[:2]] == [[expected] * 2, [-5] * 2]


def test_no_number_that_a_target_could_name_gains_by_a_failure():
    episodes = charged([ended(1, info={"correct": 1.0, "cost": -2.0, "won": True}), failed()])
    assert evaluation_metrics(episodes) == {
        f"eval/{name}": value
        for name, value in {"reward": 0.5, "correct": 0.5, "cost": -2, "won": 0.5, "dropped_ratio": 0.5}.items()
    }


def test_a_number_that_only_finishers_give_does_not_gain_by_cuts():
    assert evaluation_metrics([ended(1, info={"score": 1.0}), cut(0), cut(0), cut(0)])["eval/score"] == 0.25


def test_a_step_with_no_ending_is_no_best_to_fall_from():
    all_cut = {"rollout/raw_reward": -2, "rollout/over_budget_ratio": 1}
    learning = [{"rollout/raw_reward": -7 + step / 10, "rollout/ending_cost": -8} for step in range(20)]
    assert ending([all_cut] * 4 + learning) == (None, None)


def test_a_policy_that_stalls_where_it_would_lose_is_not_the_better_one():
    honest = evaluation_metrics(charged([ended(1)] * 45 + [ended(-1)] * 19), "start_eval")
    stalling = evaluation_metrics(charged([ended(1)] * 32 + [cut(0)] * 32))
    assert stalling["eval/reward"] == 0.5 > honest["start_eval/reward"]
    assert with_cuts_charged([honest, stalling]) == [honest, stalling | {"eval/reward": 0}]


def learn(tmp_path, name, steps, workers=2, **keys):
    model = model_settings(lora={"rank": 8, "alpha": 16})
    trainer, env = LocalTrainer(make_trainer(model)), EnvSettings(id=env_id(name), workers=workers)
    dapo = f"dapo={{steps: {steps}, groups: 2, group_size: 32, max_rounds: 1, minibatches: 1, lr: 1.0e-2}}"
    with (
        local_rollouts(model, RolloutSettings(max_tokens=1, **keys), env=env) as rollouts,
        local_run(trainer, rollouts, tmp_path, dapo, "guard.patience=null") as (folder, train),
    ):
        train()
    return lambda metric: (folder.rows[0][metric], fmean(row[metric] for row in folder.rows[-3:]))


@pytest.mark.slow
def test_the_policy_learns_not_to_crash_the_grader(tmp_path):
    # Each worker counts its own calls, so with two, timing would decide which episodes fail.
    first, last = learn(tmp_path, "Risky", 24, workers=1)("rollout/dropped_ratio")
    assert first > 0.1 and last < 0.03


@pytest.mark.slow
@pytest.mark.parametrize("name", ["CostEachTurn", "CostAtTheEnd"])
def test_the_policy_learns_to_finish_before_it_is_cut_off(tmp_path, name):
    first, last = learn(tmp_path, name, 10, max_episode_tokens=3)("rollout/capped_ratio")
    assert first > 0.2 and last < 0.05


def test_an_environment_that_never_ends_is_learnt(tmp_path):
    first, last = learn(tmp_path, "CostForEver", 10, max_episode_tokens=3)("rollout/raw_reward")
    assert first < -1 and last > -0.3
