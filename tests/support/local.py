"""A run's real parts in one process."""

from contextlib import closing, contextmanager

from nibble.rl.loop import run_dapo
from nibble.rl.recipe.loading import load_recipe
from nibble.rl.run import Run
from nibble.rl.store.run_folder import RunFolder
from nibble.rl.watch.display import StepDisplay
from nibble.rl.watch.tracking import wandb_tracker
from nibble.rollout.engines.sglang.server_setup import ServerSetup
from nibble.rollout.fleet.rollouts import Rollouts
from nibble.rollout.fleet.worker import RolloutWorker
from nibble.rollout.settings import EnvSettings, RolloutSettings
from tests.support.builders import make_trainer, model_settings
from tests.support.paid_env import PAID
from tests.support.toy_envs import env_id

TOKEN_BUDGET = 4096
SMALL = "dapo={steps: 40, groups: 2, group_size: 4, max_rounds: 2, minibatches: 1, lr: 1.0e-3}"


class LocalWorker:
    """What `RemoteWorker` is, without Ray."""

    def __init__(self, name, *arguments):
        self.name, self._arguments, self.worker = name, arguments, None

    def wait_until_started(self):
        self.worker = RolloutWorker(*self._arguments)

    def close(self):
        if self.worker:
            self.worker.close()

    def __getattr__(self, method):
        return getattr(self.worker, method)


class LocalTrainer:
    """What `RemoteTrainer` is, without Ray."""

    def __init__(self, trainer):
        self._trainer = trainer

    def put_adapter(self, name):
        shards = []
        return self._trainer.describe_adapter(name, shards.append), shards

    def __getattr__(self, method):
        return getattr(self._trainer, method)


@contextmanager
def local_rollouts(model, settings, keys=None, env=None, eval_envs=None, run_id=None):
    run_id = run_id or ServerSetup().run_id  # An engine that starts deletes the adapters of any other with its id.

    def launch(index):
        arguments = (
            model,
            env or EnvSettings(id=env_id("Echo")),
            settings,
            TOKEN_BUDGET,
            ServerSetup(index, run_id=run_id, keys=keys),
            None,
            eval_envs,
        )
        return LocalWorker(f"SGLang engine {index}", *arguments)

    with closing(Rollouts(launch, settings)) as rollouts:
        for worker in rollouts.workers:
            worker.wait_until_started()
        yield rollouts


@contextmanager
def local_run(trainer, rollouts, run_dir, *keys):
    """Gives the run's folder, and a function that takes the DAPO steps that are left."""
    recipe = load_recipe(
        "mario-tiny", [f"run_dir={run_dir}", "sft=null", "eval.episodes=0", "wandb.mode=disabled", *keys]
    )
    folder = RunFolder(recipe)

    def train():
        if folder.checkpoint:
            trainer.restore(folder.checkpoint.folder, recipe.dapo)
        with wandb_tracker(recipe, folder) as tracker:
            run = Run(recipe, folder, trainer, rollouts, StepDisplay(), tracker)
            with run.saved_if_cut_short():
                run_dapo(run, trainer, rollouts, recipe.dapo, recipe.rollout, 0)

    with folder.opened():
        yield folder, train


@contextmanager
def run_on(tmp_path, *keys, **args):
    """A small run on the embedded engine and `Paid`, which gets `args`."""
    model = model_settings(lora={"rank": 8, "alpha": 16})
    trainer = LocalTrainer(make_trainer(model))
    with (
        local_rollouts(model, RolloutSettings(max_tokens=1), env=EnvSettings(id=PAID, args=args)) as rollouts,
        local_run(trainer, rollouts, tmp_path, SMALL, *keys) as (folder, train),
    ):
        yield trainer, folder, train
