"""Runs one SGLang server, and ends it, with all that it started, when the pipe from its owner closes.

SGLang's interpreter runs this file by path, so it imports nothing of nibble's. Its one line of input is JSON with
`flags` and `folder`. The flags come this way because they hold the keys, and every user can read a command line.
"""

import ctypes
import json
import os
import runpy
import shutil
import signal
import sys
import threading
from contextlib import suppress

_PR_SET_PDEATHSIG = 1


def serve(flags: list[str]) -> None:
    os.setpgid(0, 0)
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # In case the supervisor itself is killed.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    sys.argv[1:] = flags
    runpy.run_module("sglang.launch_server", run_name="__main__", alter_sys=True)


def supervise(server: int, folder: str) -> int:
    def kill() -> None:
        with suppress(ProcessLookupError):
            os.killpg(server, signal.SIGKILL)

    def kill_once_orphaned() -> None:
        os.read(0, 1)
        kill()

    os.setpgid(server, server)  # The server does so too, and either may be first.
    threading.Thread(target=kill_once_orphaned, daemon=True).start()
    status = exit_status(server)
    kill()
    shutil.rmtree(folder, ignore_errors=True)
    return status


def exit_status(child: int) -> int:
    """Waits for it. A signal is given as a shell would."""
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    job = json.loads(sys.stdin.readline())
    if child := os.fork():  # Ray kills an actor's own children when it exits, so the supervisor is a grandchild.
        sys.exit(exit_status(child))
    if child := os.fork():
        sys.exit(supervise(child, job["folder"]))
    serve(job["flags"])
