"""Running the installed `nibble` command as a user would, and watching what it starts."""

import json
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

BIN = Path(sys.executable).parent
SHORT = [
    "sft.steps=40",
    "sft.teacher_episodes=4",
    "dapo.steps=3",
    "dapo.groups=2",
    "dapo.group_size=4",
    "eval.episodes=4",
]


class Command:
    """A process in a group of its own, like a terminal's foreground job."""

    def __init__(self, *arguments, program=(BIN / "nibble",), **options):
        self._stdout, self._stderr = tempfile.TemporaryFile("a+"), tempfile.TemporaryFile("a+")  # noqa: SIM115
        self.process = psutil.Popen(
            [*program, *map(str, arguments)],
            stdin=subprocess.DEVNULL,
            stdout=self._stdout,
            stderr=self._stderr,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background shell ignores it.
            **options,
        )
        self.descendants = set()

    def wait_until(self, condition, timeout=400):
        """Returns whether the condition came true before the command ended."""
        deadline = time.monotonic() + timeout
        while self.process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                self.descendants.update(self.process.children(recursive=True))
            if condition():
                return True
            if time.monotonic() > deadline:
                self.kill()
                raise TimeoutError(self.stderr)
            time.sleep(0.2)
        return False

    def finish(self, status=0, timeout=400):
        """Wait for the end, and check the exit status and that no process is left."""
        self.wait_until(lambda: False, timeout)
        left = [process.cmdline() for process in self.descendants if is_alive(process)]
        self.kill()
        assert self.process.returncode == status, self.stderr
        assert not left
        return self

    def kill(self):
        for process in (self.process, *self.descendants):
            with suppress(psutil.NoSuchProcess):
                process.kill()

    @property
    def stdout(self):
        return _contents(self._stdout)

    @property
    def stderr(self):
        return _contents(self._stderr)


def read_metrics(run_dir):
    path = run_dir / "metrics.jsonl"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def _contents(file):
    file.seek(0)
    return file.read()


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
