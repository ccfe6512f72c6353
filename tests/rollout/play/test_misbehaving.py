"""Episodes that raise, hang, never end or pay absurdly, on the real engine."""

import itertools
import json
import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
from pydantic import ValidationError

from nibble.core.errors import CheckFailed, InputError
from nibble.rl.advantages import advantages, with_advantages
from nibble.rl.eval_metrics import evaluation_metrics
from nibble.rollout.engines.embedded import EmbeddedEngine
from nibble.rollout.engines.interface import Aborted, EngineDown, Reply
from nibble.rollout.fleet.rollouts import Rollouts
from nibble.rollout.fleet.worker import RolloutWorker
from nibble.rollout.play.drops import DropWatch
from nibble.rollout.play.episodes import Episode, EpisodeSeeds, Turn
from nibble.rollout.play.groups import Collection, DrawAhead, Group, collect_groups, group_seeds
from nibble.rollout.play.plain_env import PlainEnv
from nibble.rollout.settings import EnvSettings, GroupSettings, RolloutSettings
from tests.support.builders import make_trainer, model_settings
from tests.support.local import LocalTrainer, LocalWorker
from tests.support.toy_envs import env_id

pytestmark = pytest.mark.timeout(120)
TIMEOUT = 1
ROOT_HALF = 0.5**0.5  # The advantage of the better of two.


@pytest.fixture(scope="module")
def trainer():
    return make_trainer(model_settings())


@pytest.fixture(scope="module")
def engine():
    return EmbeddedEngine(model_settings())


@pytest.fixture
def make_worker(trainer, engine, monkeypatch):
    monkeypatch.setattr("nibble.rollout.fleet.worker.make_engine", lambda *args: engine)  # Loaded once, for speed.

    def make(env, kind=RolloutWorker, **keys):
        worker = stack.enter_context(closing(kind(model_settings(), env, RolloutSettings(**{"max_tokens": 1} | keys))))
        worker.receive(trainer.describe_adapter("v1"), trainer.adapter_shards())
        return worker

    with ExitStack() as stack:
        yield make


@pytest.fixture
def logged(tmp_path):
    def instances(method):
        """By the number of the episode."""
        lines = [line.split() for line in (tmp_path / "log").read_text().splitlines()]
        return {int(number): name for event, number, name, _ in lines if event == method}

    return instances


@pytest.fixture
def scripted(make_worker, tmp_path):
    numbers = itertools.count()

    class Numbering(RolloutWorker):
        def play(self, seeds, adapter):
            return super().play([replace(own, env=next(numbers)) for own in seeds], adapter)

        def demonstrate(self, seeds):
            return super().demonstrate([replace(own, env=next(numbers)) for own in seeds])

    def make(script, workers=256, **keys):
        timeout = TIMEOUT if any(word in str(script) for word in ("hangs", "backtracks")) else 60
        args = {"script": script, "log": tmp_path / "log"}
        return make_worker(
            EnvSettings(id=env_id("Scripted"), args=args, timeout=timeout, workers=workers), Numbering, **keys
        )

    return make


def play(worker, count):
    return worker.play(group_seeds(count, "test"), "v1")


def collect(worker, drops=None, **keys):
    return collect_groups(partial(worker.play, adapter="v1"), GroupSettings(**keys), 0, 1, drops)


def paid(reward, ids=(2,)):
    return Episode(EpisodeSeeds(0, 0), (Turn("", (1,), Reply(ids, (-1.0,), False), "", reward),), {"x": reward})


@pytest.mark.parametrize(("fault", "reason"), [("reset raises", "raised"), ("reset hangs", "hung")])
def test_an_episode_that_fails_before_any_reply_is_dropped_and_the_rest_of_its_group_is_used(scripted, fault, reason):
    collected = collect(scripted({1: fault}), groups=1, group_size=3)
    (group,) = collected.kept
    (lost,) = group.dropped
    assert lost.stop_reason == reason and "in reset" in str(lost.failure) and not lost.samples()
    expected = [-ROOT_HALF] * 2 + [ROOT_HALF] * 2  # Rewards 0 and 2, with a sample for each of two turns.
    assert [sample.advantage for sample in with_advantages([group])] == pytest.approx(expected, rel=1e-5)
    metrics = collected.metrics()
    assert (metrics["rollout/dropped_ratio"], metrics["rollout/raw_reward"], metrics["env/number"]) == (1 / 3, 1, 1)


