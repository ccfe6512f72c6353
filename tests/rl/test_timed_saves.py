"""Checkpoints by elapsed time, on a clock that only steps and saves move."""

from types import SimpleNamespace

import pytest

from nibble.core.errors import Collapsed
from nibble.rl.store import checkpointer
from tests.support.local import run_on


def slow_down(monkeypatch, trainer, **minutes):
    """Each named method of the trainer takes that many minutes."""
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(checkpointer, "time", clock)
    for name, taken in minutes.items():
        method = getattr(trainer, name)

        def slow(*args, method=method, taken=taken):
            clock.now += 60 * taken
            return method(*args)

        setattr(trainer, name, slow)


def saved(folder):
    return sorted(path.name.removeprefix("dapo-00000") for path in (folder.path / "checkpoints").glob("dapo-*"))


@pytest.mark.parametrize(("keys", "steps"), [([], "2457"), (["checkpoint.minutes=null"], "57")])
def test_slow_steps_are_saved_a_quarter_of_an_hour_after_the_last_save(tmp_path, monkeypatch, keys, steps):
    with run_on(tmp_path, "dapo.steps=7", "checkpoint={every: 5, keep: 9}", *keys) as (trainer, folder, train):
        slow_down(monkeypatch, trainer, optim_step=8)
        train()
    assert saved(folder) == list(steps)


def test_the_time_that_a_save_takes_does_not_make_the_next_one_due(tmp_path, monkeypatch):
    with run_on(tmp_path, "dapo.steps=5", "checkpoint.keep=9") as (trainer, folder, train):
        slow_down(monkeypatch, trainer, optim_step=8, save=20)
        train()
    assert saved(folder) == list("245")


def test_timed_saves_of_a_collapsing_run_do_not_push_out_the_last_healthy_checkpoint(tmp_path, monkeypatch):
    with run_on(tmp_path, "dapo.steps=2") as (_, _, train):
        train()
    with run_on(tmp_path, "checkpoint.keep=1", reward=0) as (trainer, folder, train), pytest.raises(Collapsed):
        slow_down(monkeypatch, trainer, adapter_norms=20)  # A step with no signal reads them too.
        train()
    assert saved(folder) == ["2", "6.collapsed"] and folder.checkpoint.step == 2
