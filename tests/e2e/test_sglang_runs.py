"""`nibble train` on real SGLang servers and Ray. The first plays Mario, and the others a toy."""

import hashlib
import ipaddress
import json
import re
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from nibble.rl.store.tokenizer_digests import template_digest
from tests.support import toy_envs
from tests.support.builders import nibble_command, tiny_glm
from tests.support.commands import Command, read_metrics
from tests.support.engines.sglang_servers import processes_of, servers_under
from tests.support.models.oracle import logprobs_of, random_ids, stock_model_of
from tests.support.paid_env import PAID
from tests.support.toy_envs import env_id

pytestmark = pytest.mark.slow

GAP = "train/train_rollout_logprob_abs_diff"
EXACT = ["model.quant=none", "model.dtype=fp32"]
TOY = [f"env.id={PAID}", "sft.lr=1e-3"]


@pytest.fixture
def keys(tmp_path):
    (tmp_path / "adapters").mkdir()
    yield [
        *(
            f"run_dir={tmp_path / 'run'}",
            "rollout.engine=sglang",
            f"rollout.sglang.adapter_dir={tmp_path / 'adapters'}",
        ),
        *("sft.steps=20", "sft.teacher_episodes=2", "dapo.steps=3", "dapo.groups=1", "dapo.group_size=4"),
        "eval.episodes=0",
    ]
    assert not any((tmp_path / "adapters").iterdir())


def dapo_rows(tmp_path):
    return [row for row in read_metrics(tmp_path / "run") if row["stage"] == "dapo"]


def is_playing(server):
    """Several episodes have connections open."""
    return sum(connection.status == "ESTABLISHED" for connection in server.net_connections("tcp")) > 1


def test_a_colocated_bf16_engine_with_routing_replay(keys, tmp_path):
    keys += ["model.dtype=bf16", "rollout.colocate=true", "rollout.routing_replay=true", "eval.episodes=2"]
    Command("train", "mario-tiny", *keys, "rollout.sglang.flags=[--log-level-http, info]").finish()
    rows = dapo_rows(tmp_path)
    assert len(rows) == 3 and "eval/reward" in rows[-1]
    assert all(row[GAP] < 0.03 and 0 <= row["train/routing_disagreement"] < 0.1 for row in rows), rows
    log = (tmp_path / "run" / "engines" / "sglang-0.log").read_text()
    initials = {"generate": "g", "release_memory_occupation": "-", "resume_memory_occupation": "+"}
    calls = "".join(initials.get(path, "") for path in re.findall(r'"POST /(\w+) HTTP/1.1" 200', log))
    # The trainer gets the room for each of the start-up checks, for SFT, and for each DAPO step.
    assert re.fullmatch(r"(g+-\+){21,}(-\+g+){4}", calls), calls


def test_a_cold_start_of_shared_outer_lora_on_nvfp4_exposes_nothing_and_eval_repeats_its_result(keys, tmp_path):
    keys += [f"env.id={env_id('Echo')}", "sft=null", "dapo.lr=0.01", "eval.episodes=8", "rollout.max_tokens=4"]
    keys += ["model.lora.experts=shared_outer", "rollout.history=1", "rollout.temperature=0.8"]
    command = Command("train", "mario-tiny", *keys)
    assert command.wait_until(lambda: dapo_rows(tmp_path)), command.stderr
    processes = processes_of(*servers_under(command.process))
    connections = [connection for process in processes for connection in process.net_connections()]
    visible = " ".join(word for process in processes for word in (*process.cmdline(), *process.environ().values()))
    command.finish()
    rows = dapo_rows(tmp_path)
    assert [row[GAP] < 1e-3 for row in rows] == [True] * 3 and rows[0]["adapter/experts/b_norm"] > 0
    assert connections and all(ipaddress.ip_address(one.laddr.ip).is_loopback for one in connections)

    # A key is 64 hexadecimal digits. So are checksums, which a checkpoint holds, files.json, and wandb for its tables.
    stored = [path for path in (tmp_path / "run").rglob("*") if path.is_file() and "checkpoints" not in path.parts]
    assert {"sglang-0.log", "recipe.yaml"} <= {path.name for path in stored} and any(
        p.suffix == ".wandb" for p in stored
    )
    texts = [path.read_text(errors="replace") for path in stored]
    checksums = {hashlib.sha256(path.read_bytes()).hexdigest() for path in stored}
    checksums |= {hashlib.sha256(Path(toy_envs.__file__).read_bytes()).hexdigest(), template_digest(tiny_glm())}
    assert {*re.findall(r"\b[0-9a-f]{64}\b", " ".join([*texts, command.stdout, command.stderr]))} <= checksums
    assert "api-key" not in visible

    evaluated = Command("eval", "mario-tiny", *keys, "--json").finish()
    assert json.loads(evaluated.stdout)["eval/reward"] == rows[-1]["eval/reward"]


