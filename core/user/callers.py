"""Where users' code is run: in a rollout actor's worker processes, or else right here."""

import asyncio
import functools
import threading
from collections.abc import Awaitable, Callable, Hashable
from typing import Protocol

Deadline = Callable[[], float]
"""Gives the `time.monotonic()` at which a call counts as hung. It is polled, and is set to now to abort the call.

Time that the call has spent behind others since the value last changed is added to it.
"""


class Caller(Hashable, Protocol):
    """Both methods block the calling thread, and raise `CallFailed`. `call` must be picklable."""

    def call[Result](self, call: Callable[[], Result], deadline: Deadline | None = None) -> Result: ...

    def call_async[Result](self, call: Callable[[], Awaitable[Result]], deadline: Deadline | None = None) -> Result: ...


class InProcess:
    """The `Caller` of an environment that is made by hand. It has no deadline, and exceptions stay themselves."""

    def call[Result](self, call: Callable[[], Result], deadline: Deadline | None = None) -> Result:
        return call()

    def call_async[Result](self, call: Callable[[], Awaitable[Result]], deadline: Deadline | None = None) -> Result:
        async def awaited() -> Result:
            return await call()

        return asyncio.run_coroutine_threadsafe(awaited(), _lasting_loop()).result()


@functools.cache
def _lasting_loop() -> asyncio.AbstractEventLoop:
    """On a thread of its own, since a notebook's main thread already runs one."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="async calls", daemon=True).start()
    return loop
