"""The private Ray cluster, and a job on a user's own."""

import ipaddress
import os
import re
import signal
import socket
import subprocess
from contextlib import ExitStack, suppress

import pytest

from rl.cluster import private_environment
from tests.commands import BIN, SHORT, Command, read_metrics
from tests.toy_envs import env_id

pytestmark = pytest.mark.slow


def test_a_run_listens_only_on_loopback_and_connects_to_nothing_outside(tmp_path):
    trace = tmp_path / "trace"
    strace = [
        "strace",
        "-f",
        "--seccomp-bpf",
        "-e",
        "trace=bind,connect,sendto,sendmsg,sendmmsg",
        "-s",
        "0",
        "-o",
        trace,
    ]
    # As for a user who is not logged in to wandb and has set none of the tests' variables.
    plain = {name: value for name, value in os.environ.items() if not name.startswith(("WANDB_", "HF_HUB_OFFLINE"))}
    plain["NETRC"] = os.devnull
    program = [*strace, BIN / "nibble"]
    Command("train", "mario-tiny", f"run_dir={tmp_path}/run", *SHORT, program=program, env=plain).finish()

    calls = re.findall(r'(\w+)\(.*port=htons\((\d+)\).*?(?:inet_addr\(|AF_INET6, )"([^"]+)"', trace.read_text())
    assert {"bind", "connect"} <= {call for call, _, _ in calls}
    assert {(call, host) for call, _, host in calls if not ipaddress.ip_address(host).is_loopback} == set()
    assert "53" not in {port for _, port, _ in calls}  # A resolver on loopback would pass a look-up on.


@pytest.mark.parametrize(
    ("override", "status", "message"),
    [
        (f"env.id={env_id('Broken')}", 1, "the environment broke"),
        ("env.args.level=9-9", 2, "level is '9-9'"),
        ("model={base: tiny-glm, layers: 1, lora: {targets: [experts]}}", 2, "matches no module"),
    ],
    ids=["in a step", "in a rollout actor's start", "in the trainer's start"],
)
def test_a_failure_is_reported_and_leaves_no_process(tmp_path, override, status, message):
    command = Command("train", "mario-tiny", f"run_dir={tmp_path}", *SHORT, override).finish(status)
    assert message in command.stderr and ("Traceback" in command.stderr) == (status == 1)
    assert len(command.descendants) > 4


@pytest.mark.parametrize("processes", [1, 4, 8])
def test_ctrl_c_while_the_cluster_starts_leaves_no_process(tmp_path, processes):
    command = Command("train", "mario-tiny", f"run_dir={tmp_path}", *SHORT)
    assert command.wait_until(lambda: len(command.descendants) >= processes), command.stderr
    os.killpg(command.process.pid, signal.SIGINT)
    assert "interrupted" in command.finish(status=1).stderr


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def test_ray_job_submit_trains_on_a_real_cluster(tmp_path):
    environment = os.environ | private_environment(tmp_path) | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
    port, dashboard, agent = free_ports(3)
    flags = ["--node-ip-address=127.0.0.1", "--dashboard-host=127.0.0.1", "--disable-usage-stats", "--num-cpus=2"]
    flags += [f"--port={port}", f"--dashboard-port={dashboard}", f"--dashboard-agent-listen-port={agent}"]
    head = Command("start", "--head", "--block", *flags, program=[BIN / "ray"], env=environment)

    def agent_is_up():
        with suppress(OSError), socket.create_connection(("127.0.0.1", agent)):
            return "Ray runtime started" in head.stdout + head.stderr

    try:
        assert head.wait_until(agent_is_up), head.stderr
        (tmp_path / "work").mkdir()
        submit = ["job", "submit", f"--address=http://127.0.0.1:{dashboard}", f"--working-dir={tmp_path / 'work'}"]
        train = ["nibble", "train", "mario-tiny", f"run_dir={tmp_path / 'run'}", *SHORT]
        job = Command(*submit, "--", *train, program=[BIN / "ray"], env=environment)
        head.wait_until(lambda: job.process.poll() is not None)
        assert all(text in job.finish().stdout for text in ("succeeded", "dapo step 3/3", "after DAPO"))
        assert "eval/reward" in read_metrics(tmp_path / "run")[-1]
        listing = [BIN / "ray", "list", "actors", f"--address=http://127.0.0.1:{dashboard}", "--format=json"]
        assert subprocess.check_output(listing, env=environment, text=True).count('"class_name": "Host"') == 2
    finally:
        head.process.terminate()
        try:
            head.wait_until(lambda: False, timeout=60)
        finally:
            head.kill()
