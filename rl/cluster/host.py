"""The Ray actor in which a trainer rank or a rollout worker lives."""

import importlib
import os
import platform
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import ray

from nibble.core.errors import CheckFailed, InputError
from nibble.core.tables import keep_tables
from nibble.policy.settings import ModelChoice
from nibble.rl.cluster.placement import Slot
from nibble.rl.cluster.process import prepare_model_process, use_threads
from nibble.rollout.engines.interface import Aborted, EngineDown

PLACE_SECONDS = 600.0
DEATHS = ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError


class Host:
    """The actor. It builds an object from its dotted name, so that the driver need not import torch."""

    _object: Any = None

    def build(
        self,
        stored: Path,
        borrowed_gpus: Sequence[str],
        threads: int,
        dotted_name: str,
        model: ModelChoice,
        *args: Any,
    ) -> None:
        """`stored` is something in `run_dir`, which this node must be able to see."""
        if not stored.exists():
            raise InputError(f"{platform.node()} cannot see {stored}: put run_dir on storage that every node mounts")
        if os.path.isabs(model.base) and not os.path.isdir(model.base):
            raise InputError(
                f"{platform.node()} cannot see {model.base}: put model.base on storage that every node mounts, "
                "and any dapo.teacher.base too"
            )
        os.dup2(2, 1)  # Ray forwards both, and the driver's stdout is for results.
        sys.stdout = sys.stderr
        if gpus := borrowed_gpus or self.gpus():  # Ray may have been told not to hide the others.
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        use_threads(threads)
        keep_tables()
        prepare_model_process(use_gpu=bool(gpus))
        if gpus and not importlib.import_module("torch").cuda.is_available():
            raise InputError(f"torch cannot use the GPU of {platform.node()}: mend its driver, or set model.device=cpu")
        if not gpus and model.dtype == "bf16":
            importlib.import_module("nibble.policy.layers.cpu_bf16").widen_bf16_products()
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


def host_in(slot: Slot, threads: int = 1) -> Any:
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


def last_line(error: Exception) -> str:
    return str(error).strip().splitlines()[-1][:300]
