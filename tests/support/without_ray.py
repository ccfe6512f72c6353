"""The commands `train` and `eval`, whole but in one process, on the toy task that a release's run was made with.

PYTEST_DONT_REWRITE, as tests import it before pytest loads it as a plugin.
"""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.builders import make_trainer, nibble_command
from tests.support.local import LocalTrainer, local_rollouts

RELEASED = Path(__file__).parent / "released" / "1f5d826"


class Task:
    """A working folder with recipe.yaml, which names the run `run`."""

    def __init__(self):
        self.started = []
        """The recipe that the engines got, for each launch."""

    def train(self, *overrides, status=0):
        return nibble_command("train", "recipe.yaml", *overrides, status=status)

    def evaluate(self, *arguments):
        return json.loads(nibble_command("eval", "recipe.yaml", "--json", *arguments).stdout)

    def start_engines(self, stack, job, stored):
        self.started.append(recipe := job.recipe)
        return stack.enter_context(local_rollouts(job.model, recipe.rollout, None, recipe.env, recipe.eval_envs))

    def start_actors(self, stack, job, shared, folder):
        return LocalTrainer(make_trainer(job.model)), self.start_engines(stack, job, shared), None


@pytest.fixture
def task(monkeypatch):
    shutil.copytree(RELEASED, ".", ignore=shutil.ignore_patterns("run"), dirs_exist_ok=True)
    monkeypatch.setenv("JUDGE_KEY", "fixture-third-key")
    monkeypatch.setattr("nibble.rl.launch.start_actors", (task := Task()).start_actors)
    monkeypatch.setattr("nibble.rl.cluster.startup.start_engines", task.start_engines)
    return task


@pytest.fixture
def released(task):
    """What 1f5d826 wrote for the task in two launches, of 2 and 3 DAPO steps, with another JUDGE_KEY in each."""
    run = Path(shutil.copytree(RELEASED / "run", "run")).absolute()
    (run / "recipe.yaml").write_text((run / "recipe.yaml").read_text().replace("/FOLDER", str(run.parent)))
    return run


def files_with(text, folder):
    return [path for path in Path(folder).rglob("*") if path.is_file() and text.encode() in path.read_bytes()]
