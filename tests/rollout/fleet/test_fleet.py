"""Scheduling, failure and overlap. The replicas here are only ways to fail at a chosen moment."""

import threading
from concurrent.futures import Future
from contextlib import closing
from types import SimpleNamespace

import pytest

from nibble.core.errors import CheckFailed
from nibble.rollout.engines.interface import Aborted, EngineDown, Reply
from nibble.rollout.fleet.replicas import Fleet, all_results
from nibble.rollout.fleet.rollouts import Rollouts
from nibble.rollout.fleet.supply import GroupSupply
from nibble.rollout.play.episodes import Episode, Turn
from nibble.rollout.play.groups import Collection, DrawAhead, collect_groups, step_seeds
from nibble.rollout.play.plain_env import EnvTraits
from nibble.rollout.settings import GroupSettings, RolloutSettings

pytestmark = pytest.mark.timeout(30)


class Replica:
    def __init__(self, index, may_start):
        self.name, self.may_start, self.version = f"engine {index}", may_start, None
        self.is_dead, self.is_closed, self.aborted = False, False, threading.Event()

    def wait_until_started(self):
        self.may_start.wait()

    def prove(self, version):
        self.play()
        self.version = version

    def play(self):
        if self.is_dead:
            raise EngineDown("it died")
        return self, self.version

    def abort(self):
        self.aborted.set()

    def close(self):
        self.is_closed = True


@pytest.fixture
def launched():
    return []


@pytest.fixture
def may_start():
    return threading.Event()


@pytest.fixture
def fleet(launched, may_start):
    def launch(index):
        launched.append(Replica(index, may_start))
        return launched[-1]

    with closing(Fleet(launch, size=2, capacity=2, restarts=2)) as made:
        made.sync(lambda replica: replica.prove("v1"))
        yield made
        may_start.set()
    assert all(replica.is_closed for replica in launched)


def play(fleet, count=4):
    return all_results(fleet.start([Replica.play] * count))


def test_tasks_are_spread_evenly_and_in_order(fleet, launched):
    assert [replica for replica, _ in play(fleet)] == launched * 2


def test_a_restarted_replica_serves_only_once_it_has_proved_the_newest_version(fleet, launched, may_start):
    launched[0].is_dead = True
    assert play(fleet) == [(launched[1], "v1")] * 4
    proving, may_pass = threading.Event(), threading.Event()

    def prove(replica):
        if replica is not launched[1]:
            proving.set()
            may_pass.wait()
        replica.prove("v2")

    assert len(fleet.sync(prove)) == 1
    may_start.set()
    proving.wait()
    assert play(fleet) == [(launched[1], "v2")] * 4
    may_pass.set()
    fleet.on_all_once_settled(Replica.play)
    assert set(play(fleet)) == {(launched[2], "v2"), (launched[1], "v2")}
    assert launched[0].is_closed and len(launched) == 3


def test_a_task_that_kills_every_replica_uses_up_the_restarts(fleet, launched, may_start):
    def kill(replica):
        replica.is_dead = True
        replica.play()

    may_start.set()
    with pytest.raises(EngineDown, match=r"no engine is left, with rollout\.restarts=2 used up\. engine .: it died"):
        fleet.start([kill])[0].result()
    assert len(launched) == 2 * 3
    assert fleet.sync(Replica.play) == []


def test_restarts_are_counted_afresh_once_a_replica_gets_through_a_sync(fleet, launched, may_start):
    may_start.set()
    for step in range(5):
        fleet.replicas[0].is_dead = True
        fleet.on_all_once_settled(Replica.play)
        assert len(fleet.sync(lambda replica, step=step: replica.prove(step))) == 2
    assert len(launched) == 7


def test_a_restarted_replica_that_is_wrong_stops_everything(fleet, launched, may_start):
    def prove(replica):
        if replica not in launched[:2]:
            raise CheckFailed("it serves zeros")

    fleet.sync(prove)
    launched[1].is_dead = True
    may_start.set()
    with pytest.raises(CheckFailed, match="engine 1: it serves zeros"):
        fleet.on_all_once_settled(Replica.play)
    with pytest.raises(CheckFailed, match="it serves zeros"):
        play(fleet)