@pytest.mark.parametrize(
    ("fault", "reason", "told"),
    [
        ("step raises", "raised", "RuntimeError: episode 1 broke"),
        ("step exits", "raised", "SystemExit: 7"),
        ("step crashes", "raised", "Segmentation fault"),
        ("step hangs", "hung", "in step"),
        ("step backtracks", "hung", "in step"),
        (math.nan, "non_finite_reward", "is nan"),
        (-math.inf, "non_finite_reward", "is -inf"),
        pytest.param(10**400, "non_finite_reward", "is inf", id="huge int"),
        (-1.1e100, "non_finite_reward", "is -1.1e+100, which is beyond ±1e+100"),
    ],
)
def test_a_failure_counts_against_the_replies_before_it_and_costs_its_instance(scripted, logged, fault, reason, told):
    worker = scripted({0: 1, 1: fault})
    collected = collect(worker, groups=1, group_size=3)
    (group,) = collected.kept
    assert group.episodes[1].stop_reason == reason and told in str(group.episodes[1].failure)
    expected = [0, 0, -1, -1, 1, 1]  # Rewards 1, 0 and 2, with a sample for each of two turns.
    assert [sample.advantage for sample in with_advantages([group])] == pytest.approx(expected, rel=1e-5)
    metrics = collected.metrics()
    assert (metrics["rollout/dropped_ratio"], metrics["rollout/raw_reward"]) == (1 / 3, 1)

    assert [episode.reward for episode in play(worker, 3)] == [3, 4, 5]
    used = logged("reset")
    assert (used[3], used[4]) == (used[0], used[2]) and used[5] not in (used[0], used[1], used[2])
    is_killed = fault in ("step crashes", "step hangs", "step backtracks")
    assert logged("close") == ({} if is_killed else {1: used[1]})


def test_a_timeout_on_a_shared_worker_costs_only_its_own_episode(scripted):
    worker = scripted({1: "step hangs"}, workers=1)
    assert [episode.stop_reason for episode in play(worker, 3)] == ["terminated", "hung", "terminated"]
    assert [episode.reward for episode in play(worker, 3)] == [3, 4, 5]


def test_the_end_of_a_run_closes_every_instance(scripted, logged):
    play(worker := scripted({}), 3)
    worker.close()
    assert logged("close") == logged("reset")


@pytest.mark.parametrize("fault", ["teacher raises", "teacher hangs"])
def test_a_teacher_that_fails_loses_only_its_episode(scripted, fault):
    episodes = scripted({1: fault}).demonstrate(group_seeds(3, "test"))
    assert [len(episode.samples()) for episode in episodes] == [2, 0, 2]
    assert "in teacher" in episodes[1].failure.traceback


def test_a_replacement_that_cannot_be_made_loses_only_its_episode(scripted):
    episodes = play(scripted({"later instances": "init raises"}), 2)
    assert [episode.stop_reason for episode in episodes] == ["terminated", "raised"]


def test_a_film_that_hangs_is_given_up(scripted):
    worker = scripted({1: "reset hangs"})
    with pytest.raises(CheckFailed, match=r"(?s)filmed.*env\.timeout=1.*in reset"):
        worker.film(replace(play(worker, 1)[0], seeds=EpisodeSeeds(1, 0)))


@pytest.mark.parametrize("ahead", [False, True], ids=["in lockstep", "an episode a thread"])
def test_a_group_left_with_one_episode_is_replaced_and_is_not_constant(scripted, ahead):
    def play_one(seeds):
        return worker.play([seeds], "v1")[0]

    worker = scripted({0: "reset raises", 2: 9, 3: 9})
    settings = GroupSettings(groups=2, group_size=2)
    with ThreadPoolExecutor(1) as pool:  # One at a time, as the script counts resets.
        drawing = DrawAhead(lambda seeds: [pool.submit(play_one, own) for own in seeds], settings, 0, 1)
        collected = collect_groups(drawing.play if ahead else partial(worker.play, adapter="v1"), settings, 0, 1)
    assert [group.rewards for group in collected.drawn] == [[1], [9, 9], [4, 5], [6, 7]]
    assert collected.kept == collected.drawn[2:]
    metrics = collected.metrics()
    assert metrics["rollout/constant_groups"] == 1 / 3 and metrics["rollout/dropped_ratio"] == 1 / 8


def test_without_dynamic_sampling_a_lone_episode_is_neither_trained_on_nor_replaced(scripted):
    collected = collect(scripted({0: "reset raises"}), groups=1, group_size=2, dynamic_sampling=False)
    assert len(collected.drawn) == 1 and not collected.kept
    assert collected.metrics()["rollout/constant_groups"] == collected.metrics()["rollout/identical_groups"] == 0


