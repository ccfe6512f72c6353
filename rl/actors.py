"""The driver's handles on the trainer and the rollout replicas. This is the only place that calls Ray actors."""

import importlib
import os
import platform
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import ray

from policy.errors import CheckFailed, InputError
from policy.messages import AdapterVersion
from policy.settings import ModelSettings
from rl.placement import Slot
from rl.process import prepare_model_process, use_threads
from rl.shadowing import check_imports
from rollout.engine import Aborted, EngineDown
from rollout.fleet import on_replica
from rollout.settings import RolloutSettings
from trainer.layout import Peers
from trainer.settings import TrainerSettings

_CLOSE_SECONDS, _PING_SECONDS, _NODE_SECONDS, _PLACE_SECONDS = 60.0, 5.0, 90.0, 600.0
_SPARE_THREADS = 4  # An actor that is full of episodes must still hear an abort.
_DEATHS = ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError


class Host:
    """The actor. It builds an object from its dotted name, so that the driver need not import torch."""

    _object: Any = None

    def build(
        self,
        stored: Path,
        borrowed_gpus: Sequence[str],
        threads: int,
        dotted_name: str,
        model: ModelSettings,
        *args: Any,
    ) -> None:
        """`stored` is something in `run_dir`, which this node must be able to see."""
        if not stored.exists():
            raise InputError(f"{platform.node()} cannot see {stored}: put run_dir on storage that every node mounts")
        if os.path.isabs(model.base) and not os.path.isdir(model.base):
            raise InputError(
                f"{platform.node()} cannot see {model.base}: put model.base on storage that every node mounts"
            )
        check_imports()
        sys.stdout = sys.stderr  # Ray forwards both, and the driver's stdout is for results.
        if gpus := borrowed_gpus or self.gpus():  # Ray may have been told not to hide the others.
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        use_threads(threads)
        prepare_model_process(use_gpu=bool(gpus))
        if gpus and not importlib.import_module("torch").cuda.is_available():
            raise InputError(f"torch cannot use the GPU of {platform.node()}: mend its driver, or set model.device=cpu")
        if not gpus and model.dtype == "bf16":
            importlib.import_module("policy.cpu_bf16").widen_bf16_products()
        importlib.import_module("envs")  # Registers them.
        module, _, name = dotted_name.rpartition(".")
        self._object = getattr(importlib.import_module(module), name)(model, *args)

    def call(self, method: str, args: Sequence[Any] = ()) -> Any:
        return getattr(self._object, method)(*args)

    def gpus(self) -> list[str]:
        return list(map(str, ray.get_gpu_ids()))

    def close(self) -> None:
        if self._object:
            self._object.close()

    def put_adapter(self, name: str) -> tuple[Any, list[Any]]:
        """The adapter goes into the object store from here, a layer at a time, and the driver sees only references."""
        references: list[Any] = []

        def send(shard: bytes) -> None:
            references.append(ray.put(np.frombuffer(shard, np.uint8)))  # An array is read in place, unlike bytes.

        return self._object.describe_adapter(name, send), references

    def get_shards(self, version: Any, references: list[Any]) -> Any:
        try:
            return self._object.receive(version, map(ray.get, references))
        except ray.exceptions.ObjectLostError:
            raise EngineDown(f"adapter {version.name} was lost with the trainer that had sent it") from None


def _host(slot: Slot, threads: int = 1) -> Any:
    return ray.remote(num_cpus=0)(Host).options(max_concurrency=threads, **slot.options).remote()


def wait_for(references: list[Any]) -> list[Any]:
    """`ray.get`, ended by the first failure, with our own errors unwrapped so that they read as in one process."""
    try:
        pending = references
        while pending:  # When one rank fails, the others wait for it for ever.
            done, pending = ray.wait(pending)
            ray.get(done)
        return ray.get(references)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, InputError | CheckFailed | Aborted):
            raise error.cause from None
        raise


class TrainerDown(CheckFailed):
    """A rank died."""


