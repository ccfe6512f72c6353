"""Real SGLang servers for tests, a proxy that puts faults in front of one, and a run's parts in one process."""

import json
import os
import tempfile
import threading
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil
import urllib3

from policy.prepare import prepare_base
from policy.settings import AdapterSpec
from rollout.rollouts import Rollouts
from rollout.settings import EnvSettings, RolloutSettings
from rollout.sglang.client import Client
from rollout.sglang.flags import server_environment, server_flags
from rollout.sglang.server import Server, find_python
from rollout.sglang.site import Site
from rollout.worker import RolloutWorker
from tests.toy_envs import env_id

TOKEN_BUDGET = 4096


@contextmanager
def users_server(model, **rollout):
    """A server that no engine owns. Gives it, and a client."""
    settings, base = RolloutSettings(engine="sglang", **rollout), prepare_base(model)
    flags = server_flags(base, AdapterSpec(model.lora), model, settings, False, TOKEN_BUDGET)
    with tempfile.TemporaryDirectory() as logs:
        folder = Path(tempfile.mkdtemp())
        server = Server(find_python(None), flags, server_environment(False), folder, Path(logs, "log"))
        try:
            client = Client(server.url, server.keys, settings.sglang)
            client.wait_until_ready(300, server.check_running)
            yield server, client
        finally:
            server.stop()


def supervisors_under(process):
    """The first process of each server, oldest first."""
    found = []
    for child in process.children(recursive=True):
        with suppress(psutil.Error):
            if child.cmdline()[-1].endswith("supervisor.py") and child.pid == os.getsid(child.pid):
                found.append(child)
    return sorted(found, key=psutil.Process.create_time)


class Proxy(ThreadingHTTPServer):
    """Passes everything on, through `fault(path, body, forward)`, which returns a status and JSON."""

    request_queue_size = 256

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.target, self.url = target, f"http://127.0.0.1:{self.server_port}"
        self.fault = lambda path, body, forward: forward(body)
        self.pool, self.seen = urllib3.PoolManager(maxsize=64), []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        """A client that timed out has gone."""


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        def forward(body):
            headers = {name: self.headers[name] for name in ("Authorization",) if name in self.headers}
            response = self.server.pool.request(
                self.command, self.server.target + self.path, json=body, headers=headers
            )
            return response.status, json.loads(response.data or "null")

        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        self.server.seen.append((self.path, body))
        status, answer = self.server.fault(self.path, body, forward)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_POST = do_GET

    def log_message(self, *args):
        pass


class LocalWorker:
    """What `rl.actors.RemoteWorker` is, without Ray."""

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
    """What `rl.actors.RemoteTrainer` is, without Ray."""

    def __init__(self, trainer):
        self._trainer = trainer

    def put_adapter(self, name):
        shards = []
        return self._trainer.describe_adapter(name, shards.append), shards

    def __getattr__(self, method):
        return getattr(self._trainer, method)


@contextmanager
def local_rollouts(model, settings, keys, env=None):
    def launch(index):
        arguments = model, env or EnvSettings(id=env_id("Echo")), settings, TOKEN_BUDGET, Site(index, keys=keys)
        return LocalWorker(f"SGLang engine {index}", *arguments)

    with closing(Rollouts(launch, settings)) as rollouts:
        for worker in rollouts.workers:
            worker.wait_until_started()
        yield rollouts
