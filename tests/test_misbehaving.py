"""Episodes that raise, hang, never end or pay absurdly, on the real engine."""

import math
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial

import pytest
from pydantic import ValidationError

from policy.errors import CheckFailed, InputError
from rl.advantages import advantages, with_advantages
from rl.evaluation import evaluation_metrics
from rollout import crew
from rollout.drops import DropWatch
from rollout.embedded import EmbeddedEngine
from rollout.engine import Aborted, EngineDown, Reply
from rollout.episodes import Episode, EpisodeSeeds, Turn
from rollout.groups import Collection, DrawAhead, Group, collect_groups, group_seeds
from rollout.rollouts import Rollouts
from rollout.settings import EnvSettings, GroupSettings, RolloutSettings
from rollout.worker import RolloutWorker
from tests.builders import make_trainer, model_settings
from tests.local import LocalTrainer, LocalWorker
from tests.toy_envs import env_id

pytestmark = pytest.mark.timeout(120)
TIMEOUT = 0.5
ROOT_HALF = 0.5**0.5  # The advantage of the better of two.


@pytest.fixture(scope="module")
def trainer():
    return make_trainer(model_settings())


@pytest.fixture(scope="module")
def engine():
    return EmbeddedEngine(model_settings())


@pytest.fixture
def make_worker(trainer, engine, monkeypatch):
    monkeypatch.setattr("rollout.worker.make_engine", lambda *args: engine)  # Loaded once, for speed.

    def make(env, **keys):
        worker = RolloutWorker(model_settings(), env, RolloutSettings(**{"max_tokens": 1} | keys))
        worker.receive(trainer.describe_adapter("v1"), trainer.adapter_shards())
        return worker

    return make


@pytest.fixture
def log():
    return []


@pytest.fixture
def scripted(make_worker, log):
    def make(script, **keys):
        timeout = TIMEOUT if any(word in str(script) for word in ("hangs", "spins")) else 60
        args = {"script": script, "log": log, "wake": wake}
        return make_worker(EnvSettings(id=env_id("Scripted"), args=args, timeout=timeout), **keys)

    wake = threading.Event()
    yield make
    wake.set()


def play(worker, count):
    return worker.play(group_seeds(count, "test"), "v1")


def collect(worker, drops=None, **keys):
    return collect_groups(partial(worker.play, adapter="v1"), GroupSettings(**keys), 0, 1, drops)


def paid(reward, ids=(2,)):
    return Episode(EpisodeSeeds(0, 0), (Turn("", (1,), Reply(ids, (-1.0,), False), "", reward),), {"x": reward})


@pytest.mark.parametrize(
    ("fault", "reason", "told"),
    [
        ("reset raises", "raised", "in reset"),
        ("step raises", "raised", "RuntimeError: episode 1 broke"),
        ("step exits", "raised", "SystemExit: 7"),
        ("reset hangs", "hung", "in reset"),
        ("step hangs", "hung", "self.wake.wait()"),
        (math.nan, "non_finite_reward", "is nan"),
        (-math.inf, "non_finite_reward", "is -inf"),
        pytest.param(10**400, "non_finite_reward", "is inf", id="huge int"),
        ([1e308, 1e308], "non_finite_reward", "overflows"),
    ],
)
def test_an_episode_is_dropped_with_its_instance_and_the_rest_of_its_group_is_used(scripted, log, fault, reason, told):
    worker = scripted({1: fault})
    collected = collect(worker, groups=1, group_size=3)
    (group,) = collected.kept
    (lost,) = group.dropped
    assert lost.stop_reason == reason and told in str(lost.failure) and not lost.samples()
    expected = [-ROOT_HALF] * 2 + [ROOT_HALF] * 2  # Rewards 0 and 2, with a sample for each of two turns.
    assert [sample.advantage for sample in with_advantages([group])] == pytest.approx(expected, rel=1e-5)
    metrics = collected.metrics()
    assert (metrics["rollout/dropped_ratio"], metrics["rollout/raw_reward"], metrics["env/number"]) == (1 / 3, 1, 1)

    assert [episode.reward for episode in play(worker, 3)] == [3, 4, 5]
    used = [env for event, env in log if event == "reset"]
    assert used[3:5] == [used[0], used[2]] and used[5] not in used[:3]
    assert [env for event, env in log if event == "close"] == ([] if reason == "hung" else [used[1]])


