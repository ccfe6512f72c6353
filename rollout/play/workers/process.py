"""One worker process. It has an executor to itself, since killing a process breaks its whole executor."""

import multiprocessing
import multiprocessing.forkserver
import multiprocessing.resource_tracker
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from typing import Any

import psutil

from nibble.core.user.failures import CallFailed, Failure, guarded
from nibble.core.variables import variables_set
from nibble.rollout.play.workers import inside
from nibble.rollout.play.workers.clock import Clock
from nibble.rollout.play.workers.cores import Report
from nibble.rollout.play.workers.loop_inside import Line

_STACK_SECONDS, _STACK_BYTES = 1.0, 2**16
_FIRST_LOOK, _LAST_LOOK = 0.01, 0.2

_forks_are_ready = threading.Event()


def prepare_forks(imports: inside.Imports) -> None:
    """Python has one fork server in a process, so only the first call counts."""
    if not _forks_are_ready.is_set():
        multiprocessing.forkserver.set_forkserver_preload([*imports.libraries, "nibble.rollout.play.env_pool"])
        multiprocessing.resource_tracker.ensure_running()  # It would unblock the signal.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # The server inherits that, and outlasts one.
        try:
            with variables_set(imports.variables):
                multiprocessing.forkserver.ensure_running()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        _forks_are_ready.set()


class Process:
    def __init__(self, imports: inside.Imports) -> None:
        context = multiprocessing.get_context("forkserver" if _forks_are_ready.is_set() else "spawn")
        self._stacks, theirs = multiprocessing.Pipe(duplex=False)
        our_end, their_end = multiprocessing.Pipe()
        self.line = Line(our_end, context.RawArray("d", 2))
        self._executor = ProcessPoolExecutor(
            1, context, inside.set_up, (imports, theirs, Line(their_end, self.line.step))
        )
        with theirs, their_end:
            try:
                self._process = psutil.Process(self._executor.submit(os.getpid).result())
            except BrokenProcessPool:
                self._executor.shutdown()  # Left to the collector, it can deadlock, and Python then never exits.
                raise
        self._is_killed, self._closing = False, threading.Lock()

    def start[Result](self, call: Callable[[], Result]) -> Future[Result]:
        try:
            return self._executor.submit(guarded, call)
        except RuntimeError:  # It is broken, or shut down.
            raise CallFailed(Failure("raised", "its process had ended", is_collateral=True)) from None

    def run[Result](self, call: Callable[[], Result], clock: Clock, core: Report) -> Result:
        """Kills the process if the call is late."""
        running, idle_looks, pause = self.start(call), 0, _FIRST_LOOK
        while not wait([running], pause).done:
            if clock.is_late():
                raise CallFailed(clock.failure(self.kill(running)))
            # Looking at its programs too is slow. One look proves nothing, as the call may only be reading a file.
            idle_looks = 0 if self._is_computing(with_programs=idle_looks < 2) else idle_looks + 1
            pause = min(2 * pause, _LAST_LOOK) if idle_looks >= 2 else _FIRST_LOOK
            core(idle_looks < 2)
        try:
            return running.result()
        except BrokenProcessPool:
            raise CallFailed(Failure("raised", "its process died", self.kill(running))) from None

    def kill(self, running: Future[Any]) -> str:
        """Returns the stack of the call that was running, which a process that has crashed may have left too."""
        if not running.done():
            with suppress(psutil.NoSuchProcess):
                self._process.send_signal(inside.SHOW_STACK)
            wait([running], _STACK_SECONDS)
        stack = self._stack()
        self.close()
        return stack

    def is_alive(self) -> bool:
        return not self._is_killed and self._process.is_running()

    def _is_computing(self, with_programs: bool) -> bool:
        """Itself, or in a program that it has started."""
        with suppress(psutil.NoSuchProcess):
            if _is_running(self._process):
                return True
            return with_programs and any(map(_is_running, self._process.children(recursive=True)))
        return False

    def has_busy_threads(self) -> bool:
        """Other than the main one."""
        with suppress(psutil.NoSuchProcess):
            others = (thread.id for thread in self._process.threads() if thread.id != self._process.pid)
            return any(_is_running(psutil.Process(other)) for other in others)
        return False

    def own_bytes(self) -> int:
        """Without those that it shares with the process that it was forked from."""
        with suppress(psutil.NoSuchProcess):
            return self._process.memory_full_info().uss
        return 0

    def close(self) -> None:
        """Kills it, with all that it has started."""
        with self._closing:  # The thread of a running call comes here too, and both would close the executor's pipes.
            if not self._is_killed:
                self._is_killed = True
                with suppress(ProcessLookupError):
                    os.killpg(self._process.pid, signal.SIGKILL)
            self._executor.shutdown()

    def _stack(self) -> str:
        """As faulthandler wrote it, without the frames that made the call."""
        text = os.read(self._stacks.fileno(), _STACK_BYTES).decode(errors="replace") if self._stacks.poll() else ""
        return text.partition(f'  File "{guarded.__code__.co_filename}"')[0].rstrip()


def _is_running(process: psutil.Process) -> bool:
    return process.status() == psutil.STATUS_RUNNING
