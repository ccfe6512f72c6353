"""What the run asks of its replicas, which all play with one adapter version."""

import itertools
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from operator import methodcaller
from pathlib import Path
from typing import Any

from policy.settings import Target
from rollout.agreement import gap_limit
from rollout.drops import DropWatch
from rollout.episodes import Episode, EpisodeSeeds
from rollout.fleet import Fleet, Replica, all_results
from rollout.groups import Collection, DrawAhead, collect_groups
from rollout.settings import GroupSettings, RolloutSettings
from rollout.wiring import Wiring

log = logging.getLogger("nibble")


class Rollouts:
    """The embedded engine plays a batch of episodes in lockstep. On SGLang, each episode goes at its own pace."""

    def __init__(self, launch: Callable[[int], Replica], settings: RolloutSettings, shares_gpus: bool = False) -> None:
        """`launch` gives a handle with the methods of `RolloutWorker`."""
        self._settings, self._in_lockstep = settings, settings.engine == "embedded"
        capacity = 1 if self._in_lockstep else settings.sglang.concurrency
        self._fleet = Fleet(launch, settings.replicas, capacity, settings.restarts)
        self._drops = DropWatch(settings.max_dropped)
        self._version: str | None = None
        self._engines_in_bf16: bool | None = None
        self._has_told_of_plugin, self._readmissions_checked = False, 0
        self._takes_turns = settings.colocate or (shares_gpus and not settings.overlap)
        self._has_made_room, self._collecting = False, threading.Lock()

    @property
    def workers(self) -> list[Any]:
        """Those that serve."""
        return self._fleet.replicas

    def publish(self, trainer: Any, name: str) -> None:
        """Returns once every engine that serves has proved that it holds the trainer's adapter."""
        self._take_room_back(trainer)
        if name == self._version:
            return
        is_read_back, readmissions = self._sync(trainer, name), self._fleet.readmissions
        # A server can come back from a restart with another base, or other flags.
        if not is_read_back or readmissions > self._readmissions_checked:
            self._wiring(trainer).check_agreement(name)
            self._readmissions_checked = readmissions

    def prove_targets(self, trainer: Any, targets: Sequence[Target]) -> None:
        """Show that the engines compute the base, and LoRA on each target, as the trainer does.

        This replaces the trainer's adapter.
        """
        self._wiring(trainer).prove(targets, partial(self._sync, trainer))

    def gap_limit(self, trainer: Any) -> float:
        """For episodes, whose log-probabilities a low temperature spreads."""
        return gap_limit(self._settings, self._is_bf16(trainer)) / min(self._settings.temperature, 1)

    def load_stored(self, folder: Path) -> None:
        self._version = str(folder)
        self._fleet.sync(methodcaller("load_stored", folder))

    def make_room(self) -> None:
        """Engines on the trainer's GPUs give back their caches, until the next `publish`."""
        if self._takes_turns:
            self._fleet.on_all_once_settled(methodcaller("release_cache"))
            self._has_made_room = True

    def collect(self, settings: GroupSettings, seed: int, step: int) -> Collection:
        with self._collecting:
            if self._in_lockstep:  # A spare group would slow the batch, and could not be taken out of it.
                return collect_groups(self._play, settings, seed, step, self._drops)
            try:
                ahead = DrawAhead(self._start, settings, seed, step)
                return collect_groups(ahead.play, settings, seed, step, self._drops)
            finally:
                self._fleet.abort()

    def forget_adapter(self) -> None:
        """For a trainer that starts again. It waits for the episodes that were to overlap the lost step."""
        self._fleet.forget_proof()  # The adapter's shards have gone with the trainer.
        with self._collecting:
            self._version = None

    def play(self, seeds: Sequence[EpisodeSeeds]) -> list[Episode]:
        """An episode for each of `seeds`, with those that were dropped."""
        return self._drops.checked(self._play(seeds), "evaluation")

    def demonstrate(self, seeds: Sequence[EpisodeSeeds]) -> list[Episode]:
        return self._drops.checked(self._spread("demonstrate", seeds), "recording the teacher")

    def can_film(self) -> bool:
        return self._fleet.start([methodcaller("can_film")])[0].result()

    def film(self, episode: Episode) -> bytes:
        return self._fleet.start([methodcaller("film", episode)])[0].result()

    def close(self) -> None:
        self._fleet.close()

    def _take_room_back(self, trainer: Any) -> None:
        if self._has_made_room:
            trainer.release_memory()
            self._fleet.on_all(methodcaller("resume_cache"))
            self._has_made_room = False

    def _sync(self, trainer: Any, name: str) -> bool:
        """Returns whether every engine read the adapter back."""
        self._version = None
        is_read_back = all(self._fleet.sync(methodcaller("receive", *trainer.put_adapter(name))))
        self._version = name
        if not (is_read_back or self._has_told_of_plugin):
            self._has_told_of_plugin = True
            log.warning(
                "a server of yours lacks nibble's plugin, or cannot write to rollout.sglang.adapter_dir. Each sync "
                "proves that it was given the trainer's adapter, and agrees with the trainer within rollout.max_gap. "
                "It does not prove which tensors it computes with, so the version before could pass: "
                "docs/sglang.md says how to add the plugin"
            )
        return is_read_back

    def _is_bf16(self, trainer: Any) -> bool:
        """Whether either side computes in it."""
        if self._engines_in_bf16 is None:
            self._engines_in_bf16 = any(self._fleet.on_all(methodcaller("computes_in_bf16")))
        return self._engines_in_bf16 or trainer.computes_in_bf16()

    def _wiring(self, trainer: Any) -> Wiring:
        return Wiring(self._fleet, trainer, self._settings, self._is_bf16(trainer), partial(self._room_for, trainer))

    @contextmanager
    def _room_for(self, trainer: Any) -> Iterator[None]:
        self.make_room()
        yield
        self._take_room_back(trainer)

    def _play(self, seeds: Sequence[EpisodeSeeds]) -> list[Episode]:
        return self._spread("play", seeds, self._version) if self._in_lockstep else all_results(self._start(seeds))

    def _start(self, seeds: Sequence[EpisodeSeeds]) -> list[Future[Episode]]:
        """An episode is one task, so all its turns go to one server, which has the earlier ones in its cache."""
        return self._fleet.start([methodcaller("play_one", own, self._version) for own in seeds])

    def _spread(self, method: str, seeds: Sequence[EpisodeSeeds], *args: Any) -> list[Episode]:
        """Each replica takes an unbroken share, which keeps a group's episodes and their prompts together."""
        shares = itertools.batched(seeds, -(-len(seeds) // self._settings.replicas), strict=False)
        played = all_results(self._fleet.start([methodcaller(method, share, *args) for share in shares]))
        return [episode for episodes in played for episode in episodes]
