"""Async calls share one event loop, deadlines move, and a call is charged only for its own fault."""

import asyncio
import math
import os
import re
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import pytest

from nibble.core.errors import InputError
from nibble.core.user.failures import CallFailed
from nibble.rollout.play.workers.pool import WorkerPool

pytestmark = pytest.mark.timeout(120)
MEETING = asyncio.Barrier(256)


@pytest.fixture
def pool_of():
    with ExitStack() as stack:
        yield lambda timeout=60, workers=8: stack.enter_context(closing(WorkerPool(str, timeout, workers)))


def at_once(send, *calls):
    def attempt(call):
        try:
            return send(call)
        except CallFailed as error:
            return error.failure

    with ThreadPoolExecutor(len(calls)) as threads:
        return list(threads.map(attempt, calls))


def wait_for(name):
    while not Path(name).exists():
        time.sleep(0.01)


def hold(name):
    Path(name).touch()
    wait_for("go")


async def meet():
    await MEETING.wait()
    return os.getpid(), id(asyncio.get_running_loop()), threading.current_thread() is threading.main_thread()


async def pid():
    return os.getpid()


async def never():
    try:
        await asyncio.Event().wait()
    finally:
        Path("cancelled").touch()


async def block(seconds):
    time.sleep(seconds)
    await asyncio.sleep(0)
    return "done"


async def innocent():
    """It is on the loop when the fault happens."""
    Path("innocent").touch()
    while not Path("fault").exists():
        await asyncio.sleep(0.01)
    await asyncio.sleep(0.2)
    return "done"


async def guilty(fault):
    while not Path("innocent").exists():
        await asyncio.sleep(0.01)
    Path("fault").touch()
    if fault == "blocks":
        time.sleep(1000)
    await asyncio.to_thread(*([os._exit, 1] if fault == "dies" else [re.match, "(a+)+$", "a" * 100 + "!"]))


async def misbehave(how):
    async def inner():
        raise {"exits": SystemExit, "cancels": asyncio.CancelledError, "refuses": InputError}[how]("why")

    return (lambda: 0) if how == "unsendable" else await asyncio.create_task(inner())


def test_all_calls_share_one_lasting_loop_on_a_main_thread(pool_of):
    pool = pool_of()
    results = at_once(pool.call_async, *[meet] * 256)
    assert pool.call(os.getpid) != results[0][0]
    ((process, _, is_main),) = {*results, *at_once(pool.call_async, *[meet] * 256)}
    assert is_main and process != os.getpid()


def test_one_worker_serves_both_kinds_of_call(pool_of):
    pool = pool_of(workers=1)
    assert len({pool.call_async(pid), pool.call(os.getpid), pool.call_async(pid), pool.call(os.getpid)}) == 1


def test_what_a_call_raises_or_returns_leaves_the_loop_running(pool_of):
    pool = pool_of()
    before = pool.call_async(pid)
    failures = at_once(pool.call_async, *(partial(misbehave, how) for how in ("exits", "cancels", "unsendable")))
    assert [(one.kind, one.is_collateral) for one in failures] == [("raised", False)] * 3
    assert "SystemExit: why" in failures[0].cause and "in inner" in failures[0].traceback
    with pytest.raises(InputError, match="why"):
        pool.call_async(partial(misbehave, "refuses"))
    assert pool.call_async(pid) == before


def test_a_late_call_is_cancelled_and_those_behind_blocking_ones_are_not_late(pool_of):
    pool = pool_of(timeout=math.inf)
    before = pool.call_async(partial(block, 0)) and pool.call_async(pid)
    end = time.monotonic() + 1.5
    hung, *others = at_once(partial(pool.call_async, deadline=lambda: end), never, *[partial(block, 0.3)] * 8)
    assert others == ["done"] * 8
    assert hung.kind == "hung" and "in never" in hung.traceback
    wait_for("cancelled")
    assert pool.call_async(pid) == before


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "kind"), [("blocks", "hung"), ("dies", "raised"), ("holds the GIL", "hung")])
def test_only_the_call_that_takes_the_loop_down_fails(pool_of, fault, kind):
    pool = pool_of(timeout=1.5 if kind == "hung" else 60)
    failure, *others = at_once(pool.call_async, partial(guilty, fault), innocent, innocent)
    assert others == ["done"] * 2
    assert (failure.kind, failure.is_collateral) == (kind, False)
    assert fault != "blocks" or "in guilty" in failure.traceback


def test_a_call_with_a_deadline_is_never_repeated_and_its_next_try_finds_the_culprit(pool_of):
    send = partial(pool_of().call_async, deadline=lambda: math.inf)
    assert all(one.is_collateral for one in at_once(send, partial(guilty, "dies"), innocent))
    failure, result = at_once(send, partial(guilty, "dies"), innocent)
    assert (failure.cause, failure.is_collateral, result) == ("its process died", False, "done")


def test_a_deadline_replaces_the_timeout_and_can_abort_a_call(pool_of):
    pool = pool_of(timeout=0.01)
    assert pool.call(partial(time.sleep, 0.3), lambda: math.inf) is None
    with pytest.raises(CallFailed) as raised:
        pool.call(partial(hold, "begun"), lambda: time.monotonic() if Path("begun").exists() else math.inf)
    assert raised.value.failure.kind == "hung" and "in hold" in raised.value.failure.traceback


def test_a_queued_call_holds_no_core_and_its_clock_stands_still(pool_of, monkeypatch):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 1)
    pool = pool_of(timeout=1, workers=1)
    with ThreadPoolExecutor(4) as threads:
        threads.submit(pool.call, partial(hold, "begun"), lambda: math.inf)
        wait_for("begun")
        queued = threads.submit(pool.call, partial(time.sleep, 0.05))
        time.sleep(1.2)
        with pool._cores.turn(lambda: None):
            pass
        aborted = threads.submit(pool.call, sys.exit, lambda: time.monotonic() if Path("abort").exists() else math.inf)
        time.sleep(0.2), Path("abort").touch()
        assert aborted.exception().failure.kind == "hung"
        Path("go").touch()
        assert queued.result() is None


def test_closing_ends_the_calls_on_the_loop(pool_of):
    pool = pool_of()
    with ThreadPoolExecutor(1) as threads:
        waiting = threads.submit(pool.call_async, innocent)
        wait_for("innocent")
        pool.close()
        assert isinstance(waiting.exception(), CallFailed)