def test_one_of_two_servers_is_killed_in_mid_step_after_a_cold_start_on_an_fp32_base(keys, tmp_path):
    keys += [*EXACT, *TOY, "env.args.seconds=1", "sft=null", "dapo.steps=500", "dapo.lr=1e-4", "checkpoint.every=1"]
    command = Command("train", "mario-tiny", *keys, "rollout.replicas=2")
    assert command.wait_until(lambda: len(dapo_rows(tmp_path)) == 1), command.stderr
    victim = servers_under(command.process)[0]
    assert command.wait_until(lambda: is_playing(victim))
    victim.kill()

    def is_back():
        return [row["rollout/engines"] for row in dapo_rows(tmp_path)][-3:] == [1, 2, 2]

    assert command.wait_until(is_back), command.stderr
    survivors = [process for server in servers_under(command.process) for process in processes_of(server)]
    survivors += [server.parent() for server in servers_under(command.process)]
    command.process.kill()  # Even so, no server may be left holding its GPUs, nor any adapter its disk.
    try:
        assert not psutil.wait_procs(survivors, timeout=60)[1]
    finally:
        command.kill()
    assert re.search(
        r"(?s)SGLang engine (\d): .*Restart 1 of 3.*engine \1 has proved the current adapter", command.stderr
    )
    rows = dapo_rows(tmp_path)
    assert [row["step"] for row in rows] == list(range(1, len(rows) + 1))
    assert all(row[GAP] < 1e-3 for row in rows)


def test_overlap_and_then_no_server_left(keys, tmp_path):
    """The first step plays with the adapter that learns from it. Each later one is a version behind."""
    keys += [*EXACT, *TOY, "model.lora.experts=shared_outer", "rollout.overlap=true", "rollout.restarts=0"]
    command = Command("train", "mario-tiny", *keys, "dapo.steps=500")
    assert command.wait_until(lambda: len(dapo_rows(tmp_path)) == 3), command.stderr
    for process in processes_of(*servers_under(command.process)):
        with suppress(psutil.NoSuchProcess):
            process.kill()
    command.finish(status=1)
    rows = dapo_rows(tmp_path)
    assert [row["rollout/version_lag"] for row in rows[:3]] == [0, 1, 1]
    assert rows[0][GAP] < 1e-3 < rows[1][GAP]
    assert "no engine is left" in command.stderr and "Traceback" not in command.stderr
    assert f"saved at dapo step {len(rows)}" in command.stderr
    assert (tmp_path / "run" / "checkpoints" / f"dapo-{len(rows):06d}").is_dir()


def test_score_starts_a_server_and_a_flag_that_it_does_not_know_is_bad_input(keys, tmp_path):
    ids = random_ids(40, 0)
    (tmp_path / "tokens").write_text(json.dumps({"input_ids": ids}))
    score = ["score", "mario-tiny", *keys, "--tokens", tmp_path / "tokens", "--with", "engine"]
    expected = logprobs_of(stock_model_of(tiny_glm()), ids).tolist()
    assert json.loads(nibble_command(*score).stdout)["logprobs"] == pytest.approx(expected, abs=1e-4)
    assert "--no-such-flag" in nibble_command(*score, "rollout.sglang.flags=[--no-such-flag]", status=2).stderr
