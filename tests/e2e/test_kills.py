"""SIGKILL at seeded moments, against a run that was left alone, in this process."""

import os
import random
import sys

import psutil
import pytest

from tests.support.commands import Command, read_metrics
from tests.support.runs import TOY, outcome, train_here
from tests.support.wandb_files import wandb_history

pytest_plugins = ["tests.support.without_ray"]

KEYS = [*TOY, "checkpoint={every: 2, keep: 2}"]

# The command, with a stop at the nth time that it comes to a place. Random times would miss the short ones.
DRIVER = """
import importlib, os, signal, sys, threading
from nibble.rl.commands import cli

module, owner, method = sys.argv.pop(1).rsplit(".", 2)
owner = getattr(importlib.import_module(module), owner)
calls_left, delay = int(sys.argv.pop(1)), float(sys.argv.pop(1))
original = getattr(owner, method)

def counted(*args, **kwargs):
    global calls_left
    calls_left -= 1
    if calls_left == 0:
        stop = threading.Timer(delay, os.kill, (os.getpid(), signal.SIGSTOP))
        stop.start() if delay else stop.run()
    return original(*args, **kwargs)

setattr(owner, method, counted)
cli.main()
"""
# Each place, the calls to it that may be the last, and the most seconds after that.
MOMENTS = {
    "before any checkpoint": ("nibble.rl.watch.journal.Journal.line", [1, 2], 0),
    "in SFT": ("nibble.rl.store.checkpointer.Checkpointer.updating", [4, 5, 6], 0.02),
    "in SFT's save": ("nibble.rl.store.run_folder.RunFolder.save_checkpoint", [2, 3], 0.015),
    "in SFT's evaluation": ("nibble.rl.evaluation.Evaluator.run", [1], 0.005),
    "between stages": ("nibble.rollout.fleet.supply.GroupSupply.__init__", [1], 0),
    "in rollout": ("nibble.rollout.fleet.rollouts.Rollouts.collect", [3, 4], 0.01),
    "in sync": ("nibble.rollout.fleet.rollouts.Rollouts.publish", [4, 5], 0.01),
    "in DAPO's save": ("nibble.rl.store.run_folder.RunFolder.save_checkpoint", [2], 0.015),
    "before the adapter is copied": ("nibble.rl.store.run_folder.RunFolder._copy_adapter", [2], 0),
    "after the last save": ("nibble.rl.watch.tracking.Tracker.finish", [1], 0),
}


def kill_at(moment, run_dir):
    place, counts, longest = MOMENTS[moment]
    draw = random.Random(moment)
    arguments = place, draw.choice(counts), draw.uniform(0, longest), "train", "mario-tiny", f"run_dir={run_dir}"
    command = Command("-c", DRIVER, *arguments, *KEYS, program=[sys.executable])
    assert command.wait_until(lambda: command.process.status() == psutil.STATUS_STOPPED), command.stderr
    command.kill()
    psutil.wait_procs([command.process], timeout=10)


@pytest.mark.parametrize(
    "moments",
    [
        pytest.param(["in SFT's save", "in sync", "after the last save"], marks=pytest.mark.slow, id="three"),
        pytest.param(list(MOMENTS), marks=[pytest.mark.accept, pytest.mark.timeout(1800)], id="ten"),
    ],
)
def test_a_run_that_is_killed_again_and_again_ends_the_same(task, tmp_path, moments):
    unbroken, killed = tmp_path / "unbroken", tmp_path / "killed"
    train_here(unbroken, *KEYS)
    for moment in moments:
        kill_at(moment, killed)
    Command("train", "mario-tiny", f"run_dir={killed}", *KEYS).finish()
    assert outcome(killed) == outcome(unbroken) and len(rows := read_metrics(killed)) == 44
    assert len({row["adapter/b_norm"] for row in rows}) == 44
    assert sorted(os.listdir(killed / "checkpoints")) == sorted(os.listdir(unbroken / "checkpoints"))

    files = sorted(killed.glob("wandb/offline-run-*/*.wandb"))
    assert len(files) > len(moments) and len({path.name for path in files}) == 1  # The name holds the run's id.
    latest = {logged["run_step"]: logged for path in files for logged in wandb_history(path)}
    assert [latest[number]["adapter/b_norm"] for number in range(1, 45)] == [row["adapter/b_norm"] for row in rows]