class RemoteTrainer:
    """Has the methods of `trainer.trainer.Trainer`. Each is called on every rank, and gives rank 0's result."""

    rank_class = "trainer.trainer.Trainer"

    def __init__(
        self,
        stack: ExitStack,
        slots: list[Slot],
        shared: Path,
        model: ModelSettings,
        settings: TrainerSettings,
        seed: int,
    ) -> None:
        """The ranks meet in the folder `shared`."""
        self._slots, self._shared, self._arguments = slots, shared, (settings, seed)
        self._life = stack.enter_context(ExitStack())
        self._start(model)

    def _start(self, model: ModelSettings) -> None:
        meeting = Path(self._life.enter_context(tempfile.TemporaryDirectory(prefix=".ranks-", dir=self._shared)))
        on_one_node = len({slot.node for slot in self._slots}) == 1
        self._actors = list(map(_host, self._slots))
        self._placed, self.starting = [actor.gpus.remote() for actor in self._actors], []
        for rank, (actor, slot) in enumerate(zip(self._actors, self._slots, strict=True)):
            self._life.callback(ray.kill, actor)
            arguments = model, *self._arguments, Peers(rank, meeting / "file", on_one_node)
            self.starting.append(actor.build.remote(meeting, (), slot.threads, self.rank_class, *arguments))

    def restart(self, model: ModelSettings) -> None:
        """All ranks, since those that live are waiting for the dead one."""
        self._life.close()
        self._start(model)
        if ray.wait(self._placed, num_returns=len(self._placed), timeout=_PLACE_SECONDS)[1]:
            raise TrainerDown(f"the cluster had no room for the trainer's ranks in {_PLACE_SECONDS:g} s")
        self.results(self.starting)

    def __getattr__(self, method: str) -> Any:
        def call(*args: Any) -> Any:
            stored = ray.put(args)  # Once, and not once a rank.
            return self.results([actor.call.remote(method, stored) for actor in self._actors])[0]

        return call

    def put_adapter(self, name: str) -> tuple[Any, list[Any]]:
        return self.results([actor.put_adapter.remote(name) for actor in self._actors])[0]

    def gpus(self) -> list[list[str]]:
        """Each rank's, as its node numbers them."""
        return self.results(self._placed)

    def results(self, references: list[Any]) -> list[Any]:
        try:
            return wait_for(references)
        except ray.exceptions.RayError as error:
            # A rank that has lost its peer raises a RuntimeError, long before Ray gives up on a silent node.
            self._check_alive(_NODE_SECONDS if isinstance(error, RuntimeError) else _PING_SECONDS)
            raise

    def _check_alive(self, seconds: float) -> None:
        pings = [actor.gpus.remote() for actor in self._actors]
        silent = pings
        while silent and (answered := ray.wait(silent, timeout=seconds))[0]:
            (ping,), silent = answered
            try:
                ray.get(ping)
            except _DEATHS as error:
                raise TrainerDown(f"trainer rank {pings.index(ping)} died: {_last_line(error)}") from None


class RemoteWorker:
    """Has the methods of `rollout.worker.RolloutWorker`, which it builds from `args`. Any thread may call them."""

    def __init__(self, name: str, slot: Slot, stored: Path, settings: RolloutSettings, *args: Any) -> None:
        self.name, self._options, self._has_server = name, settings.sglang, settings.engine == "sglang"
        self._actor = _host(slot, self._options.concurrency + _SPARE_THREADS if self._has_server else 1)
        arguments = stored, slot.borrowed_gpus, slot.threads, "rollout.worker.RolloutWorker", *args
        self.starting = [self._actor.build.remote(*arguments)]

    def __getattr__(self, method: str) -> Any:
        return lambda *args: self._result(self._actor.call.remote(method, args))

    def wait_until_started(self) -> None:
        if not ray.wait(self.starting, timeout=(seconds := self._options.start_timeout + _PLACE_SECONDS))[0]:
            raise EngineDown(f"its actor did not start in {seconds:g} s")  # Its node may be gone for good.
        self._result(*self.starting)

    def abort(self) -> None:
        self._result(self._actor.call.remote("abort"))

    def receive(self, version: AdapterVersion, references: list[Any]) -> bool:
        return self._result(self._actor.get_shards.remote(version, references))

    def close(self) -> None:
        if self._has_server:  # The others have nothing to stop, and their one thread may be busy.
            ray.wait([self._actor.close.remote()], timeout=_CLOSE_SECONDS)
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
        except _DEATHS as error:
            raise EngineDown(f"its actor died: {_last_line(error)}") from None


def wait_until_started(*handles: RemoteTrainer | RemoteWorker) -> None:
    """All load at once, and the first to fail ends the wait."""
    by_reference = {reference: handle for handle in handles for reference in handle.starting}
    while by_reference:
        (done,), _ = ray.wait(list(by_reference))
        if isinstance(handle := by_reference.pop(done), RemoteWorker):
            on_replica(handle, RemoteWorker.wait_until_started)
        else:
            handle.results([done])


def _last_line(error: Exception) -> str:
    return str(error).strip().splitlines()[-1][:300]
