"""Taking turns on one GPU, and the log of what the trainer uses."""

from contextlib import closing
from functools import partial

import pytest
import torch

from nibble.rl.cluster import placement
from nibble.rl.plan import report
from nibble.rl.plan.ranks import RankMemory
from nibble.rl.run import Run
from nibble.rollout.fleet.rollouts import Rollouts
from nibble.rollout.settings import EnvSettings, RolloutSettings
from nibble.trainer.gpu_usage import GpuUsage
from tests.support import local
from tests.support.builders import make_trainer, model_settings
from tests.support.local import SMALL, LocalTrainer, LocalWorker, local_run, run_on
from tests.support.paid_env import PAID

GB = 10**9


@pytest.mark.parametrize(("gpus", "is_shared"), [(1, True), (2, False)])
def test_an_engine_knows_that_it_shares_a_gpu(gpus, is_shared):
    _, share = placement._gpu_shares(gpus, ranks=1, replicas=1, may_grow=False)
    assert placement.Slot("node", {"num_gpus": share}).shares_gpu == is_shared


@pytest.mark.parametrize(
    ("shares_gpus", "overlap", "events"),
    [(True, False, ["engine", "step", "trainer"] * 2), (True, True, ["step"] * 2), (False, False, ["step"] * 2)],
)
def test_each_side_gives_its_cached_memory_back_when_its_turn_ends(tmp_path, monkeypatch, shares_gpus, overlap, events):
    def noting(name, method):
        def noted(*args):
            seen.append(name)
            return method(*args)

        return noted

    seen, model, settings = [], model_settings(), RolloutSettings(max_tokens=1, overlap=overlap)
    trainer, worker = LocalTrainer(make_trainer(model)), LocalWorker("engine", model, EnvSettings(id=PAID), settings)
    trainer.optim_step = noting("step", trainer.optim_step)
    trainer.release_memory = partial(seen.append, "trainer")
    monkeypatch.setattr(torch.cuda, "empty_cache", partial(seen.append, "engine"))
    with closing(Rollouts(lambda index: worker, settings, shares_gpus)) as rollouts:
        worker.wait_until_started()
        with local_run(trainer, rollouts, tmp_path, SMALL, "dapo.steps=2", f"rollout.{overlap=}") as (_, train):
            train()
    assert seen == events


def test_memory_is_looked_at_after_the_first_step_of_each_launch(tmp_path, monkeypatch):
    after = []
    monkeypatch.setattr(local, "Run", partial(Run, after_first_step=lambda: after.append(len(folder.rows))))
    for steps in (2, 4):
        with run_on(tmp_path, f"dapo.steps={steps}") as (_, folder, train):
            train()
    assert after == [1, 3]


def test_the_log_sets_each_figure_against_the_plans(monkeypatch):
    monkeypatch.setattr(report.log, "info", (lines := []).append)
    held = dict(base_bytes=20 * GB, adapter_bytes=GB, gradient_bytes=2 * GB, optimizer_bytes=6 * GB, sync_bytes=GB)
    in_a_pass = dict(activation_bytes=4 * GB, selection_bytes=0, layer_bytes=6 * GB, dispatch_bytes=0, logit_bytes=GB)
    planned = RankMemory(0, **held, **in_a_pass, nccl_bytes=3 * GB, allowance_bytes=4 * GB)
    report.log_usage(planned, make_trainer(model_settings()).gpu_usage)
    assert not lines  # On a CPU.
    report.log_usage(planned, lambda: GpuUsage(35 * GB, 37 * GB, 6 * GB))
    tensors, reserved, other = lines[0].splitlines()[1:]
    assert "35.0 GB used, 39.0 planned" in tensors and "37.0 GB used, 41.0 planned" in reserved
    assert "6.0 GB used, 5.0 planned" in other
