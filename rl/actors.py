"""The driver's handles on the trainer and the rollout replicas. This is the only place that calls Ray actors."""

import importlib
import itertools
import logging
import platform
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import ray

from policy.errors import CheckFailed, InputError
from policy.settings import ModelSettings, Target
from rl.placement import Slot
from rl.process import prepare_model_process
from rollout.episodes import Episode, EpisodeSeeds
from rollout.settings import EnvSettings, RolloutSettings
from rollout.sync_check import SyncReport
from trainer.layout import Peers
from trainer.settings import TrainerSettings

log = logging.getLogger("nibble")


class Host:
    """The actor. It builds an object from its dotted name, so that the driver need not import torch."""

    def build(self, stored: Path, dotted_name: str, *args: Any) -> None:
        """`stored` is something in `run_dir`, which this node must be able to see."""
        if not stored.exists():
            raise InputError(f"{platform.node()} cannot see {stored}: put run_dir on storage that every node mounts")
        sys.stdout = sys.stderr  # Ray forwards both, and the driver's stdout is for results.
        prepare_model_process(use_gpu=bool(ray.get_gpu_ids()))
        if ray.get_gpu_ids() and not importlib.import_module("torch").cuda.is_available():
            raise InputError(f"torch cannot use the GPU of {platform.node()}: mend its driver, or set model.device=cpu")
        importlib.import_module("envs")  # Registers them.
        module, _, name = dotted_name.rpartition(".")
        self._object = getattr(importlib.import_module(module), name)(*args)

    def call(self, method: str, args: Sequence[Any] = ()) -> Any:
        return getattr(self._object, method)(*args)

    def put_adapter(self, name: str) -> tuple[Any, list[Any]]:
        """The adapter goes into the object store from here, a layer at a time, and the driver sees only references."""
        references: list[Any] = []
        return self._object.describe_adapter(name, lambda shard: references.append(ray.put(shard))), references

    def get_shards(self, version: Any, references: list[Any]) -> Any:
        return self._object.receive(version, map(ray.get, references))


@contextmanager
def _host(slot: Slot) -> Iterator[Any]:
    actor: Any = ray.remote(num_cpus=0)(Host).options(**slot.options).remote()
    try:
        yield actor
    finally:
        ray.kill(actor)


def wait_for(references: list[Any]) -> list[Any]:
    """`ray.get`, ended by the first failure, with our own errors unwrapped so that they read as in one process."""
    try:
        pending = references
        while pending:  # When one rank fails, the others wait for it for ever.
            done, pending = ray.wait(pending)
            ray.get(done)
        return ray.get(references)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, InputError | CheckFailed):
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
        self._actors = [stack.enter_context(_host(slot)) for slot in slots]
        self.starting = [
            actor.build.remote(
                meeting, "trainer.trainer.Trainer", model, settings, seed, Peers(rank, meeting / "file", on_one_node)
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


class Rollouts:
    """The replicas, which all play with one adapter version."""

    def __init__(
        self,
        stack: ExitStack,
        slots: list[Slot],
        stored: Path,
        model: ModelSettings,
        env: EnvSettings,
        settings: RolloutSettings,
        token_budget: int,
    ) -> None:
        self._actors = [stack.enter_context(_host(slot)) for slot in slots]
        self.starting = [
            actor.build.remote(stored, "rollout.worker.RolloutWorker", model, env, settings, token_budget)
            for actor in self._actors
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
        wait_for([actor.call.remote("load_stored", (folder,)) for actor in self._actors])

    def play(self, seeds: Sequence[EpisodeSeeds]) -> list[Episode]:
        return self._spread("play", seeds, self._version)

    def demonstrate(self, seeds: Sequence[EpisodeSeeds]) -> list[Episode]:
        return self._spread("demonstrate", seeds)

    def can_film(self) -> bool:
        return wait_for([self._actors[0].call.remote("can_film")])[0]

    def film(self, episode: Episode) -> bytes:
        return wait_for([self._actors[0].call.remote("film", (episode,))])[0]

    def _sync(self, trainer: RemoteTrainer, name: str) -> list[SyncReport]:
        self._version = None
        version, shards = trainer.put_adapter(name)
        reports = wait_for([actor.get_shards.remote(version, shards) for actor in self._actors])
        self._version = name
        return reports

    def _spread(self, method: str, seeds: Sequence[EpisodeSeeds], *args: Any) -> list[Episode]:
        """Each replica takes an unbroken share, which keeps a group's episodes and their prompts together."""
        shares = itertools.batched(seeds, -(-len(seeds) // len(self._actors)), strict=False)
        calls = [actor.call.remote(method, (share, *args)) for actor, share in zip(self._actors, shares, strict=False)]
        return [episode for episodes in wait_for(calls) for episode in episodes]


def wait_until_started(*handles: RemoteTrainer | Rollouts | None) -> None:
    """All load at once, and the first to fail ends the wait."""
    wait_for([reference for handle in handles if handle for reference in handle.starting])
