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

import ray

from policy.errors import CheckFailed, InputError
from policy.messages import AdapterVersion
from policy.settings import ModelSettings
from rl.placement import Slot
from rl.process import prepare_model_process
from rollout.engine import Aborted, EngineDown
from rollout.fleet import on_replica
from rollout.sync_check import SyncReport
from trainer.layout import Peers
from trainer.settings import TrainerSettings

_CLOSE_SECONDS = 60.0


class Host:
    """The actor. It builds an object from its dotted name, so that the driver need not import torch."""

    _object: Any = None

    def build(self, stored: Path, borrowed_gpus: Sequence[str], dotted_name: str, *args: Any) -> None:
        """`stored` is something in `run_dir`, which this node must be able to see."""
        if not stored.exists():
            raise InputError(f"{platform.node()} cannot see {stored}: put run_dir on storage that every node mounts")
        sys.stdout = sys.stderr  # Ray forwards both, and the driver's stdout is for results.
        if borrowed_gpus:
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(borrowed_gpus)
        prepare_model_process(use_gpu := bool(borrowed_gpus or self.gpus()))
        if use_gpu and not importlib.import_module("torch").cuda.is_available():
            raise InputError(f"torch cannot use the GPU of {platform.node()}: mend its driver, or set model.device=cpu")
        importlib.import_module("envs")  # Registers them.
        module, _, name = dotted_name.rpartition(".")
        self._object = getattr(importlib.import_module(module), name)(*args)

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
        return self._object.describe_adapter(name, lambda shard: references.append(ray.put(shard))), references

    def get_shards(self, version: Any, references: list[Any]) -> Any:
        return self._object.receive(version, map(ray.get, references))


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


class RemoteTrainer:
    """Has the methods of `trainer.trainer.Trainer`. Each is called on every rank, and gives rank 0's result."""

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
        meeting = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=".ranks-", dir=shared)))
        on_one_node = len({slot.node for slot in slots}) == 1
        self._actors = list(map(_host, slots))
        for actor in self._actors:
            stack.callback(ray.kill, actor)
        self.starting = [
            actor.build.remote(
                meeting,
                (),
                "trainer.trainer.Trainer",
                model,
                settings,
                seed,
                Peers(rank, meeting / "file", on_one_node),
            )
            for rank, actor in enumerate(self._actors)
        ]

    def __getattr__(self, method: str) -> Any:
        def call(*args: Any) -> Any:
            stored = ray.put(args)  # Once, and not once a rank.
            return wait_for([actor.call.remote(method, stored) for actor in self._actors])[0]

        return call

    def put_adapter(self, name: str) -> tuple[Any, list[Any]]:
        return wait_for([actor.put_adapter.remote(name) for actor in self._actors])[0]

    def gpus(self) -> list[list[str]]:
        """Each rank's, as its node numbers them."""
        return wait_for([actor.gpus.remote() for actor in self._actors])


class RemoteWorker:
    """Has the methods of `rollout.worker.RolloutWorker`, which it builds from `args`. Any thread may call them."""

    def __init__(self, name: str, slot: Slot, stored: Path, threads: int, start_seconds: float, *args: Any) -> None:
        self.name, self._threads, self._start_seconds = name, threads, start_seconds
        self._actor = _host(slot, threads)
        self.starting = [self._actor.build.remote(stored, slot.borrowed_gpus, "rollout.worker.RolloutWorker", *args)]

    def __getattr__(self, method: str) -> Any:
        return lambda *args: self._result(self._actor.call.remote(method, args))

    def wait_until_started(self) -> None:
        if not ray.wait(self.starting, timeout=self._start_seconds)[0]:  # Its node may be gone for good.
            raise EngineDown(f"its actor did not start in {self._start_seconds:g} s")
        self._result(*self.starting)

    def abort(self) -> None:
        self._result(self._actor.call.remote("abort"))

    def receive(self, version: AdapterVersion, references: list[Any]) -> SyncReport:
        return self._result(self._actor.get_shards.remote(version, references))

    def close(self) -> None:
        if self._threads > 1:  # One with a single thread may be busy, and has no server to stop.
            ray.wait([self._actor.close.remote()], timeout=_CLOSE_SECONDS)
        ray.kill(self._actor)

    def _result(self, reference: Any) -> Any:
        try:
            return wait_for([reference])[0]
        except ray.exceptions.RayTaskError:
            raise
        except (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError) as error:
            raise EngineDown(f"its actor died: {str(error).splitlines()[-1]}") from None


def wait_until_started(*handles: RemoteTrainer | RemoteWorker) -> None:
    """All load at once, and the first to fail ends the wait."""
    by_reference = {reference: handle for handle in handles for reference in handle.starting}
    while by_reference:
        (done,), _ = ray.wait(list(by_reference))
        if isinstance(handle := by_reference.pop(done), RemoteWorker):
            on_replica(handle, RemoteWorker.wait_until_started)
        else:
            wait_for([done])