def test_an_abort_ends_what_runs_and_drops_what_waits(fleet):
    def until_aborted(replica):
        began.append(replica)
        replica.aborted.wait()
        raise Aborted

    began = []
    futures = fleet.start([until_aborted] * 7)
    fleet.abort()
    assert len(began) == 4 and all(isinstance(future.exception(0), Aborted) for future in futures)


def test_spare_groups_that_end_first_are_not_preferred_and_a_constant_one_is_replaced_at_once():
    settings, futures = GroupSettings(groups=2, group_size=2, draw_ahead=1), {}
    groups = [step_seeds(settings, 0, 1, range(number, number + 1)) for number in range(5)]

    def end(number, rewards):
        for seeds, reward in zip(groups[number], rewards, strict=True):
            futures[seeds].set_result(Episode(seeds, (Turn("", (1,), Reply((2,), (0.0,), False), "", reward),), {}))

    def start(seeds):
        futures.update({own: Future() for own in seeds})
        if list(seeds) == groups[2]:  # The spare.
            end(2, [2, 3])
            end(1, [7, 7])
        if list(seeds) == groups[3]:  # Started although group 0, of the first round, is still playing.
            end(3, [4, 5])
            threading.Timer(0.05, end, (0, [0, 1])).start()
        return [futures[own] for own in seeds]

    collected = collect_groups(DrawAhead(start, settings, 0, 1).play, settings, 0, 1)
    assert [group.rewards for group in collected.kept] == [[0, 1], [2, 3]]
    assert len(collected.drawn) == 3 and len(futures) == 8


@pytest.mark.parametrize("scores_groups", [False, True])
@pytest.mark.parametrize("engine", ["embedded", "sglang"])
def test_an_engine_that_batches_continuously_gets_single_episodes_unless_the_reward_compares_them(
    engine, scores_groups
):
    settings, batches = GroupSettings(groups=2, group_size=3), {0: [], 1: []}
    seeds = step_seeds(settings, 0, 1, range(3))

    def launch(index):
        def play(batch, adapter):
            batches[index].append(list(batch))
            rewards = [0 if own in seeds[:3] else own.sampling for own in batch]  # The first group is constant.
            turns = [(Turn("", (1,), Reply((2,), (0.0,), False), "", reward),) for reward in rewards]
            return [Episode(own, played, {}) for own, played in zip(batch, turns, strict=True)]

        def traits(eval_set):
            return EnvTraits(scores_groups=scores_groups)

        return SimpleNamespace(name="engine", play=play, traits=traits, abort=lambda: None, close=lambda: None)

    with closing(Rollouts(launch, RolloutSettings(engine=engine, replicas=2))) as rollouts:
        collected = rollouts.collect(settings, 0, 1)
    assert [episode.seeds for group in collected.kept for episode in group.episodes] == seeds[3:]
    if scores_groups:
        assert {len(batch) for own in batches.values() for batch in own} == {3}
    elif engine == "embedded":
        assert batches == {0: [seeds[:3], seeds[6:8]], 1: [seeds[3:6], seeds[8:]]}
    else:
        assert {len(batch) for own in batches.values() for batch in own} == {1}


@pytest.mark.parametrize(("overlap", "played_with"), [(False, [4, 5, 6]), (True, [4, 4, 5])])
def test_with_overlap_a_step_is_played_while_the_one_before_trains(overlap, played_with):
    version, versions, began = 4, {}, {step: threading.Event() for step in (5, 6, 7)}

    def collect(step, order):
        began[step].set()
        threading.Event().wait(0.02)
        versions[step] = version
        return Collection((), ())

    supply = GroupSupply(collect, 7, overlap)
    for step in (5, 6, 7):
        lag = supply.take(step).version_lag
        assert lag == step - 1 - versions[step]
        if step < 7:
            assert began[step + 1].wait(5 if overlap else 0.01) == overlap
        supply.wait()
        version = step
    assert list(versions.values()) == played_with
