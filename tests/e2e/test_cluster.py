"""The private Ray cluster, and jobs on a user's own, of two nodes."""

import ipaddress
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import urllib.error
import urllib.request
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

from nibble.policy.base.prepare import prepare_base
from nibble.policy.settings import ModelSettings
from nibble.rl.cluster.connection import private_environment
from tests.support import toy_envs
from tests.support.commands import BIN, SHORT, Command, read_metrics
from tests.support.paths import SUPPORT

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("env.args.level=9-9", "level is '9-9'"),
        ("model={base: tiny-glm, layers: 1, lora: {targets: [experts]}}", "matches no module"),
    ],
    ids=["in a rollout actor's start", "in the trainer's start"],
)
def test_a_failure_is_reported_and_leaves_no_process(tmp_path, override, message):
    command = Command("train", "mario-tiny", f"run_dir={tmp_path}", *SHORT, override).finish(status=2)
    assert message in command.stderr and "Traceback" not in command.stderr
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


OWN_MOUNTS = ["unshare", "--user", "--map-root-user", "--mount"]
TOY = ["model.device=cpu", "sft.steps=2", "sft.teacher_episodes=2", "dapo.groups=2", "dapo.group_size=4"]
TOY += ["dapo.minibatches=1", "dapo.target=null", "eval.episodes=4", "wandb.mode=disabled"]
GAME = """
import envs, policy, trainer
from words import Echo

assert envs.IS_THE_USERS and policy.IS_THE_USERS and trainer.IS_THE_USERS

class Game(Echo):
    def step(self, action):
        observation, _, is_over, _, _ = super().step(action)
        return observation, sum(action.encode()), is_over, False, {}

class Unbuildable(Echo):
    def __init__(self):
        raise RuntimeError("the constructor broke")
"""


class TwoNodes:
    def __init__(self, folder):
        self.folder, self.work = folder, folder / "work"
        for name in ("work", "head-only", "work/envs"):
            (folder / name).mkdir()
        for name in ("envs/__init__.py", "policy.py", "trainer.py"):  # Names that nibble has too.
            (self.work / name).write_text("IS_THE_USERS = True")
        (self.work / "game.py").write_text(GAME)
        shutil.copy(toy_envs.__file__, self.work / "words.py")
        self.environment = os.environ | private_environment(folder)
        self.environment |= {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}", "RAY_TMPDIR": str(folder)}
        self.environment |= {"RAY_JOB_STOP_WAIT_TIME_S": "120"}
        del self.environment["CUDA_VISIBLE_DEVICES"]
        self.port, self.dashboard, self.agent = free_ports(3)
        self.can_hide = subprocess.run([*OWN_MOUNTS, "mount", "-t", "tmpfs", "tmpfs", folder]).returncode == 0
        program = [*OWN_MOUNTS * self.can_hide, sys.executable, SUPPORT / "two_nodes.py"]
        arguments = folder, self.port, self.dashboard, self.agent, *["--hide"] * self.can_hide
        self.nodes = Command(*arguments, program=program, env=self.environment, cwd=folder)

    def is_up(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.agent)):
            return "two nodes are up" in self.nodes.stdout

    def ask(self, path, body=None, with_token=True):
        """The dashboard's API. Each `ray` command would cost seconds."""
        headers = {"Authorization": f"Bearer {(self.folder / 'token').read_text()}"} if with_token else {}
        request = urllib.request.Request(f"http://127.0.0.1:{self.dashboard}/api/{path}", body, headers)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as response:
            return json.load(response)

    def submit(self, name, *overrides):
        """A shell reads the overrides, in the job's folder."""
        flags = [
            f"--address=http://127.0.0.1:{self.dashboard}",
            f"--working-dir={self.work}",
            f"--submission-id={name}",
        ]
        train = ["nibble", "train", "mario-tiny", f"run_dir={self.folder / name}", "env.id=game.py:Game", *TOY]
        entrypoint = "sh", "-c", " ".join([*train, *overrides])
        return Command("job", "submit", *flags, "--", *entrypoint, program=[BIN / "ray"], env=self.environment)

    def logs_of(self, name):
        return self.ask(f"jobs/{name}/logs")["logs"]

    def failure(self, name, *overrides):
        """The run's exit status, and its logs."""
        self.submit(name, *overrides).finish(status=1)
        job = self.ask(f"jobs/{name}")
        assert job["status"] == "FAILED"
        return job["driver_exit_code"], self.logs_of(name)

    def nodes_of_actors(self, name):
        actors = self.ask("v0/actors?limit=1000")["data"]["result"]["result"]
        job_id = self.ask(f"jobs/{name}")["job_id"]
        return [actor["node_id"] for actor in actors if (actor["class_name"], actor["job_id"]) == ("Host", job_id)]


