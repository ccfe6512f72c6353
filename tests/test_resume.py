"""Interrupted and extended runs, against one that was left alone."""

import json
import os
import re
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.commands import SHORT, Command, read_metrics
from tests.toy_envs import env_id

pytestmark = pytest.mark.slow


def train(run_dir, *overrides, **options):
    keys = [*SHORT, "sft.steps=150", "dapo.steps=8", "checkpoint.every=3", *overrides]
    return Command("train", "mario-tiny", f"run_dir={run_dir}", *keys, **options)


def outcome(run_dir, ignoring=("perf/",)):
    rows = [
        {name: value for name, value in row.items() if not name.startswith(ignoring)} for row in read_metrics(run_dir)
    ]
    return rows, (run_dir / "adapter" / "adapter.safetensors").read_bytes()


def has_recorded(run_dir, stage, step):
    return lambda: any((row["stage"], row["step"]) == (stage, step) for row in read_metrics(run_dir))


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("unbroken")
    train(run_dir).finish()
    return run_dir


@pytest.fixture(scope="module")
def cloned(tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("cloned")
    train(run_dir, "dapo.steps=0").finish()
    return run_dir


def test_an_interrupted_run_goes_on_from_its_checkpoint_and_ends_the_same(unbroken, tmp_path):
    for stage, step, number in [("sft", 10, signal.SIGTERM), ("dapo", 4, signal.SIGINT)]:
        command = train(tmp_path, "checkpoint.every=1000")
        assert command.wait_until(has_recorded(tmp_path, stage, step)), command.stderr
        if number == signal.SIGINT:
            os.killpg(command.process.pid, number)  # Ctrl-C reaches the whole group.
        else:
            command.process.terminate()
        command.finish(status=1)
        assert "interrupted" in command.stderr and "Traceback" not in command.stderr
        saved = "{stage}-{step:06d}".format(**read_metrics(tmp_path)[-1])
        assert (tmp_path / "checkpoints" / saved).is_dir()  # No step is lost.
    last = train(tmp_path).finish()
    assert f"going on from {tmp_path}/checkpoints/dapo-" in last.stderr
    assert "sft step" not in last.stderr and "dapo step 4/" not in last.stderr
    assert outcome(tmp_path) == outcome(unbroken)


def test_a_run_on_every_core_resumes_to_the_same_end(tmp_path):
    """The other tests give each actor one thread."""
    options = {"env": {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}}
    keys, whole, resumed = ("sft.steps=20", "dapo.steps=2", "checkpoint.every=1"), tmp_path / "a", tmp_path / "b"
    train(whole, *keys, **options).finish()
    shutil.copytree(whole, resumed, symlinks=True)
    shutil.rmtree(resumed / "checkpoints" / "dapo-000002")
    shutil.rmtree(resumed / "adapter")
    assert "dapo step 2/" in train(resumed, *keys, **options).finish().stderr
    assert outcome(resumed) == outcome(whole) and read_metrics(whole)[-1]["train/grad_norm"] > 0


def test_a_dead_rank_restarts_the_trainer_and_changes_nothing_until_it_dies_too_often(unbroken, tmp_path):
    def kill_the_trainer():
        for process in command.descendants:
            with suppress(psutil.Error, OSError):
                if any("gloo" in Path(f"/proc/{process.pid}/task/{t.id}/comm").read_text() for t in process.threads()):
                    process.kill()

    command = train(tmp_path, "trainer.restarts=1")
    assert command.wait_until(has_recorded(tmp_path, "dapo", 1)), command.stderr
    kill_the_trainer()
    assert command.wait_until(has_recorded(tmp_path, "dapo", 4)), command.stderr
    kill_the_trainer()
    assert command.wait_until(lambda: command.stderr.count("going on from") == 2), command.stderr
    kill_the_trainer()
    assert "used up trainer.restarts=1" in command.finish(status=1).stderr and "Traceback" not in command.stderr
    assert re.findall(r"rank 0 died.*\nRestart 1 of 1 begins, from .*/(.*)", command.stderr) == [
        "sft-000150",
        "dapo-000003",
    ]
    rows, _ = outcome(tmp_path)
    assert len(rows) >= 153 and rows == outcome(unbroken)[0][: len(rows)]


def test_raising_the_steps_extends_a_finished_run(unbroken, cloned, tmp_path):
    shutil.copytree(cloned, tmp_path, symlinks=True, dirs_exist_ok=True)
    target = "dapo.target={metric: rollout/raw_reward, value: 0, steps: 2}"
    assert "reached dapo.target" in train(tmp_path, target).finish().stderr
    last = read_metrics(tmp_path)[-1]
    assert (last["stage"], last["step"], "eval/reward" in last) == ("dapo", 2, True)
    assert "dapo.target was" in train(tmp_path, "dapo.target=null").finish().stderr
    assert outcome(tmp_path, ignoring := ("perf/", "eval/", "noise/", "guard/eval_")) == outcome(unbroken, ignoring)


def test_dapo_from_a_warm_start_on_two_replicas_plays_the_same_first_step(unbroken, cloned, tmp_path):
    shutil.copytree(cloned, tmp_path / "sft", symlinks=True)
    keys = [f"model.warm_start={tmp_path}/sft/adapter", "sft=null", "dapo.steps=1", "dapo.lr=0", "rollout.replicas=2"]
    train(tmp_path / "dapo", *keys).finish()
    assert outcome(tmp_path / "dapo")[1] == outcome(tmp_path / "sft")[1]
    first, expected = ((run / "episodes" / "dapo-000001.jsonl").read_text() for run in (tmp_path / "dapo", unbroken))
    assert first == expected
    assert read_metrics(tmp_path / "dapo")[0]["env/distance"] == read_metrics(unbroken)[150]["env/distance"]

    shutil.rmtree(tmp_path / "sft")  # A resume no longer needs the warm start.
    train(tmp_path / "dapo", *keys, "dapo.steps=2", "rollout.replicas=1").finish()
    assert len(read_metrics(tmp_path / "dapo")) == 2


def test_a_run_says_when_it_learns_nothing_and_survives_a_failed_video(tmp_path):
    env = f"env={{id: '{env_id('CannotRender')}', args: {{reward: 1}}}}"
    command = train(tmp_path, env, "sft=null", "dapo={steps: 9, max_rounds: 2}", "guard.patience=2").finish()
    assert "step 2 trained on nothing" in command.stderr and "2 of those steps made no update" in command.stdout
    assert "there is no dapo.gif" in command.stderr and "the task is solved" in command.stderr
    assert read_metrics(tmp_path)[-1]["adapter/b_norm"] == 0


def test_a_collapse_of_mario_ends_in_status_3_at_the_adapter_of_sft(tmp_path):
    command = train(tmp_path, "dapo.lr=0.3", "dapo.steps=40", "dapo.max_rounds=1").finish(status=3)
    assert "Traceback" not in command.stderr and "What to try" in command.stderr
    assert f"The last healthy checkpoint is {tmp_path}/checkpoints/sft-000150" in command.stderr
    assert outcome(tmp_path)[1] == (tmp_path / "checkpoints/sft-000150/adapter/adapter.safetensors").read_bytes()


def test_sft_on_rows_of_ids_needs_no_tokenizer_and_no_environment(oracle, tmp_path):
    rows = [{"input_ids": [first, 7, first + 1], "labels": [-100, -100, first + 1]} for first in range(8)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    recipe = {
        "run_dir": "run",
        "model": {"base": str(oracle.base)},
        "sft": {"data": "rows.jsonl", "steps": 30, "lr": 3e-3},
    }
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    Command("train", "recipe.yaml", cwd=tmp_path).finish()
    losses = [row["train/loss"] for row in read_metrics(tmp_path / "run")]
    assert losses[-1] < losses[0] / 2


def test_a_users_environment_with_history_learns_through_the_library(tmp_path):
    keys = [f"run_dir={tmp_path}", f"env.id={env_id('Echo')}", "sft=null", "rollout={max_tokens: 2, history: all}"]
    keys += ["dapo={steps: 12, lr: 3e-3}", "wandb.mode=disabled"]
    script = "import nibble, sys; nibble.train('mario-tiny', *sys.argv[1:]); assert 'torch' not in sys.modules"
    Command("-c", script, *keys, program=[sys.executable]).finish()
    rewards = [row["rollout/raw_reward"] for row in read_metrics(tmp_path)]
    assert rewards[-1] > 1.5 * rewards[0]
