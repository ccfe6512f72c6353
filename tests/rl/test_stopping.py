"""What is saved when a signal or the environment stops a run in mid-step."""

import itertools
import signal
import time
from dataclasses import replace

import pytest

from nibble.core.errors import Collapsed
from nibble.rl.watch import interruption
from nibble.rollout.fleet.worker import RolloutWorker
from nibble.rollout.play.drops import EnvironmentFailed
from tests.support.local import run_on


def during_step(trainer, number, action):
    def adapter_norms():
        if next(steps) == number:
            action()
        return original()

    steps = itertools.count()  # The norms are read as a stage begins, and at the end of each step's updates.
    original, trainer.adapter_norms = trainer.adapter_norms, adapter_norms


@pytest.mark.parametrize(("signals", "pause", "saved"), [(1, 0, 3), (2, 0, 3), (2, 0.3, 2)])
def test_a_signal_waits_for_the_step_unless_it_is_repeated_later(tmp_path, monkeypatch, signals, pause, saved):
    def interrupt():
        for _ in range(signals):
            signal.raise_signal(signal.SIGTERM)
            time.sleep(pause)

    monkeypatch.setattr(interruption, "_ECHO_SECONDS", 0.2)
    with run_on(tmp_path, "checkpoint.every=2") as (trainer, folder, train), pytest.raises(KeyboardInterrupt):
        during_step(trainer, 3, interrupt)
        train()
    assert folder.checkpoint.step == len(folder.rows) == saved
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_a_signal_does_not_hide_a_collapse(tmp_path):
    with run_on(tmp_path, "guard.patience=2", reward=1) as (trainer, folder, train), pytest.raises(Collapsed):
        during_step(trainer, 2, lambda: signal.raise_signal(signal.SIGTERM))
        train()
    assert folder.checkpoint.step == 0


@pytest.mark.parametrize(("overlap", "last_adapter"), [(False, "dapo-2"), (True, "dapo-1")])
def test_an_environment_that_breaks_loses_no_step(tmp_path, monkeypatch, overlap, last_adapter):
    """Either way, it breaks for the episodes of step 3."""

    def play(worker, seeds, adapter):
        if adapter == last_adapter:
            broken.touch()
        return original(worker, seeds, adapter)

    original, broken = RolloutWorker.play, tmp_path / "broken"
    monkeypatch.setattr(RolloutWorker, "play", play)
    with run_on(tmp_path, f"rollout.overlap={overlap}", broken_by=str(broken)) as (_, folder, train):
        with pytest.raises(EnvironmentFailed, match="ZeroDivisionError"):
            train()
        assert folder.checkpoint.step == len(folder.rows) == 2


def test_with_overlap_the_newest_adapter_must_reach_the_target_too(tmp_path, monkeypatch):
    """Adapter 2 earns nothing. The episodes of steps 1 and 2, which reach the target, come from the first adapter."""

    def play(worker, seeds, adapter):
        episodes = original(worker, seeds, adapter)
        unpaid = [replace(one, turns=tuple(replace(turn, reward=0) for turn in one.turns)) for one in episodes]
        return unpaid if adapter == "dapo-2" else episodes

    original = RolloutWorker.play
    monkeypatch.setattr(RolloutWorker, "play", play)
    with run_on(tmp_path, "rollout.overlap=true", "dapo.target={value: 0.01, steps: 2}") as (_, folder, train):
        train()
    first, second, third = (row.get("target/rollout/raw_reward") for row in folder.rows)
    assert first is None and second == 0 and third > 0.01


def test_a_target_on_an_evaluation_ends_the_run_at_an_evaluation(tmp_path):
    keys = "eval={episodes: 4, every: 2}", "dapo.target={metric: eval/reward, value: -1, steps: 2}"
    with run_on(tmp_path, *keys) as (_, folder, train):
        train()
    assert folder.checkpoint.step == len(folder.rows) == 4
