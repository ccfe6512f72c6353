"""What the fleet needs of a rollout worker and of a trainer, wherever each runs."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Protocol

from nibble.core.messages import AdapterVersion, Ids, Sample
from nibble.policy.settings import Target
from nibble.rollout.fleet.probes import Probe, ProbePrompts
from nibble.rollout.play.episodes import Episode, EpisodeSeeds
from nibble.rollout.play.plain_env import EnvTraits

Shards = Iterable[Any]
"""An adapter's bytes, a layer at a time. Between actors, they are references to those."""


class Worker(Protocol):
    """An engine, and the environments that it plays."""

    def receive(self, version: AdapterVersion, shards: Shards) -> bool:
        """Load an adapter, once the last one's episodes have ended. Returns whether the engine read it back."""

    def load_stored(self, folder: Path) -> None:
        """Load an adapter folder for evaluation, where there is no trainer to compare with."""

    def play(self, seeds: Sequence[EpisodeSeeds], adapter: str | None) -> list[Episode]:
        """An episode for each of `seeds`, all taking their turns together."""

    def abort(self) -> None:
        """Every `play` in progress raises `Aborted`."""

    def demonstrate(self, seeds: Sequence[EpisodeSeeds]) -> list[Episode]:
        """Episodes of the environment's teacher."""

    def traits(self, eval_set: str | None = None) -> EnvTraits:
        """The traits of the environment that is evaluated under that name, or else of training's."""

    def film(self, episode: Episode) -> bytes:
        """A video of an evaluation's episode."""

    def probe_prompts(self) -> ProbePrompts: ...

    def probe(self, prompts: Sequence[Ids], seed: int, adapter: str | None) -> Probe: ...

    def computes_in_bf16(self) -> bool: ...

    def release_cache(self) -> None: ...

    def resume_cache(self) -> None: ...

    def close(self) -> None:
        """Ends every call in progress, too."""


class Handle(Protocol):
    """On something with an engine, which has been told to start. A fleet needs no more of it."""

    name: str

    def wait_until_started(self) -> None: ...

    def abort(self) -> None: ...

    def close(self) -> None: ...


class Replica(Worker, Handle, Protocol):
    """A handle on a worker."""


class TeacherReplica(Handle, Protocol):
    """A handle on a `TeacherWorker`."""

    def score(self, samples: Sequence[Sample]) -> list[list[float]]:
        """Each target's log-probability, at temperature 1 and among all tokens."""


class AdapterSource(Protocol):
    """The trainer, as the fleet sees it: it has the adapter, and its scores are what the engines' must match."""

    def put_adapter(self, name: str) -> tuple[AdapterVersion, Shards]:
        """The arguments of `Worker.receive`. The shards can be read any number of times."""

    def load_canary(self, targets: tuple[Target, ...], projection: str | None = None, size: float = 1.0) -> None:
        """Replace the adapter with a random one on these targets alone."""

    def projections(self) -> list[tuple[Target | None, str]]:
        """Each kind of projection that has a LoRA."""

    def scaled_logprobs(self, samples: Sequence[Sample], scale: float) -> list[float]:
        """Every target's log-probability, with the adapter's effect multiplied by `scale`."""

    def computes_in_bf16(self) -> bool: ...

    def release_memory(self) -> None: ...