@pytest.fixture(scope="module")
def cluster():
    with tempfile.TemporaryDirectory() as folder:  # A socket's path must be shorter than pytest's folders allow.
        made = TwoNodes(Path(folder))
        try:
            assert made.nodes.wait_until(made.is_up), made.nodes.stderr
            yield made
        finally:
            made.nodes.wait_until(lambda: True)  # Notes every process.
            made.nodes.kill()
            psutil.wait_procs([made.nodes.process, *made.nodes.descendants], timeout=10)


def test_a_job_on_two_nodes_is_stopped_and_goes_on_when_submitted_again(cluster):
    run_dir = cluster.folder / "first"
    job = cluster.submit("first", "dapo.steps=10000", "checkpoint.every=10000")
    assert job.wait_until(lambda: len(read_metrics(run_dir)) >= 4), job.stdout
    assert cluster.nodes.wait_until(lambda: True)
    listening = set()
    for process in cluster.nodes.descendants:
        with suppress(psutil.NoSuchProcess):
            listening |= {link.laddr.ip for link in process.net_connections() if link.status == psutil.CONN_LISTEN}
    cluster.ask("jobs/first/stop", b"")
    job.finish()
    assert cluster.ask("jobs/first")["status"] == "STOPPED"
    assert listening and all(ipaddress.ip_address(host).is_loopback for host in listening)
    with pytest.raises(urllib.error.HTTPError, match="401"):
        cluster.ask("jobs/first", with_token=False)

    before = read_metrics(run_dir)
    steps = before[-1]["step"] + 1
    printed = cluster.submit("second", f"run_dir={run_dir}", f"dapo.steps={steps}").finish().stdout
    assert all(text in printed for text in ("succeeded", "going on from", f"dapo step {steps}/{steps}", "after DAPO"))
    assert "sft step" not in printed and "dapo step 1/" not in printed
    rows = read_metrics(run_dir)
    assert [row["step"] for row in rows] == [1, 2, *range(1, steps + 1)]
    assert rows[:-1] == before and "eval/reward" in rows[-1]  # The stop saved, so no step was taken twice.
    for name in ("first", "second"):
        trainer, engine = cluster.nodes_of_actors(name)
        assert trainer != engine
        assert not {"\x1b", "\r"} & set(cluster.logs_of(name))


def test_an_actor_that_fails_in_its_constructor_fails_the_job(cluster):
    status, logs = cluster.failure("unbuildable", "env.id=game.py:Unbuildable")
    assert status == 2 and "cannot make the environment" in logs and "the constructor broke" in logs


def test_a_run_dir_inside_the_jobs_folder_is_refused(cluster):
    status, logs = cluster.failure("inside", "run_dir=$PWD/run")
    assert status == 2 and "working_dir_files" in logs and "would vanish" in logs and "Traceback" not in logs


@pytest.mark.parametrize("key", ["run_dir", "model.base"])
def test_a_folder_that_one_node_cannot_see_is_refused(cluster, key):
    if not cluster.can_hide:
        pytest.skip("this kernel lets no unprivileged process have mounts of its own")
    path = cluster.folder / "head-only" / key
    if key == "model.base":
        shutil.copytree(prepare_base(ModelSettings(base="tiny-glm")).folder, path)
    status, logs = cluster.failure(key.replace(".", "-"), f"{key}={path}")
    assert status == 2 and f"cannot see {path}" in logs and f"put {key} on storage" in logs and "Traceback" not in logs


