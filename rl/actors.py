"""The driver's handles on the trainer and the rollout replicas. This is the only place that calls Ray actors."""

import importlib
import itertools
import logging
import platform
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import ray

from policy.errors import CheckFailed, InputError
from policy.settings import ModelSettings, Target
from rl.process import prepare_model_process
from rollout.episodes import Episode, EpisodeSeeds
from rollout.settings import EnvSettings, RolloutSettings
from rollout.sync_check import SyncReport
from trainer.settings import TrainerSettings

log = logging.getLogger("nibble")


class Host:
    """The actor. It builds an object from its dotted name, so that the driver need not import torch."""

    def build(self, stored: Path, dotted_name: str, *args: Any) -> None:
        """`stored` is something in `run_dir`, which this node must be able to see."""
        if not stored.exists():
            raise InputError(f"{platform.node()} cannot see {stored}: put run_dir on storage that every node mounts")
        sys.stdout = sys.stderr  # Ray forwards both, and the driver's stdout is for results.
        prepare_model_process()
        importlib.import_module("envs")  # Registers them.
        module, _, name = dotted_name.rpartition(".")
        self._object = getattr(importlib.import_module(module), name)(*args)

    def call(self, method: str, *args: Any) -> Any:
        return getattr(self._object, method)(*args)

    def put_shards(self) -> list[Any]:
        """The adapter goes into the object store from here, and the driver sees only references."""
        return [ray.put(shard) for shard in self._object.adapter_shards()]

    def get_shards(self, version: Any, references: list[Any]) -> Any:
        return self._object.receive(version, map(ray.get, references))


@contextmanager
def _host() -> Iterator[Any]:
    actor: Any = ray.remote(num_cpus=0)(Host).remote()
    try:
        yield actor
    finally:
        ray.kill(actor)


def wait_for(references: Any) -> Any:
    """`ray.get`, with our own errors unwrapped so that they read as they do in one process."""
    try:
        return ray.get(references)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, InputError | CheckFailed):
            raise error.cause from None
        raise


class RemoteTrainer:
    """Has the methods of `trainer.trainer.Trainer`, each of which waits for its result."""

    def __init__(
        self, stack: ExitStack, stored: Path, model: ModelSettings, settings: TrainerSettings, seed: int
    ) -> None:
        self.actor = stack.enter_context(_host())
        self.starting = [self.actor.build.remote(stored, "trainer.trainer.Trainer", model, settings, seed)]

    def __getattr__(self, method: str) -> Any:
        return lambda *args: wait_for(self.actor.call.remote(method, *args))


class Rollouts:
    """The replicas, which all play with one adapter version."""

    def __init__(
        self, stack: ExitStack, stored: Path, model: ModelSettings, env: EnvSettings, settings: RolloutSettings
    ) -> None:
        self._actors = [stack.enter_context(_host()) for _ in range(settings.replicas)]
        self.starting = [
            actor.build.remote(stored, "rollout.worker.RolloutWorker", model, env, settings) for actor in self._actors
        ]
        self._version: str | None = None

    def publish(self, trainer: RemoteTrainer, name: str) -> None:
        """Returns once every engine has proved that it holds the trainer's adapter."""
        if name == self._version:
            return
        reports = self._sync(trainer, name)
        if weak := next((report for report in reports if not report.is_conclusive), None):
            log.info(
                f"adapter {name} moves the probe by {weak.effect:.1g}, which is within the noise "
                f"({weak.tolerance:.1g}), so only its checksum was proved"
            )

    def prove_targets(self, trainer: RemoteTrainer, targets: Sequence[Target]) -> None:
        """Show with a large adapter for each target alone that the engines apply it. This replaces the trainer's."""
        for target in targets:
            trainer.load_canary((target,))
            for report in self._sync(trainer, f"canary-{target}"):
                if not report.is_conclusive:
                    raise CheckFailed(
                        f"a large adapter on {target} moves log-probabilities by only {report.effect:.2g}, within the "
                        f"noise of {report.tolerance:.2g}, so it cannot be proved: leave it out of model.lora.targets"
                    )

    def load_stored(self, folder: Path) -> None:
        self._version = str(folder)
        wait_for([actor.call.remote("load_stored", folder) for actor in self._actors])

    def play(self, seeds: Sequence[EpisodeSeeds]) -> list[Episode]:
        return self._spread("play", seeds, self._version)

    def demonstrate(self, seeds: Sequence[EpisodeSeeds]) -> list[Episode]:
        return self._spread("demonstrate", seeds)

    def can_film(self) -> bool:
        return wait_for(self._actors[0].call.remote("can_film"))

    def film(self, episode: Episode) -> bytes:
        return wait_for(self._actors[0].call.remote("film", episode))

    def _sync(self, trainer: RemoteTrainer, name: str) -> list[SyncReport]:
        self._version = None
        version, shards = trainer.actor.call.remote("describe_adapter", name), trainer.actor.put_shards.remote()
        version, shards = wait_for([version, shards])
        reports = wait_for([actor.get_shards.remote(version, shards) for actor in self._actors])
        self._version = name
        return reports

    def _spread(self, method: str, seeds: Sequence[EpisodeSeeds], *args: Any) -> list[Episode]:
        """Each replica takes an unbroken share, which keeps a group's episodes and their prompts together."""
        shares = itertools.batched(seeds, -(-len(seeds) // len(self._actors)), strict=False)
        calls = [actor.call.remote(method, share, *args) for actor, share in zip(self._actors, shares, strict=False)]
        return [episode for episodes in wait_for(calls) for episode in episodes]


def wait_until_started(*handles: RemoteTrainer | Rollouts | None) -> None:
    """All load at once, and the first to fail ends the wait."""
    pending = [reference for handle in handles if handle for reference in handle.starting]
    while pending:
        done, pending = ray.wait(pending)
        wait_for(done)