@pytest.mark.parametrize(
    ("broken", "limit", "message"),
    [(2, 0.5, None), (3, 0.5, "3 of 4 .* raise rollout.max_dropped"), (1, 0, "1 of 4"), (4, 1, "4 of 4")],
)
def test_too_many_stop_the_run_with_the_environments_traceback(scripted, logged, broken, limit, message):
    worker = scripted(dict.fromkeys(range(broken), "step raises"))
    if message is None:
        assert collect(worker, DropWatch(limit), groups=1, group_size=4).kept[0].rewards == [0, 0, 2, 3]
        return
    with pytest.raises(CheckFailed, match=rf'(?s)step 1: {message}.*toy_envs.py", line \d+, in step.*episode 0 broke'):
        collect(worker, DropWatch(limit), groups=1, group_size=4)
    assert len(logged("reset")) == 4  # No second round.


@pytest.mark.parametrize("what", ["step 1", "evaluation", "recording the teacher"])
def test_the_recipes_limit_holds_wherever_episodes_are_played(scripted, trainer, what):
    replica, seeds = LocalWorker("engine"), group_seeds(4, "test")
    replica.worker = scripted({0: "step raises"})
    with closing(Rollouts(lambda index: replica, RolloutSettings(max_dropped=0.2))) as rollouts:
        rollouts.publish(LocalTrainer(trainer), "v2")
        plays = {
            "step 1": partial(rollouts.collect, GroupSettings(groups=1, group_size=4), 0, 1),
            "evaluation": partial(rollouts.play, seeds),
            "recording the teacher": partial(rollouts.demonstrate, seeds),
        }
        with pytest.raises(CheckFailed, match=f"{what}: 1 of 4 episodes failed"):
            plays[what]()


def test_each_step_logs_one_line_and_a_traceback_is_shown_once(scripted, monkeypatch):
    logged = []
    monkeypatch.setattr("nibble.rollout.play.drops.log.warning", logged.append)
    worker, drops = scripted(dict.fromkeys([0, 1, 4], "step raises")), DropWatch()
    for _ in range(3):
        collect(worker, drops, groups=1, group_size=4)
    first, second = logged
    assert first.count("Traceback") == 1 and "2 of 4" in first
    assert second == "step 1: 1 of 4 episodes failed (raised: 1). For example, it raised RuntimeError: episode 4 broke"


@pytest.mark.parametrize(("failure_reward", "mean"), [(None, 1), (-7, -1)])
def test_an_evaluation_counts_a_failure_only_after_a_reply(scripted, trainer, failure_reward, mean):
    replica = LocalWorker("engine")
    replica.worker = scripted({0: math.inf, 1: "reset raises", 2: -1, 3: 5})
    with closing(Rollouts(lambda index: replica, RolloutSettings(), failure_reward=failure_reward)) as rollouts:
        rollouts.publish(LocalTrainer(trainer), "v2")
        metrics = evaluation_metrics(rollouts.play(group_seeds(4, "test")))
    assert metrics == {"eval/reward": mean, "eval/number": 5 / 3, "eval/dropped_ratio": 0.5, "eval/ending_cost": -1}


@pytest.mark.parametrize("error", [EngineDown, Aborted, CheckFailed])
def test_an_engines_error_is_not_blamed_on_the_environment(scripted, engine, logged, monkeypatch, error):
    def fail(*args):
        raise error

    worker = scripted({})
    with monkeypatch.context() as patch, pytest.raises(error):
        patch.setattr(engine, "advance", fail)
        play(worker, 1)
    assert play(worker, 1)[0].reward == 1 and len(set(logged("reset").values())) == 1


def test_a_reward_that_is_no_number_is_refused_at_once(scripted):
    with pytest.raises(InputError, match="is None: return a finite number"):
        play(scripted({1: None}), 4)


def test_an_episode_ends_before_a_reply_could_pass_its_token_cap(make_worker):
    endless = EnvSettings(id=env_id("Endless"))
    episodes = play(make_worker(endless, max_episode_tokens=5), 2)
    assert [(episode.reward, episode.stop_reason) for episode in episodes] == [(5, "episode_tokens")] * 2
    metrics = Collection((Group.of(episodes),), ()).metrics()
    assert metrics["rollout/capped_ratio"] == 1 and metrics["rollout/over_budget_ratio"] == 0
    # The teacher's replies take 2 tokens. After three, a reply of 3 could pass 8, but not 9.
    for cap, turns in [(8, 3), (9, 4)]:
        (episode,) = make_worker(endless, max_tokens=3, max_episode_tokens=cap).demonstrate([EpisodeSeeds(0, 0)])
        assert len(episode.turns) == turns
    assert RolloutSettings(max_tokens=8).episode_tokens == 32768
    (episode,) = play(make_worker(EnvSettings(id=env_id("Endless"), args={"truncate_at": 2}), max_episode_tokens=2), 1)
    assert episode.stop_reason == "truncated"


