"""Runs on Ray that a signal or a death cuts short, against one that was left alone, in this process."""

import os
import re
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.support.builders import tiny_glm
from tests.support.commands import Command, read_metrics
from tests.support.runs import TOY, outcome, train_here

pytest_plugins = ["tests.support.without_ray"]
pytestmark = pytest.mark.slow

ENDLESS = "dapo.steps=10000"  # So that the run cannot end before the test has acted.


def train(run_dir, *overrides, **options):
    return Command("train", "mario-tiny", f"run_dir={run_dir}", *overrides, **options)


def has_recorded(run_dir, stage, step):
    return lambda: any((row["stage"], row["step"]) == (stage, step) for row in read_metrics(run_dir))


def test_an_interrupted_run_goes_on_from_its_checkpoint_and_ends_the_same(task, tmp_path):
    run, unbroken = tmp_path / "run", tmp_path / "unbroken"
    keys = [*TOY, "sft.steps=100", "sft.lr=1.5e-4"]
    for stage, number in [("sft", signal.SIGTERM), ("dapo", signal.SIGINT)]:
        command = train(run, *keys, ENDLESS, "checkpoint.every=1000")
        assert command.wait_until(has_recorded(run, stage, 4)), command.stderr
        os.killpg(command.process.pid, number)  # Ctrl-C, `timeout` and schedulers reach the whole group.
        command.finish(status=1, timeout=45)
        assert "interrupted" in command.stderr and "Traceback" not in command.stderr
        step = read_metrics(run)[-1]["step"]
        assert (run / "checkpoints" / f"{stage}-{step:06d}").is_dir()  # No step is lost.

    keys.append(f"dapo.steps={step + 3}")
    log = train_here(run, *keys).stderr
    assert f"going on from {run}/checkpoints/dapo-{step:06d}" in log
    assert "sft step" not in log and f"dapo step {step}/" not in log
    train_here(unbroken, *keys)
    assert outcome(run) == outcome(unbroken) and all(row["train/grad_norm"] > 0 for row in read_metrics(run))


def test_a_dead_rank_restarts_the_trainer_and_changes_nothing_until_it_dies_too_often(task, tmp_path):
    def kill_the_trainer():
        for process in command.descendants:
            with suppress(psutil.Error, OSError):
                if any("gloo" in Path(f"/proc/{process.pid}/task/{t.id}/comm").read_text() for t in process.threads()):
                    process.kill()

    run, unbroken = tmp_path / "run", tmp_path / "unbroken"
    command = train(run, *TOY, ENDLESS, "checkpoint.every=15", "trainer.restarts=1")
    assert command.wait_until(has_recorded(run, "dapo", 1)), command.stderr
    kill_the_trainer()
    assert command.wait_until(has_recorded(run, "dapo", 16)), command.stderr
    kill_the_trainer()
    assert command.wait_until(lambda: command.stderr.count("going on from") == 2), command.stderr
    kill_the_trainer()
    assert "used up trainer.restarts=1" in command.finish(status=1).stderr and "Traceback" not in command.stderr
    origins = re.findall(r"rank 0 died.*\nRestart 1 of 1 begins, from .*/(.*)", command.stderr)
    assert origins == ["sft-000030", "dapo-000015"]
    rows, _ = outcome(run)
    train_here(unbroken, *TOY, f"dapo.steps={rows[-1]['step'] + 1}")
    assert len(rows) >= 30 + 15 and rows == outcome(unbroken)[0][:-1]


def test_a_run_of_the_library_on_every_core_needs_no_torch_in_the_driver_and_resumes_to_the_same_end(tmp_path):
    """The other tests give each actor one thread."""
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    # The system prompt makes the products large enough to be shared among threads.
    keys = [*TOY, f"chat.system={'Say the word back. ' * 3}", "checkpoint.every=1"]
    keys += ["sft.steps=3", "dapo.steps=2", "dapo.minibatches=2"]
    script = "import nibble, sys; nibble.train('mario-tiny', *sys.argv[1:]); assert 'torch' not in sys.modules"
    tiny_glm()  # The driver does need torch to quantize a base, once.
    Command("-c", script, f"run_dir={whole}", *keys, program=[sys.executable], env=environment).finish()
    shutil.copytree(whole, resumed, symlinks=True)
    shutil.rmtree(resumed / "checkpoints" / "dapo-000002")
    shutil.rmtree(resumed / "adapter")
    log = train(resumed, *keys, env=environment).finish().stderr
    assert "dapo step 2/" in log and "dapo step 1/" not in log
    assert outcome(resumed) == outcome(whole) and read_metrics(whole)[-1]["train/grad_norm"] > 0
