"""An SGLang server that this process launches and owns."""

import json
import os
import platform
import secrets
import shlex
import socket
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from nibble.core.errors import InputError
from nibble.rollout.engines.interface import EngineDown
from nibble.rollout.engines.sglang.client import Keys

PYTHON_VARIABLE = "NIBBLE_SGLANG_PYTHON"
PLUGIN = Path(__file__).with_name("plugin")
"""On a server's PYTHONPATH, this folder gives it nibble's plugins."""
_BUILT_PYTHON = Path(__file__).resolve().parents[3] / ".venv-sglang" / "bin" / "python"
# The server binds minutes later, so the port is from above Ray's and below those that the kernel hands out.
_PORTS = range(20_000, 30_000)
_USAGE_ERROR = 2  # argparse's exit status.
_EXIT_SECONDS, _QUOTED_LINES = 20, 12


def find_python(configured: str | None) -> Path:
    python = Path(configured or os.environ.get(PYTHON_VARIABLE) or _BUILT_PYTHON).expanduser().absolute()
    if not (python.is_file() and os.access(python, os.X_OK)):
        raise InputError(
            f"{platform.node()} has no Python for SGLang at {python}: run `make sglang` there, or name the "
            f"interpreter of SGLang's environment in rollout.sglang.python or {PYTHON_VARIABLE}"
        )
    return python


class Server:
    """It listens on loopback, behind keys made for it alone. It and `folder` go when this process does."""

    def __init__(
        self, python: Path, flags: Sequence[str], environment: Mapping[str, str], folder: Path, log: Path
    ) -> None:
        port = _free_port()
        self.url, self.keys = f"http://127.0.0.1:{port}", Keys(secrets.token_hex(32), secrets.token_hex(32))
        self._log = log
        flags = [*flags, "--host", "127.0.0.1", "--port", str(port)]
        flags += ["--nccl-port", str(_free_port())]  # Unused, but SGLang would look for one on every interface.
        inherited = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "PYTHONHOME")}
        path = os.pathsep.join([str(python.parent), os.environ.get("PATH", os.defpath)])  # It compiles with ninja.
        # Without this, its ranks meet on a port that is open on every interface, whatever --host says.
        meeting = {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{folder / 'ranks'}"}
        python_settings = {"PYTHONPATH": str(PLUGIN), "PYTHONUNBUFFERED": "1"}
        log.parent.mkdir(exist_ok=True)
        with log.open("a") as file:
            print(f"nibble starts SGLang on {platform.node()}: {shlex.join(flags)}", file=file, flush=True)
            self._process = subprocess.Popen(
                [python, "-P", Path(__file__).with_name("supervisor.py")],
                stdin=subprocess.PIPE,
                stdout=file,
                stderr=file,
                bufsize=0,
                env={**inherited, "PATH": path, **python_settings, **meeting, **environment},
                start_new_session=True,  # Ctrl-C is for the driver, which ends things in order.
            )
        job = {"flags": [*flags, f"--api-key={self.keys.api}", f"--admin-api-key={self.keys.admin}"], "folder": folder}
        assert self._process.stdin
        with suppress(BrokenPipeError):  # `check_running` will say why.
            self._process.stdin.write(json.dumps(job, default=str).encode() + b"\n")

    def check_running(self) -> None:
        if (status := self._process.poll()) is None:
            return
        with self._log.open("rb") as file:
            file.seek(max(0, self._log.stat().st_size - 8192))
            lines = file.read().decode(errors="replace").splitlines()
        if status == _USAGE_ERROR:
            raise InputError(f"SGLang refused its command line, so correct rollout.sglang.flags: {lines[-1]}")
        quoted = "\n    ".join(lines[-_QUOTED_LINES:])
        raise EngineDown(f"the server exited with status {status}. Its log, {self._log}, ends:\n    {quoted}")

    def stop(self) -> None:
        """Returns once its processes are gone, and so its GPU memory is free."""
        processes = []
        if self._process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                processes = psutil.Process(self._process.pid).children(recursive=True)
        assert self._process.stdin
        self._process.stdin.close()
        for process in processes:  # Some may have left the server's process group.
            with suppress(psutil.NoSuchProcess):
                process.kill()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)
        psutil.wait_procs([process for process in processes if _is_alive(process)], _EXIT_SECONDS)


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def _free_port() -> int:
    while True:
        with socket.socket() as attempt, suppress(OSError):
            attempt.bind(("127.0.0.1", port := secrets.choice(_PORTS)))
            return port
