"""Several trainer ranks as Ray actors."""

import json
import os
import subprocess
import sys

import pytest

from tests.commands import SHORT, Command, read_metrics
from tests.oracle import logprobs_of, random_ids

pytestmark = pytest.mark.slow

FOUR = ["trainer={ranks: 4, tp: 2, ep: 2, etp: 2}"]


def test_sft_and_dapo_run_on_four_ranks_and_go_on_with_two(tmp_path):
    keys = ["train", "mario-tiny", f"run_dir={tmp_path}", *SHORT, "model.lora.experts=shared_outer"]
    Command(*keys, *FOUR, "dapo.steps=2").finish()
    assert "going on from" in Command(*keys, "trainer={ranks: 2, pp: 2}").finish().stderr
    rows = read_metrics(tmp_path)
    assert [(row["stage"], row["step"]) for row in rows[39:]] == [("sft", 40), ("dapo", 1), ("dapo", 2), ("dapo", 3)]
    assert rows[39]["train/loss"] < rows[0]["train/loss"] / 2
    assert all(row["train/train_rollout_logprob_abs_diff"] < 1e-3 and row["train/grad_norm"] > 0 for row in rows[40:])
    assert not list(tmp_path.glob(".ranks*"))


def test_score_takes_the_recipes_layout(oracle, tmp_path):
    ids = random_ids(50, seed=0)
    (tmp_path / "tokens.jsonl").write_text(json.dumps({"input_ids": ids}))
    model = [f"model={{base: {oracle.base}, warm_start: {oracle.adapter}, dtype: fp32}}", f"run_dir={tmp_path / 'run'}"]
    options = ["--tokens", tmp_path / "tokens.jsonl", "--with", "trainer"]
    command = Command("score", "mario-tiny", *model, "trainer={ranks: 2, tp: 2, ep: 2}", *options).finish()
    assert json.loads(command.stdout)["logprobs"] == pytest.approx(logprobs_of(oracle.peft, ids).tolist(), abs=1e-4)


def test_ranks_and_servers_get_gpus_of_their_own_unless_colocated():
    """Ray hands out GPUs by number, so it needs no real ones for this."""
    script = """
import contextlib, functools, ray
from policy.errors import InputError
from rl import actors, cluster, placement

ray.init = functools.partial(ray.init, num_gpus=3)

@ray.remote(num_cpus=0)
class Asker:
    def ask(self):
        return int(ray.get_gpu_ids()[0])

with cluster.ray_cluster():
    for ranks, replicas in ((2, 1), (3, 2)):
        with placement.placement("auto", ranks, replicas) as places:
            askers = [Asker.options(**slot.options).remote() for slot in places.trainer + places.rollouts]
            ids = ray.get([asker.ask.remote() for asker in askers])
            print(places.device, len(set(ids[:ranks])), len(set(ids)))
    with contextlib.suppress(InputError), placement.placement("auto", 4, 0):
        print("placed")
    with placement.placement("auto", 1, 1, server_gpus=2) as places:
        hosts = [actors._host(slot) for slot in places.trainer + places.rollouts]
        rank, server = ray.get([host.gpus.remote() for host in hosts])
        print(len(rank), len(server), len({*rank, *server}))
    with contextlib.suppress(InputError), placement.placement("auto", 2, 1, server_gpus=2):
        print("placed")
    with placement.placement("auto", 3, 0, server_gpus=2) as places:
        hosts = [actors._host(slot) for slot in places.trainer]
        gpus = ray.get([host.gpus.remote() for host in hosts])
        (slot,) = placement.beside_trainer(places.trainer, gpus, 1, 2)
        print(list(slot.borrowed_gpus) == gpus[0] + gpus[1], ray.get(actors._host(slot).gpus.remote()))
"""
    environment = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    result = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, timeout=200
    )
    assert result.stdout.splitlines() == ["cuda 2 3", "cuda 3 3", "1 2 3", "True []"], result.stderr
