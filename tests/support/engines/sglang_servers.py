"""Real SGLang servers for tests, and a proxy that puts faults in front of one."""

import json
import os
import tempfile
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil
import urllib3

from nibble.policy.base.prepare import prepare_base
from nibble.policy.settings import AdapterSpec
from nibble.rollout.engines.sglang.client import Client
from nibble.rollout.engines.sglang.flags import server_environment, server_flags
from nibble.rollout.engines.sglang.server import Server, find_python
from nibble.rollout.settings import RolloutSettings
from tests.support.local import TOKEN_BUDGET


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


def servers_under(process):
    """The HTTP process of each server, oldest first. Its supervisor's supervisor leads the session."""
    found = []
    for child in process.children(recursive=True):
        with suppress(psutil.Error, OSError, IndexError):
            if child.cmdline()[-1].endswith("supervisor.py") and child.pid == os.getsid(child.pid):
                found.append(child.children()[0].children()[0])
    return sorted(found, key=psutil.Process.create_time)


def processes_of(server):
    return [server, *server.children(recursive=True)]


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
