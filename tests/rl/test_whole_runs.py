"""How runs are extended, begun from an adapter, and ended: the whole `train` command, in one process."""

import shutil

import pytest

from tests.support.commands import SHORT, read_metrics
from tests.support.runs import outcome, train_here
from tests.support.toy_envs import env_id

pytest_plugins = ["tests.support.without_ray"]
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("task")]

MARIO = [*SHORT, "dapo.steps=4", "checkpoint.every=3"]


@pytest.fixture(scope="module")
def references(tmp_path_factory):
    """A finished run is not trained again, so only the first test that asks for one waits for it."""
    return tmp_path_factory.mktemp("references")


@pytest.fixture
def unbroken(references):
    train_here(references / "unbroken", *MARIO)
    return references / "unbroken"


@pytest.fixture
def cloned(references, tmp_path):
    train_here(references / "cloned", *MARIO, "dapo.steps=0")
    return shutil.copytree(references / "cloned", tmp_path / "cloned", symlinks=True)


def test_raising_the_steps_extends_a_finished_run(unbroken, cloned):
    target = "dapo.target={metric: rollout/raw_reward, value: 0, steps: 2}"
    assert "reached dapo.target" in train_here(cloned, *MARIO, target).stderr
    last = read_metrics(cloned)[-1]
    assert (last["stage"], last["step"], "eval/reward" in last) == ("dapo", 2, True)
    assert "dapo.target was" in train_here(cloned, *MARIO, "dapo.target=null").stderr
    assert outcome(cloned, ignoring := ("perf/", "eval/", "noise/", "guard/eval_")) == outcome(unbroken, ignoring)


def test_dapo_from_a_warm_start_on_two_replicas_plays_the_same_first_step(unbroken, cloned, tmp_path):
    run = tmp_path / "run"
    keys = [*MARIO, f"model.warm_start={cloned}/adapter", "sft=null", "dapo.steps=1", "dapo.lr=0", "rollout.replicas=2"]
    train_here(run, *keys)
    assert outcome(run)[1] == outcome(cloned)[1]
    first, expected = ((folder / "episodes" / "dapo-000001.jsonl").read_text() for folder in (run, unbroken))
    assert first == expected
    (row,) = read_metrics(run)
    assert row["rollout/engines"] == 2 and row["env/distance"] == read_metrics(unbroken)[40]["env/distance"]

    shutil.rmtree(cloned)  # A resume no longer needs the warm start.
    train_here(run, *keys, "dapo.steps=2", "rollout.replicas=1")
    assert len(read_metrics(run)) == 2


def test_a_collapse_of_mario_ends_in_status_3_at_the_adapter_of_sft(tmp_path):
    """A high rate alone would not do: by chance it may freeze the policy on a route that pays."""
    keys = "sft.steps=150", "dapo.lr=0.02", "dapo.entropy=10", "dapo.steps=40", "dapo.max_rounds=1"
    log = train_here(tmp_path, *MARIO, *keys, status=3).stderr
    assert "Traceback" not in log and "What to try" in log
    assert f"checkpoint is {tmp_path}/checkpoints/sft-000150. Change the recipe" in log
    assert outcome(tmp_path)[1] == (tmp_path / "checkpoints/sft-000150/adapter/adapter.safetensors").read_bytes()


def test_a_run_says_when_it_learns_nothing_and_survives_a_failed_video(tmp_path):
    env = f"env={{id: '{env_id('CannotRender')}', args: {{reward: 1}}}}"
    result = train_here(tmp_path, *SHORT, env, "sft=null", "dapo={steps: 9, max_rounds: 2}", "guard.patience=2")
    assert "step 2 trained on nothing" in result.stderr and "2 of those steps made no update" in result.stdout
    assert "there is no dapo.gif" in result.stderr and "the task is solved" in result.stderr
    assert read_metrics(tmp_path)[-1]["adapter/b_norm"] == 0


def test_a_users_environment_with_history_learns(tmp_path):
    keys = [f"env.id={env_id('Echo')}", "sft=null", "rollout={max_tokens: 2, history: all}"]
    train_here(tmp_path, *keys, "dapo={steps: 12, lr: 3e-3}")
    rewards = [row["rollout/raw_reward"] for row in read_metrics(tmp_path)]
    assert rewards[-1] > 1.5 * rewards[0]


def test_an_environment_that_breaks_in_a_step_ends_the_run_with_its_traceback(tmp_path):
    log = train_here(tmp_path, *SHORT, f"env.id={env_id('Broken')}", status=1).stderr
    assert "the environment broke" in log and "Traceback" in log