@pytest.mark.parametrize("fault", ["teacher raises", "teacher hangs"])
def test_a_teacher_that_fails_loses_only_its_episode(scripted, fault):
    episodes = scripted({1: fault}).demonstrate(group_seeds(3, "test"))
    assert [len(episode.samples()) for episode in episodes] == [2, 0, 2]
    assert "in teacher" in episodes[1].failure.traceback


def test_a_replacement_that_cannot_be_made_loses_only_its_episode(scripted):
    worker = scripted({1: "init raises"})
    play(worker, 1)
    assert [episode.stop_reason for episode in play(worker, 2)] == ["terminated", "raised"]


def test_a_film_that_hangs_is_given_up(scripted):
    worker = scripted({1: "reset hangs"})
    with pytest.raises(CheckFailed, match=r"(?s)filmed.*env\.timeout=0\.5.*in reset"):
        worker.film(play(worker, 1)[0])


@pytest.mark.parametrize("ahead", [False, True], ids=["in lockstep", "an episode a thread"])
def test_a_group_left_with_one_episode_is_replaced_and_is_not_constant(scripted, ahead):
    worker = scripted({0: "step raises", 2: 9, 3: 9})
    settings = GroupSettings(groups=2, group_size=2)
    with ThreadPoolExecutor(1) as pool:  # One at a time, as the script counts resets.
        drawing = DrawAhead(lambda seeds: [pool.submit(worker.play_one, own, "v1") for own in seeds], settings, 0, 1)
        collected = collect_groups(drawing.play if ahead else partial(worker.play, adapter="v1"), settings, 0, 1)
    assert [group.rewards for group in collected.drawn] == [[1], [9, 9], [4, 5], [6, 7]]
    assert collected.kept == collected.drawn[2:]
    metrics = collected.metrics()
    assert metrics["rollout/constant_groups"] == 1 / 3 and metrics["rollout/dropped_ratio"] == 1 / 8


def test_without_dynamic_sampling_a_lone_episode_is_neither_trained_on_nor_replaced(scripted):
    collected = collect(scripted({0: math.nan}), groups=1, group_size=2, dynamic_sampling=False)
    assert len(collected.drawn) == 1 and not collected.kept
    assert collected.metrics()["rollout/constant_groups"] == collected.metrics()["rollout/identical_groups"] == 0


@pytest.mark.parametrize(
    ("broken", "limit", "message"),
    [(2, 0.5, None), (3, 0.5, "3 of 4 .* raise rollout.max_dropped"), (1, 0, "1 of 4"), (4, 1, "4 of 4")],
)
def test_too_many_stop_the_run_with_the_environments_traceback(scripted, log, broken, limit, message):
    worker = scripted(dict.fromkeys(range(broken), "step raises"))
    if message is None:
        assert collect(worker, DropWatch(limit), groups=1, group_size=4).kept[0].rewards == [2, 3]
        return
    with pytest.raises(CheckFailed, match=rf'(?s)step 1: {message}.*toy_envs.py", line \d+, in step.*episode 0 broke'):
        collect(worker, DropWatch(limit), groups=1, group_size=4)
    assert sum(event == "reset" for event, _ in log) == 4  # No second round.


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
        with pytest.raises(CheckFailed, match=f"{what}: 1 of 4 episodes were dropped"):
            plays[what]()


