"""The replicas: spreading episodes over them, playing again what a failure lost, and restarting what failed."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from typing import Any

from nibble.core.errors import CheckFailed, InputError
from nibble.rollout.engines.interface import Aborted, EngineDown
from nibble.rollout.fleet.interface import Handle

_ABORT_SECONDS = 0.5

log = logging.getLogger("nibble")


type Task[Member, Result] = Callable[[Member], Result]
"""Does something on a replica. It may be run again, on another."""


@dataclass(eq=False)
class _Job:
    task: Task[Any, Any]
    result: Future[Any] = field(default_factory=Future)
    is_wanted: bool = True


@dataclass(eq=False)
class _Seat:
    """A place for a replica, which a restart fills with a new one."""

    index: int
    replica: Any
    is_serving: bool = True
    is_restarting: bool = False
    failures: int = 0
    jobs: set[_Job] = field(default_factory=set)


class Fleet[Member: Handle]:
    """Runs tasks on replicas, and restarts those that fail. A replica serves only while it holds the proved adapter.

    No method may be called during `sync` or `on_all`.
    """

    def __init__(self, launch: Callable[[int], Member], size: int, capacity: int, restarts: int) -> None:
        """`launch` returns at once. Each replica runs at most `capacity` tasks at a time."""
        self._launch, self._capacity, self._restarts = launch, capacity, restarts
        self._state = threading.Condition()  # Guards all but the calls to replicas.
        self._syncing = threading.Lock()
        self._prove: Task[Member, object] = lambda replica: None
        self._waiting: deque[_Job] = deque()
        self._threads: set[threading.Thread] = set()
        self._stopped_by: BaseException | None = None
        self.last_loss: EngineDown | None = None
        self.readmissions = 0
        self._seats = [_Seat(index, launch(index)) for index in range(size)]

    @property
    def replicas(self) -> list[Member]:
        """Those that serve."""
        return [seat.replica for seat in self._seats if seat.is_serving]

    def start[Result](self, tasks: Sequence[Task[Member, Result]]) -> list[Future[Result]]:
        """Each goes to the least busy replica. On an idle fleet, which one that is does not depend on timing."""
        jobs = [_Job(task) for task in tasks]
        with self._state:
            self._waiting += jobs
            self._dispatch()
        return [job.result for job in jobs]

    def abort(self) -> None:
        """Drop every task that has not ended. Returns once the replicas are idle."""
        with self._state:
            while self._waiting:
                self._waiting.pop().result.set_exception(Aborted())
            running = [job for seat in self._seats for job in seat.jobs]
            for job in running:
                job.is_wanted = False
        while not all(job.result.done() for job in running):  # Again, as a task can reach its replica after an abort.
            self._on([seat for seat in self._seats if seat.is_serving and seat.jobs], lambda replica: replica.abort())
            wait([job.result for job in running], _ABORT_SECONDS)

    def sync[Result](self, prove: Task[Member, Result]) -> list[Result]:
        """`on_all`, with a task that every replica restarted from now on must also pass before it serves."""
        with self._syncing:
            self._prove = prove
            results = self.on_all(prove)
            with self._state:
                for seat in self._seats:
                    if seat.is_serving:  # It has got from one adapter to the next.
                        seat.failures = 0
            return results

    def forget_proof(self) -> None:
        """Until the next `sync`, a restarted replica is let in with no adapter, and so refuses to play."""
        self._prove = lambda replica: None

    def on_one[Result](self, task: Task[Member, Result]) -> Result:
        return self.start([task])[0].result()

    def on_all[Result](self, task: Task[Member, Result]) -> list[Result]:
        """The results of the replicas that serve, and do not fail. That may be none."""
        if self._stopped_by and not isinstance(self._stopped_by, EngineDown):
            raise self._stopped_by
        return self._on([seat for seat in self._seats if seat.is_serving], task)

    def on_all_once_settled(self, task: Task[Member, object]) -> None:
        """Returns with `task` done on every replica that serves, and none restarting. It may be done twice."""
        while True:
            with self._state:
                self._state.wait_for(lambda: not any(seat.is_restarting for seat in self._seats))
            if len(self.replicas) == len(self.on_all(task)):
                return

    def close(self) -> None:
        self._stop(CheckFailed("the engines have been closed"))
        for seat in self._seats:
            self._spawn(seat.replica.close)
        while thread := self._any_thread():
            thread.join()

    def _any_thread(self) -> threading.Thread | None:
        with self._state:
            return next(iter(self._threads), None)

    def _on[Result](self, seats: list[_Seat], task: Task[Member, Result]) -> list[Result]:
        def attempt(seat: _Seat, replica: Member, result: Future[list[Result]]) -> None:
            try:
                result.set_result([self._call(seat, replica, task)])
            except EngineDown:
                result.set_result([])
            except BaseException as error:
                result.set_exception(error)

        results: list[Future[list[Result]]] = [Future() for _ in seats]
        for seat, result in zip(seats, results, strict=True):
            self._spawn(attempt, seat, seat.replica, result)
        return [value for values in all_results(results) for value in values]

    def _dispatch(self) -> None:
        while self._waiting and self._stopped_by:
            self._waiting.pop().result.set_exception(self._stopped_by)
        while self._waiting:
            free = [seat for seat in self._seats if seat.is_serving and len(seat.jobs) < self._capacity]
            if not free:
                return
            seat, job = min(free, key=lambda seat: len(seat.jobs)), self._waiting.popleft()
            seat.jobs.add(job)
            self._spawn(self._run, seat, seat.replica, job)

    def _run(self, seat: _Seat, replica: Member, job: _Job) -> None:
        value, failure = None, None
        try:
            value = self._call(seat, replica, job.task)
        except BaseException as error:
            failure = error
        with self._state:
            seat.jobs.remove(job)
            if isinstance(failure, EngineDown) and job.is_wanted:
                self._waiting.appendleft(job)
            elif failure:
                job.result.set_exception(failure)
            else:
                job.result.set_result(value)
            self._dispatch()

    def _call[Result](self, seat: _Seat, replica: Member, task: Task[Member, Result]) -> Result:
        try:
            return on_replica(replica, task)
        except EngineDown as error:
            with self._state:
                if seat.is_serving and seat.replica is replica and not self._stopped_by:  # The first to tell of it.
                    seat.is_serving, seat.is_restarting, self.last_loss = False, True, error
                    self._spawn(self._restart, seat, error)
            raise

    def _restart(self, seat: _Seat, cause: Exception) -> None:
        try:
            while self._relaunch(seat, cause):
                try:
                    return self._admit(seat)
                except Exception as error:
                    if isinstance(error, CheckFailed) and not isinstance(error, EngineDown):  # It is wrong, not sick.
                        raise
                    cause = error
        except BaseException as error:
            self._stop(error)
        with self._state:
            seat.is_restarting = False
            if not any(other.is_serving or other.is_restarting for other in self._seats):
                self._stop(EngineDown(f"no engine is left, with rollout.restarts={self._restarts} used up. {cause}"))
            self._state.notify_all()

    def _relaunch(self, seat: _Seat, cause: Exception) -> bool:
        """Returns whether the seat got a new replica."""
        seat.failures += 1
        may_restart = seat.failures <= self._restarts
        if not self._stopped_by:
            fate = f"Restart {seat.failures} of {self._restarts} begins" if may_restart else "It is given up"
            log.warning(f"{cause}\n{fate}, and any episodes that it had are played again")
        seat.replica.close()
        with self._state:
            if may_restart and not self._stopped_by:
                seat.replica = self._launch(seat.index)
                return True
            return False

    def _admit(self, seat: _Seat) -> None:
        on_replica(seat.replica, lambda replica: replica.wait_until_started())
        with self._syncing:
            on_replica(seat.replica, self._prove)
            log.info(f"{seat.replica.name} has proved the current adapter, and serves again")
            with self._state:
                seat.is_serving, seat.is_restarting = True, False
                self.readmissions += 1
                self._dispatch()
                self._state.notify_all()

    def _stop(self, error: BaseException) -> None:
        with self._state:
            self._stopped_by = self._stopped_by or error
            self._dispatch()

    def _spawn(self, function: Callable[..., object], *args: Any) -> None:
        def run() -> None:
            try:
                function(*args)
            finally:
                with self._state:
                    self._threads.remove(thread)

        with self._state:
            thread = threading.Thread(target=run, daemon=True)
            self._threads.add(thread)
            thread.start()


def on_replica[Member: Handle, Result](replica: Member, task: Task[Member, Result]) -> Result:
    """With the replica named in any error of ours."""
    try:
        return task(replica)
    except (CheckFailed, InputError) as error:
        raise type(error)(f"{replica.name}: {error}") from None


def all_results[Result](futures: Sequence[Future[Result]]) -> list[Result]:
    """Ended by the first failure."""
    for future in wait(futures, return_when="FIRST_EXCEPTION").done:
        future.result()
    return [future.result() for future in futures]