def test_the_penalty_rises_over_the_last_tokens_of_the_cap():
    settings = RolloutSettings(max_tokens=10, overlong={"tokens": 4, "scale": 2})
    assert [settings.overlong_penalty(length) for length in (1, 6, 7, 9, 10)] == [0, 0, 0.5, 1.5, 2]
    assert RolloutSettings(max_tokens=10).overlong_penalty(10) == 0


def test_shaping_follows_the_longest_reply_and_changes_only_advantages(scripted, engine, monkeypatch):
    def cut_short(*args):
        replies = zip(generate(*args), next(lengths), strict=True)
        return [replace(reply, ids=reply.ids[:length], logprobs=reply.logprobs[:length]) for reply, length in replies]

    worker, generate = scripted({}, max_tokens=4, overlong={"tokens": 2, "scale": 4}), engine.advance
    lengths = iter([(2, 3, 4), (1, 3, 1)])
    monkeypatch.setattr(engine, "advance", cut_short)
    collected = collect(worker, groups=1, group_size=3)
    assert [episode.penalty for episode in collected.kept[0].episodes] == [0, 2, 4]
    shaped = [sample.advantage for sample in with_advantages(collected.kept)]
    assert shaped == pytest.approx([1, 1, 0, 0, -1, -1], rel=1e-5)  # 0, 1 and 2 have become 0, -1 and -2.
    assert collected.metrics()["rollout/raw_reward"] == 1 and collected.metrics()["rollout/overlong_penalty"] == 2


def test_a_group_is_constant_before_shaping():
    group = Group((paid(1.0), replace(paid(1.0), penalty=0.5)))
    assert group.is_constant and [sample.advantage for sample in with_advantages([group])] == [0, 0]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"max_tokens": 1, "overlong": {"tokens": 1}}, "every reply would be overlong"),
        ({"max_tokens": 8, "max_episode_tokens": 7}, "no room for one reply"),
    ],
)
def test_caps_that_cannot_work_are_refused(keys, message):
    with pytest.raises(ValidationError, match=message):
        RolloutSettings(**keys)


def test_identical_groups_are_told_by_their_ids_and_not_by_their_rewards():
    same, other = Group((paid(0.0), paid(1.0))), Group((paid(1.0), paid(1.0, ids=(3,))))
    assert Collection((same, other, other, other), ()).metrics()["rollout/identical_groups"] == 0.25


def test_an_info_number_that_is_too_large_is_left_out_like_nan():
    info = {"largest": -1e100, "larger": 1.1e100, "huge": 10**400, "nan": math.nan}
    env = PlainEnv(SimpleNamespace(step=lambda action: ("", 0, True, False, info), unwrapped=None))
    assert env.step("").numbers == {"largest": -1e100}


def test_half_a_character_that_an_environment_echoes_from_a_reply_is_replaced():
    env = PlainEnv(SimpleNamespace(step=lambda action: (json.loads(action), 0, False, False, {})))
    assert env.step(r'"a\ud83d"').observation == "a\ufffd"
    assert env.step(r'[{"role": "tool", "content": "\udc80"}]').observation == [{"role": "tool", "content": "\ufffd"}]


def test_a_failure_reward_that_is_too_large_is_refused():
    with pytest.raises(ValidationError, match="failure_reward"):
        EnvSettings(id="any", failure_reward=-1.1e100)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("size", [1e-300, 1.0, 1e100])
def test_rewards_of_any_allowed_size_are_safe(size):
    episodes = [paid(size)] * 4
    metrics = Collection((Group.of(episodes),), ()).metrics() | evaluation_metrics(episodes)
    assert {metrics[name] for name in ("rollout/raw_reward", "env/x", "eval/reward", "eval/x")} == {size}
    assert advantages([size] * 3) == [0, 0, 0]
    best = size / (size + 1e-6)  # The mean is 0, and the sample standard deviation is `size`.
    assert advantages([size, size, 0, -size, -size]) == pytest.approx([best, best, 0, -best, -best], rel=1e-9, abs=0)
