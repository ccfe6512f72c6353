"""Layouts of Ray actors: several trainer ranks, several engines, and no engine."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.commands import Command, read_metrics
from tests.support.models.oracle import logprobs_of, random_ids
from tests.support.runs import TOY

pytestmark = pytest.mark.slow

FOUR = ["trainer={ranks: 4, tp: 2, ep: 2, etp: 2}"]


def test_sft_and_dapo_run_on_four_ranks_and_go_on_with_two_and_two_engines(tmp_path):
    keys = ["train", "mario-tiny", f"run_dir={tmp_path}", *TOY, "model.lora.experts=shared_outer"]
    keys += ["sft.steps=10", "sft.lr=2e-3", "dapo.minibatches=2"]
    keys += ["chat.system=Say the word back to me."]  # Prompts are then longer than the testbed's `index_topk`.
    Command(*keys, *FOUR, "dapo.steps=2").finish()
    again = Command(*keys, "trainer={ranks: 2, pp: 2}", "rollout.replicas=2", "dapo.steps=3").finish()
    assert "going on from" in again.stderr
    rows = read_metrics(tmp_path)
    assert [(row["stage"], row["step"]) for row in rows[9:]] == [("sft", 10), ("dapo", 1), ("dapo", 2), ("dapo", 3)]
    assert rows[9]["train/loss"] < rows[0]["train/loss"] / 2
    assert all(row["train/train_rollout_logprob_abs_diff"] < 1e-3 and row["train/grad_norm"] > 0 for row in rows[10:])
    assert [row["rollout/engines"] for row in rows[10:]] == [1, 1, 2]
    assert not list(tmp_path.glob(".ranks*"))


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
from nibble.core.errors import InputError
from nibble.rl.cluster.host import host_in
from nibble.rl.cluster import connection as cluster
from nibble.rl.cluster import placement
from nibble.rollout.settings import RolloutSettings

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
        hosts = [host_in(slot) for slot in places.trainer + places.rollouts]
        rank, server = ray.get([host.gpus.remote() for host in hosts])
        print(len(rank), len(server), len({*rank, *server}))
    with contextlib.suppress(InputError), placement.placement("auto", 2, 1, server_gpus=2):
        print("placed")
    with placement.placement("auto", 3, 0, server_gpus=2) as places:
        hosts = [host_in(slot) for slot in places.trainer]
        gpus = ray.get([host.gpus.remote() for host in hosts])
        (slot,) = placement.beside_trainer(places.trainer, gpus, 1, 2)
        print(list(slot.borrowed_gpus) == gpus[0] + gpus[1], ray.get(host_in(slot).gpus.remote()))
    for teacher in (RolloutSettings(), RolloutSettings(engine="sglang", gpus=2)):
        with placement.placement("auto", 1, 1, teacher=teacher) as places:
            hosts = [host_in(slot) for slot in places.trainer + places.rollouts + places.teachers]
            rank, engine, own = ray.get([host.gpus.remote() for host in hosts])
            print(len({*own} - {*rank, *engine}), rank == engine)
    with contextlib.suppress(InputError), placement.placement("auto", 2, 1, teacher=teacher):
        print("placed")
"""
    environment = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    result = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, timeout=200
    )
    with_teachers = ["1 False", "2 True"]
    assert result.stdout.splitlines() == ["cuda 2 3", "cuda 3 3", "1 2 3", "True []", *with_teachers], result.stderr
