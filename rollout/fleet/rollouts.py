"""What the run asks of its replicas, which all play with one adapter version."""

import itertools
import logging
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from nibble.policy.settings import Target
from nibble.rollout.fleet.agreement import gap_limit
from nibble.rollout.fleet.interface import AdapterSource, Replica
from nibble.rollout.fleet.replicas import Fleet, all_results
from nibble.rollout.fleet.wiring import WiringCheck
from nibble.rollout.play.charges import charged
from nibble.rollout.play.drops import DropWatch
from nibble.rollout.play.episodes import Episode, EpisodeSeeds
from nibble.rollout.play.epochs import TaskOrder
from nibble.rollout.play.groups import Collection, DrawAhead, collect_groups
from nibble.rollout.play.plain_env import EnvTraits
from nibble.rollout.settings import GroupSettings, RolloutSettings

log = logging.getLogger("nibble")


class Rollouts:
    """Plays episodes on the replicas, and keeps them supplied with the trainer's adapter.

    Episodes are dealt out in batches, and those of a batch take their turns together on one replica. An engine that
    batches continuously gets batches of one, so that each episode goes at its own pace.
    """

    def __init__(
        self,
        launch: Callable[[int], Replica],
        settings: RolloutSettings,
        shares_gpus: bool = False,
        failure_reward: float | None = None,
        steps: int = 1,
    ) -> None:
        """`launch` starts the replica of that index, and returns at once. `steps` are DAPO's."""
        self._settings, self._is_continuous = settings, settings.kind.batches_continuously
        self._fleet = Fleet(launch, settings.replicas, settings.concurrency, settings.restarts)
        self._drops, self._failure_reward = DropWatch(settings.max_dropped), failure_reward
        self._steps = max(steps, 1)
        self._version: str | None = None
        self._traits: dict[str | None, EnvTraits] = {}
        self._engines_in_bf16: bool | None = None
        self._has_told_of_plugin, self._readmissions_checked = False, 0
        self._takes_turns = settings.colocate or (shares_gpus and not settings.overlap)
        self._has_made_room, self._collecting = False, threading.Lock()

    @property
    def workers(self) -> list[Replica]:
        """Those that serve."""
        return self._fleet.replicas

    def publish(self, trainer: AdapterSource, name: str) -> None:
        """Returns once every engine that serves has proved that it holds the trainer's adapter."""
        self._take_room_back(trainer)
        if name == self._version:
            return
        is_read_back, readmissions = self._sync(trainer, name), self._fleet.readmissions
        # A server can come back from a restart with another base, or other flags.
        if not is_read_back or readmissions > self._readmissions_checked:
            self._wiring(trainer).check_agreement(name)
            self._readmissions_checked = readmissions

    def prove_targets(self, trainer: AdapterSource, targets: Sequence[Target]) -> None:
        """Show that the engines compute the base, and LoRA on each target, as the trainer does.

        This replaces the trainer's adapter.
        """
        self._wiring(trainer).prove(targets, partial(self._sync, trainer))

    def gap_limit(self, trainer: AdapterSource) -> float:
        """For episodes, whose log-probabilities a low temperature spreads."""
        return gap_limit(self._settings, self._is_bf16(trainer)) / min(self._settings.temperature, 1)

    def load_stored(self, folder: Path) -> None:
        self._version = str(folder)
        self._fleet.sync(lambda replica: replica.load_stored(folder))

    def make_room(self) -> None:
        """Engines on the trainer's GPUs give back their caches, until the next `publish`."""
        if self._takes_turns:
            self._fleet.on_all_once_settled(lambda replica: replica.release_cache())
            self._has_made_room = True

    def collect(self, settings: GroupSettings, seed: int, step: int, order: TaskOrder | None = None) -> Collection:
        with self._collecting:
            # Any other engine would be slowed by a spare group, and could not drop it from its batch.
            draws = DrawAhead(
                partial(self._start, done=step - 1), settings, seed, step, has_spares=self._is_continuous, order=order
            )
            try:
                return collect_groups(draws.play, settings, seed, step, self._drops, self._failure_reward, order)
            finally:
                if draws.has_spares:
                    self._fleet.abort()

    def forget_adapter(self) -> None:
        """For a trainer that starts again. It waits for the episodes that were to overlap the lost step."""
        self._fleet.forget_proof()  # The adapter's shards have gone with the trainer.
        with self._collecting:
            self._version = None

    def play(self, seeds: Sequence[EpisodeSeeds], what: str = "evaluation") -> list[Episode]:
        """An episode for each of `seeds`, with those that were dropped. `what` names them in messages."""
        return charged(self._drops.checked(all_results(self._start(seeds, self._steps)), what), self._failure_reward)

    def demonstrate(self, seeds: Sequence[EpisodeSeeds]) -> list[Episode]:
        episodes = self._deal(seeds, lambda batch, replica: replica.demonstrate(batch))
        return self._drops.checked(all_results(episodes), "recording the teacher")

    def traits(self, eval_set: str | None = None) -> EnvTraits:
        """Of the environment of an evaluation set, or else of training."""
        if eval_set not in self._traits:
            self._traits[eval_set] = self._fleet.on_one(lambda replica: replica.traits(eval_set))
        return self._traits[eval_set]

    def film(self, episode: Episode) -> bytes:
        return self._fleet.on_one(lambda replica: replica.film(episode))

    def close(self) -> None:
        self._fleet.close()

    def _take_room_back(self, trainer: AdapterSource) -> None:
        if self._has_made_room:
            trainer.release_memory()
            self._fleet.on_all(lambda replica: replica.resume_cache())
            self._has_made_room = False

    def _sync(self, trainer: AdapterSource, name: str) -> bool:
        """Returns whether every engine read the adapter back."""
        self._version = None
        version, shards = trainer.put_adapter(name)
        is_read_back = all(self._fleet.sync(lambda replica: replica.receive(version, shards)))
        self._version = name
        if not (is_read_back or self._has_told_of_plugin):
            self._has_told_of_plugin = True
            log.warning(
                "a server of yours lacks nibble's plugin, or cannot write to rollout.sglang.adapter_dir. Each sync "
                "proves that it was given the trainer's adapter, and agrees with the trainer within rollout.max_gap. "
                "It does not prove which tensors it computes with, so the version before could pass: "
                "docs/scaling.md says how to add the plugin"
            )
        return is_read_back

    def _is_bf16(self, trainer: AdapterSource) -> bool:
        """Whether either side computes in it."""
        if self._engines_in_bf16 is None:
            self._engines_in_bf16 = any(self._fleet.on_all(lambda replica: replica.computes_in_bf16()))
        return self._engines_in_bf16 or trainer.computes_in_bf16()

    def _wiring(self, trainer: AdapterSource) -> WiringCheck:
        return WiringCheck(
            self._fleet, trainer, self._settings, self._is_bf16(trainer), partial(self._room_for, trainer)
        )

    @contextmanager
    def _room_for(self, trainer: AdapterSource) -> Iterator[None]:
        self.make_room()
        yield
        self._take_room_back(trainer)

    def _start(self, seeds: Sequence[EpisodeSeeds], done: int) -> list[Future[Episode]]:
        """Every evaluation counts all steps as `done`, so that two of them differ only by the policy."""
        version, seeds = self._version, [replace(one, progress=(done, self._steps)) for one in seeds]
        return self._deal(seeds, lambda batch, replica: replica.play(batch, version), singly=self._is_continuous)

    def _deal(
        self,
        seeds: Sequence[EpisodeSeeds],
        play: Callable[[Sequence[EpisodeSeeds], Replica], list[Episode]],
        singly: bool = False,
    ) -> list[Future[Episode]]:
        """A batch is one episode, or a replica's unbroken share, which keeps a group's equal prompts together.

        Either way, all of an episode's turns go to one engine, which may have the earlier ones in its cache. A group is
        never split if its reward compares its episodes.
        """
        if not seeds:
            return []
        units = [[one] for one in seeds]
        if self.traits(seeds[0].eval_set if seeds[0].is_evaluation else None).scores_groups:
            units = [list(group) for _, group in itertools.groupby(seeds, lambda one: one.env)]
        size = 1 if singly else math.ceil(len(units) / self._settings.replicas)
        batches = [list(itertools.chain(*share)) for share in itertools.batched(units, size, strict=False)]
        started = self._fleet.start([partial(play, batch) for batch in batches])
        return [one for batch, whole in zip(batches, started, strict=True) for one in _each_of(whole, len(batch))]


def _each_of(batch: Future[list[Episode]], count: int) -> list[Future[Episode]]:
    episodes: list[Future[Episode]] = [Future() for _ in range(count)]

    def settle(ended: Future[list[Episode]]) -> None:
        for index, episode in enumerate(episodes):
            if error := ended.exception():
                episode.set_exception(error)
            else:
                episode.set_result(ended.result()[index])

    batch.add_done_callback(settle)
    return episodes