def test_each_step_logs_one_line_and_a_traceback_is_shown_once(scripted, monkeypatch):
    logged = []
    monkeypatch.setattr("rollout.drops.log.warning", logged.append)
    worker, drops = scripted(dict.fromkeys([0, 1, 4], "step raises")), DropWatch()
    for _ in range(3):
        collect(worker, drops, groups=1, group_size=4)
    first, second = logged
    assert first.count("Traceback") == 1 and "2 of 4" in first
    assert (
        second
        == "step 1: 1 of 4 episodes were dropped (raised: 1). For example, it raised RuntimeError: episode 4 broke"
    )


def test_evaluation_counts_what_it_dropped_and_averages_the_rest(scripted):
    metrics = evaluation_metrics(play(scripted({0: math.inf}), 4))
    assert metrics == {"eval/reward": 2, "eval/number": 2, "eval/dropped_ratio": 0.25}


@pytest.mark.parametrize("error", [EngineDown, Aborted, CheckFailed])
def test_an_engines_error_is_not_blamed_on_the_environment(scripted, engine, log, monkeypatch, error):
    def fail(*args):
        raise error

    worker = scripted({})
    with monkeypatch.context() as patch, pytest.raises(error):
        patch.setattr(engine, "generate", fail)
        play(worker, 1)
    assert play(worker, 1)[0].reward == 1 and log[0] == log[1]


def test_a_reward_that_is_no_number_is_refused_at_once(scripted):
    with pytest.raises(InputError, match="is None: return a finite number"):
        play(scripted({1: None}), 4)


def test_a_loop_that_hangs_is_ended_and_no_thread_outlives_the_play(scripted):
    before = set(threading.enumerate())
    assert [episode.stop_reason for episode in play(scripted({0: "step spins"}), 2)] == ["hung", "terminated"]
    for thread in set(threading.enumerate()) - before:
        thread.join(10)
        assert not thread.is_alive()


def test_threads_that_stay_hung_are_bounded(scripted, monkeypatch):
    monkeypatch.setattr(crew, "MAX_HUNG_THREADS", 2)
    worker = scripted({0: "step hangs", 1: "step hangs"})
    assert play(worker, 5)[4].reward == 4
    with pytest.raises(CheckFailed, match=r"(?s)2 calls to the environment still hang.*self\.wake\.wait"):
        play(worker, 1)


def test_the_timeout_is_for_one_call_and_many_hangs_do_not_wait_in_line():
    wake = threading.Event()
    with closing(crew.Crew(TIMEOUT, crew.HungThreads())) as threads:
        assert threads.run([partial(time.sleep, TIMEOUT / 5)] * 7) == [None] * 7
    with closing(crew.Crew(0.1, crew.HungThreads())) as threads:
        start = time.monotonic()
        assert {failure.kind for failure in threads.run([wake.wait] * 63)} == {"hung"}
        assert time.monotonic() - start < 5  # 1 + 2 + ... + 32 calls take 0.6 s, and 6.3 s one by one.
    wake.set()


def test_a_hung_thread_does_not_keep_the_process():
    code = "from rollout.crew import *; Crew(0.01, HungThreads()).run([threading.Event().wait])"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)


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

    worker, generate = scripted({}, max_tokens=4, overlong={"tokens": 2, "scale": 4}), engine.generate
    lengths = iter([(2, 3, 4), (1, 3, 1)])
    monkeypatch.setattr(engine, "generate", cut_short)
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


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("size", [1e-300, 1.0, 1e160, 1e308, sys.float_info.max])
def test_rewards_of_any_finite_size_are_safe(size):
    episodes = [paid(size)] * 4
    metrics = Collection((Group.of(episodes),), ()).metrics() | evaluation_metrics(episodes)
    assert {metrics[name] for name in ("rollout/raw_reward", "env/x", "eval/reward", "eval/x")} == {size}
    assert advantages([size] * 3) == [0, 0, 0]
    best = size / (size + 1e-6)  # The mean is 0, and the sample standard deviation is `size`.
    assert advantages([size, size, 0, -size, -size]) == pytest.approx([best, best, 0, -best, -best], rel=1e-9, abs=0)