def test_the_cluster_places_what_fits_and_refuses_the_rest(cluster):
    script = """
import os, sys, ray
from pathlib import Path
from nibble.core.errors import InputError
from dataclasses import replace
from nibble.core.progress import show_logs
from nibble.policy.settings import ModelSettings
from nibble.rl.cluster.host import host_in
from nibble.rl.cluster.connection import ray_cluster
from nibble.rl.cluster.placement import placement

def attempt(*arguments):
    try:
        with placement(*arguments) as places:
            trainer, engines = ({slot.node for slot in slots} for slots in (places.trainer, places.rollouts))
            print("shared" if trainer & engines else "apart")
    except InputError as error:
        print(error)

show_logs()
with ray_cluster():
    for arguments in [("cpu", 4, 3), ("cuda", 1, 2), ("cuda", 1, 1, 1), ("cuda", 4, 2)]:
        attempt(*arguments)
    for arguments in [("cuda", 7, 1), ("cuda", 4, 1, 3), ("cuda", 1, 1, 4), ("cuda", 0, 3, 2)]:
        attempt(*arguments)
    with placement("cuda", 3, 0):  # Another job has a whole node.
        attempt("cuda", 1, 1)
    os.environ["NIBBLE_WAIT_SECONDS"] = "1"
    attempt("cuda", 7, 1)
    with placement("cuda", 2, 0) as places:
        leave_them = {"runtime_env": {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}}
        hosts = [host_in(replace(slot, options=slot.options | leave_them)) for slot in places.trainer]
        build = Path("/"), (), 1, "builtins.repr", ModelSettings(base="tiny-glm")
        ray.wait([host.build.remote(*build) for host in hosts], num_returns=2)  # They fail, as the GPUs are not real.
        seen = ray.get([host.__ray_call__.remote(lambda _: os.environ.get("CUDA_VISIBLE_DEVICES")) for host in hosts])
        print("each sees its own GPU" if len({*seen} & {"0", "1", "2"}) == 2 else seen)
    with placement("cpu", 0, 2) as places:
        where = ray.remote(num_cpus=0)(type("Where", (), {"node": lambda _: ray.get_runtime_context().get_node_id()}))
        asked = [(slot.node, where.options(**slot.options).remote()) for slot in places.rollouts * 3]
        print("as placed" if all(ray.get(actor.node.remote()) == node for node, actor in asked) else "elsewhere")
"""
    environment = cluster.environment | {"RAY_ADDRESS": f"127.0.0.1:{cluster.port}"}
    command = Command("-c", script, program=[sys.executable], env=environment, cwd=cluster.work).finish()
    expected = [
        *("apart", "apart", "apart", "shared"),
        "the run needs 7 GPUs, and the cluster has 6: add nodes",
        "the run needs 4 GPUs for the trainer and 3 for SGLang, and the cluster has 6: add nodes",
        "rollout.gpus is 4, and no node has more than 3",
        "a server's 2 GPUs must be on one node, so the cluster has room for 2 servers, not 3",
        "shared",
        "the cluster had no room for 7 trainer ranks of 1 GPUs each in 1 s",
        "each sees its own GPU",
        "as placed",
    ]
    lines = command.stdout.splitlines()
    assert len(lines) == len(expected) and all(map(str.startswith, lines, expected)), command.stdout + command.stderr
    assert "waiting up to 1 s for the cluster to have room for 7 trainer ranks" in command.stderr


@pytest.mark.parametrize("mistake", ["no server", "another token"])
def test_a_cluster_that_cannot_be_joined_is_refused(cluster, tmp_path, mistake):
    address = f"127.0.0.1:{free_ports(1)[0] if mistake == 'no server' else cluster.port}"
    environment = cluster.environment | {"RAY_ADDRESS": address, "RAY_AUTH_TOKEN": "another"}
    stderr = Command("train", "mario-tiny", f"run_dir={tmp_path}", env=environment).finish(2, timeout=90).stderr
    assert f"cannot join the Ray cluster at RAY_ADDRESS={address}" in stderr and "Traceback" not in stderr
