"""What a worker process does to be like any other Python program, and to end with its parent."""

import faulthandler
import fcntl
import multiprocessing
import os
import signal
import site
import sys
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.machinery import SourceFileLoader
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np

from nibble.rollout.play.workers import loop_inside

SHOW_STACK = signal.SIGUSR2
_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())


@dataclass(frozen=True)
class Imports:
    """What the first worker imported."""

    variables: dict[str, str]
    """The environment's, afterwards. A library may have read, on import, one that the user's code had just set."""
    libraries: list[str] = field(default_factory=list)
    """Later workers are forked from a process that has these, so each costs little time and memory."""
    sources: dict[str, bytes] = field(default_factory=dict)
    """The user's own files, by path. Later workers run the same code, even if a file has been edited since."""


def set_up(imports: Imports, stacks: Connection, line: loop_inside.Line) -> None:
    os.setsid()  # Ctrl-C is for the run to handle, and a kill must reach whatever the user's code has started.
    _end_with_parent()
    _outlast_sigterm()
    os.environ.clear()
    os.environ.update(imports.variables)
    os.dup2(2, 1)  # A command's stdout is for its results.
    sys.stdout = sys.stderr
    multiprocessing.set_start_method(None, force=True)  # Ours was made this process's default.
    np.random.seed()  # Or all forks would draw the same numbers.
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    descriptor = os.dup(stacks.fileno())
    faulthandler.enable(descriptor, all_threads=False)
    faulthandler.register(SHOW_STACK, descriptor, all_threads=False, chain=True)  # The signal then ends the process.
    _pin(imports.sources)
    loop_inside.line = line


def imports_of(load: Callable[[], str]) -> Imports:
    """`load` imports the user's code, and returns its module's name. Each worker runs that package for itself."""
    before, own = set(sys.modules), load().partition(".")[0]
    found = Imports(dict(os.environ))
    for name, module in sys.modules.copy().items():
        if not isinstance(path := getattr(module, "__dict__", {}).get("__file__"), str) or name.startswith("__"):
            continue
        if path.startswith(_LIBRARY_FOLDERS):
            if name.partition(".")[0] != own and name.count(".") < 2:  # They must fit a command line.
                found.libraries.append(name)
        elif name not in before and path.endswith(".py") and os.path.isfile(path):
            found.sources[path] = Path(path).read_bytes()
    return found


def _end_with_parent() -> None:
    """The kernel sends SIGIO when the parent's pipe closes. That ends even a call that holds the GIL."""
    parent = multiprocessing.parent_process()
    assert parent
    fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, os.O_ASYNC)
    if not parent.is_alive():
        os._exit(1)


def _outlast_sigterm() -> None:
    """Slurm sends it to every process, and the run must still finish its step. The user's children keep the default."""
    signal.signal(signal.SIGTERM, lambda *_: None)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    signal.pthread_sigmask(signal.SIG_SETMASK, [])


def _pin(sources: dict[str, bytes]) -> None:
    from_disk = SourceFileLoader.get_code

    def get_code(loader: SourceFileLoader, name: str) -> object:
        source = sources.get(loader.path)
        return from_disk(loader, name) if source is None else loader.source_to_code(source, loader.path)

    SourceFileLoader.get_code = get_code  # type: ignore[method-assign, assignment]
