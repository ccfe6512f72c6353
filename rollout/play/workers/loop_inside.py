"""A worker's side of async calls: one event loop, on the main thread, which lasts as long as the process."""

import asyncio
import functools
import pickle
import time
import traceback
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, Literal

from nibble.core.errors import InputError
from nibble.core.user.failures import CallFailed, guarded, guarded_async

Answer = tuple[Literal["returned", "raised", "cancelled"], Any]
"""With the result, the exception, or the stack."""
STOP = 0, None
_MOST_THREADS = 4096

_number: ContextVar[int] = ContextVar("call")  # Tasks and callbacks inherit it from the call that made them.


@dataclass(frozen=True)
class Line:
    """Between the pool and one worker's event loop."""

    end: Connection
    """The pool sends a call's number with its pickle, or with None to cancel it, and gets a pickled `Answer`."""
    step: Any
    """Two numbers in shared memory: the call whose code the loop is running, and since when, or 0 if it is idle."""


line: Line = None  # type: ignore[assignment]  # Set as the worker starts.


def serve() -> None:
    """Runs the calls that arrive, until `STOP`."""
    loop, tasks, stopped = _loop(), dict[int, asyncio.Task[None]](), list[bool]()

    def answer(number: int, outcome: bytes) -> None:
        if tasks.pop(number, None):
            line.end.send((number, outcome))

    async def run(number: int, call: bytes) -> None:
        try:
            result = await guarded_async(lambda: pickle.loads(call)())
            answer(number, guarded(lambda: pickle.dumps(("returned", result))))
        except (CallFailed, InputError) as error:
            answer(number, pickle.dumps(("raised", error)))

    def receive() -> None:
        while line.end.poll():
            number, call = message = line.end.recv()
            if message == STOP:
                stopped.append(True)
                loop.stop()
            elif call:
                token = _number.set(number)
                tasks[number] = loop.create_task(run(number, call))
                _number.reset(token)
            elif task := tasks.get(number):
                answer(number, pickle.dumps(("cancelled", _stack(task))))
                task.cancel()

    loop.add_reader(line.end, receive)
    while not stopped:
        with suppress(SystemExit, KeyboardInterrupt):  # From a task of the user's. Whoever awaits it gets them too.
            loop.run_forever()
    loop.remove_reader(line.end)


def run_apart[Result](call: Callable[[], Awaitable[Result]]) -> Result:
    """As a plain call, which has its worker to itself."""
    return _loop().run_until_complete(guarded_async(call))


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    run = asyncio.Handle._run

    def run_and_tell(handle: asyncio.Handle) -> None:
        """asyncio has no hook around a step, and a blocked loop cannot be asked who blocks it."""
        if handle._loop is not loop:  # type: ignore[attr-defined]
            return run(handle)
        line.step[:] = handle.get_context().get(_number, 0), time.monotonic()
        try:
            run(handle)
        finally:
            line.step[:] = 0, 0

    asyncio.set_event_loop(loop := asyncio.new_event_loop())
    asyncio.Handle._run = run_and_tell  # type: ignore[method-assign, assignment]
    loop.set_default_executor(ThreadPoolExecutor(_MOST_THREADS))  # Or calls would queue in `asyncio.to_thread`.
    return loop


def _stack(task: asyncio.Task[None]) -> str:
    def frames(awaited: Any) -> Iterator[Any]:
        while frame := getattr(awaited, "cr_frame", None):
            yield frame, frame.f_lineno
            awaited = awaited.cr_await

    users = list(frames(task.get_coro()))[2:]
    return "".join(["It was waiting at:\n", *traceback.StackSummary.extract(iter(users)).format()]).rstrip()
