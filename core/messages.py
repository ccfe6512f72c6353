"""The values that pass between packages. Importing them loads no torch."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from nibble.core.errors import CheckFailed
from nibble.core.turns import Message, Tool

Ids = tuple[int, ...]


@dataclass(frozen=True)
class Sample:
    """One sequence to learn from."""

    ids: Ids
    targets: tuple[int, ...]
    """The positions in `ids` whose tokens carry a loss: rising, and never 0."""
    engine_logprobs: tuple[float, ...] = ()
    """For DAPO: each target's log-probability when it was sampled."""
    advantage: float | tuple[float, ...] = 0.0
    """One for all targets, or each one's own."""
    routes: bytes = b""
    """For routing replay, the experts that the engine chose: uint16 `[len(ids) - 1, layers with experts, top_k]`."""
    supports: tuple[bytes, ...] = ()
    """Under top-p or top-k, for each target, the ids that the engine chose among: int32."""
    episode: int | None = None
    """A number that the samples of one episode share. With None, it is an episode of its own."""
    teacher_logprobs: tuple[float, ...] = ()
    """For distillation: each target's log-probability under the teacher."""


def by_episode(samples: Sequence[Sample]) -> list[list[int]]:
    """The places of each episode's samples."""
    places: dict[tuple[int | None, int], list[int]] = {}
    for place, sample in enumerate(samples):
        places.setdefault((sample.episode, place if sample.episode is None else 0), []).append(place)
    return list(places.values())


def check_routed_alike(samples: Sequence[Sample]) -> None:
    if 0 < (carrying := sum(bool(sample.routes) for sample in samples)) < len(samples):
        raise CheckFailed(
            f"routing replay needs routes in all {len(samples)} samples or in none, but {carrying} have them"
        )


@dataclass(frozen=True)
class AdapterVersion:
    """All that an engine needs, beside the weights, to prove that it holds the trainer's adapter."""

    name: str
    checksum: str


@dataclass(frozen=True)
class Tasks:
    """All that an environment can open an episode with."""

    source: str
    """Where they come from, as a file's name."""
    count: int
    prompt: Callable[[int], list[Message]]
    """Of a task, by its index: its own system turn, if it has one, and the turns that the model first sees."""
    where: Callable[[int], str]
    """Of a task, for messages, as a file and a line."""
    tools: Sequence[Tool] = ()

    def prompts(self) -> Iterator[list[Message]]:
        return map(self.prompt, range(self.count))
