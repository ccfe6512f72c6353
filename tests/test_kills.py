"""SIGKILL at seeded moments, against a run that was left alone."""

import os
import random
import sys

import psutil
import pytest

from tests.commands import Command, read_metrics
from tests.paid_env import PAID
from tests.test_resume import outcome
from tests.wandb_files import wandb_history

KEYS = ["sft={steps: 30, lr: 5.0e-4, teacher_episodes: 6}", "dapo={steps: 14, lr: 2.0e-4, groups: 2, group_size: 8}"]
KEYS += [f"env.id={PAID}", "eval.episodes=8", "checkpoint={every: 2, keep: 2}"]

# The command, with a stop at the nth time that it comes to a place. Random times would miss the short ones.
DRIVER = """
import importlib, os, signal, sys, threading
from rl import cli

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
    "before any checkpoint": ("rl.run.Run.record", [1, 2], 0),
    "in SFT": ("rl.run.Run.updating", [4, 5, 6], 0.02),
    "in SFT's save": ("rl.run_folder.RunFolder.save_checkpoint", [2, 3], 0.015),
    "in SFT's evaluation": ("rl.run.Run._evaluate", [1], 0.005),
    "between stages": ("rollout.supply.GroupSupply.__init__", [1], 0),
    "in rollout": ("rollout.rollouts.Rollouts.collect", [3, 4], 0.01),
    "in sync": ("rollout.rollouts.Rollouts.publish", [4, 5], 0.01),
    "in DAPO's save": ("rl.run_folder.RunFolder.save_checkpoint", [2], 0.015),
    "before the adapter is copied": ("rl.run_folder.RunFolder._copy_adapter", [2], 0),
    "after the last save": ("rl.tracking.Tracker.finish", [1], 0),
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
def test_a_run_that_is_killed_again_and_again_ends_the_same(tmp_path, moments):
    unbroken, killed = tmp_path / "unbroken", tmp_path / "killed"
    Command("train", "mario-tiny", f"run_dir={unbroken}", *KEYS).finish()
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
