"""Joining the user's Ray cluster, or starting a private one that talks to nothing but loopback."""

import logging
import os
import secrets
import signal
import site
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psutil

from nibble.core.errors import InputError
from nibble.core.variables import variables_set

_CONNECT_SECONDS = 10  # A head that was started just before the run may not listen yet.
_TOKEN = secrets.token_hex(32)  # Ray reads its token once in a process, so all our clusters share one.
_SETUP_HOOK = "nibble.rl.cluster.connection.leave_sigterm_to_the_driver"


def is_ray_job() -> bool:
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


def private_environment(home: Path) -> dict[str, str]:
    """The variables that keep Ray's processes on this machine. It writes the files that they name into `home`."""
    # Without this file in HOME, Ray probes cloud metadata addresses, even with usage statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    (home / "token").write_text(_TOKEN)
    return {
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_AUTH_TOKEN_PATH": str(home / "token"),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",  # Or Ray still looks up its statistics host.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Or Ray swaps 127.0.0.1 for the machine's outside address.
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Or under `uv run`, each worker rebuilds the environment.
    }


@contextmanager
def ray_cluster() -> Iterator[None]:
    """Uses the cluster that this process has joined or that RAY_ADDRESS names, and otherwise a private one."""
    import ray

    with variables_set({} if sys.stderr.isatty() else {"RAY_COLOR_PREFIX": "0"}):  # Ray colours even a log file.
        if ray.is_initialized():
            yield
        elif (address := os.environ.get("RAY_ADDRESS") or "local") != "local":
            _join(address)
            try:
                yield
            finally:
                ray.shutdown()
        else:
            with _private_cluster():
                yield


def _join(address: str) -> None:
    import ray
    from ray._private import ray_constants

    tries = ray_constants.NUM_REDIS_GET_RETRIES
    try:
        if address != "auto":
            _wait_for_port(address)
        ray_constants.NUM_REDIS_GET_RETRIES = 1  # Each try lasts half a minute if the port is some other server's.
        with _signals_kept():
            ray.init(logging_level=logging.WARNING)
    except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        cause = str(error).partition("Traceback")[0].strip().removesuffix("Last connection error:").strip()
        raise InputError(
            f"cannot join the Ray cluster at RAY_ADDRESS={address} ({cause}): on one of its nodes and with its token, "
            "give the host:port that `ray start --head` printed, or unset RAY_ADDRESS to run on this machine alone"
        ) from None
    finally:
        ray_constants.NUM_REDIS_GET_RETRIES = tries


def _wait_for_port(address: str) -> None:
    url = urlsplit(address if "://" in address else f"//{address}")
    if url.scheme.startswith("http"):
        raise ValueError("that is a dashboard's address, which is for `ray job submit`")
    if not (url.hostname and (url.port or url.scheme)):
        raise ValueError("it is not host:port")
    deadline = time.monotonic() + _CONNECT_SECONDS
    while url.port:
        try:
            return socket.create_connection((url.hostname, url.port), _CONNECT_SECONDS).close()
        except OSError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.5)


@contextmanager
def _private_cluster() -> Iterator[None]:
    import ray
    from ray._private import ray_constants

    ours: set[psutil.Process] = set()
    worker_environment = {"HOME": str(Path.home())}  # The actors need the user's model cache and logins.
    was_multi_node = ray_constants.ENABLE_RAY_CLUSTER
    with tempfile.TemporaryDirectory(prefix="nibble-ray-") as home, _process_group() as group:
        others = set(psutil.Process().children())
        try:
            ray_constants.ENABLE_RAY_CLUSTER = False  # Ray read this variable when it was imported.
            with variables_set(private_environment(Path(home))), _interruption_put_off(), _started_in(group):
                try:
                    ray.init(
                        address="local",
                        _node_ip_address="127.0.0.1",
                        include_dashboard=False,
                        num_cpus=0,  # Our actors reserve none, and Ray would start an idle worker for each.
                        runtime_env={"env_vars": worker_environment, "worker_process_setup_hook": _SETUP_HOOK},
                        logging_level=logging.WARNING,
                    )
                finally:
                    ours = _with_descendants(set(psutil.Process().children()) - others)
            yield
        finally:
            with _signals_kept(signal.SIG_IGN):  # A second Ctrl-C must not cut the clean-up short.
                ours = _with_descendants(ours)
                try:
                    ray.shutdown()
                finally:
                    _kill(ours)  # Ray's agents would outlive it by up to a minute.
                    ray_constants.ENABLE_RAY_CLUSTER = was_multi_node


@contextmanager
def _process_group() -> Iterator[int]:
    """A signal to the driver's group must not reach the cluster, which is needed for the save.

    The group's leader ends it once the driver's pipe closes, so even after a SIGKILL.
    """
    script = "import os, signal; signal.signal(15, signal.SIG_IGN); os.read(0, 1); os.killpg(0, 9)"
    command = [sys.executable, "-I", "-S", "-c", script]
    with subprocess.Popen(command, stdin=subprocess.PIPE, process_group=0) as leader:
        try:
            yield leader.pid
        finally:
            with suppress(ProcessLookupError):
                os.killpg(leader.pid, signal.SIGKILL)  # A process that the driver forked may hold the pipe open.


@contextmanager
def _started_in(group: int) -> Iterator[None]:
    """Ray has no setting for the process group of what it starts."""
    from ray._private import services

    class Process(subprocess.Popen[bytes]):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options, process_group=group)

        def terminate(self) -> None:
            self.kill()  # It has SIGTERM blocked, and Ray would wait a second for each.

    original = services.ConsolePopen
    services.ConsolePopen = Process  # type: ignore[assignment, misc]
    try:
        yield
    finally:
        services.ConsolePopen = original  # type: ignore[misc]


def leave_sigterm_to_the_driver() -> None:
    """Runs in each actor of a private cluster, as Slurm and systemd signal every process of a job.

    What an actor starts must still heed SIGTERM, and would inherit a mask or SIG_IGN, but not a handler.
    """
    from ray._private import utils

    utils.set_sigterm_handler = lambda sigterm_handler: None
    signal.signal(signal.SIGTERM, lambda number, frame: None)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


def _with_descendants(processes: set[psutil.Process]) -> set[psutil.Process]:
    found = set(processes)
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            found.update(process.children(recursive=True))
    return found


def _kill(processes: set[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(list(processes), timeout=3)


@contextmanager
def _interruption_put_off() -> Iterator[None]:
    """Interrupted halfway, `ray.init` can swallow the exception, and then wait for ever."""
    received: list[int] = []
    # Ray's processes inherit the mask, which leaves both signals to the driver.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM])
    with _signals_kept(lambda number, frame: received.append(number)):
        try:
            yield
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    if received:
        signal.raise_signal(received[0])


@contextmanager
def _signals_kept(meanwhile: Any = None) -> Iterator[None]:
    """Put back the handlers of SIGINT and SIGTERM afterwards: `ray.init` replaces one."""
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before: dict[int, Any] = {number: signal.getsignal(number) for number in numbers}
    for number in before if meanwhile else ():
        signal.signal(number, meanwhile)
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
