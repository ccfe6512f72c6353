"""The driver's handles on rollout workers, and on a teacher's."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any, Concatenate

import ray

from nibble.core.messages import AdapterVersion
from nibble.rl.cluster.host import DEATHS, PLACE_SECONDS, host_in, last_line, wait_for
from nibble.rl.cluster.placement import Slot
from nibble.rollout.engines.interface import EngineDown
from nibble.rollout.fleet.interface import Shards, TeacherReplica, Worker
from nibble.rollout.settings import RolloutSettings

_CLOSE_SECONDS, _BRIEF_SECONDS = 60.0, 4.0
_SPARE_THREADS = 4  # An actor that is full of episodes must still hear an abort.


def _forwarded[**Arguments, Result](
    method: Callable[Concatenate[Any, Arguments], Result],
) -> Callable[Concatenate["RemoteHandle", Arguments], Result]:
    """A method of the worker, called in the actor."""
    signature = inspect.signature(method)

    def call(self: "RemoteHandle", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return self._result(self._actor.call.remote(method.__name__, signature.bind(self, *args, **kwargs).args[1:]))

    return call


class RemoteHandle:
    """A `Handle` whose worker is built from `args` in a Ray actor. Any thread may call it."""

    worker_class: str
    abort = _forwarded(Worker.abort)

    def __init__(self, name: str, slot: Slot, stored: Path, settings: RolloutSettings, *args: Any) -> None:
        self.name, self._options, self._has_server = name, settings.sglang, settings.kind.has_server
        self._actor = host_in(slot, settings.concurrency + _SPARE_THREADS * settings.kind.batches_continuously)
        arguments = stored, slot.borrowed_gpus, slot.threads, self.worker_class, *args
        self.starting = [self._actor.build.remote(*arguments)]

    def wait_until_started(self) -> None:
        if not ray.wait(self.starting, timeout=(seconds := self._options.start_timeout + PLACE_SECONDS))[0]:
            raise EngineDown(f"its actor did not start in {seconds:g} s")  # Its node may be gone for good.
        self._result(*self.starting)

    def close(self) -> None:
        # Without a server, its one thread may be busy, and all that it has started ends with it.
        ray.wait([self._actor.close.remote()], timeout=_CLOSE_SECONDS if self._has_server else _BRIEF_SECONDS)
        ray.kill(self._actor)

    def _result(self, reference: Any) -> Any:
        seconds = self._options.timeout
        while self._has_server and not ray.wait([reference], timeout=seconds)[0]:  # An episode may well take longer.
            if not ray.wait([reference, self._actor.gpus.remote()], timeout=seconds)[0]:
                raise EngineDown(f"its actor gave no sign of life in {seconds:g} s (rollout.sglang.timeout)")
        try:
            return wait_for([reference])[0]
        except ray.exceptions.RayTaskError:
            raise
        except DEATHS as error:
            raise EngineDown(f"its actor died: {last_line(error)}") from None


class RemoteWorker(RemoteHandle):
    """A `Replica`."""

    worker_class = "nibble.rollout.fleet.worker.RolloutWorker"
    load_stored = _forwarded(Worker.load_stored)
    play = _forwarded(Worker.play)
    demonstrate = _forwarded(Worker.demonstrate)
    traits = _forwarded(Worker.traits)
    film = _forwarded(Worker.film)
    probe_prompts = _forwarded(Worker.probe_prompts)
    probe = _forwarded(Worker.probe)
    computes_in_bf16 = _forwarded(Worker.computes_in_bf16)
    release_cache = _forwarded(Worker.release_cache)
    resume_cache = _forwarded(Worker.resume_cache)

    def receive(self, version: AdapterVersion, shards: Shards) -> bool:
        return self._result(self._actor.get_shards.remote(version, shards))


class RemoteTeacher(RemoteHandle):
    """A `TeacherReplica`."""

    worker_class = "nibble.rollout.fleet.teacher.TeacherWorker"
    score = _forwarded(TeacherReplica.score)
