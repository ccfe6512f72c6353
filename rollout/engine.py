"""What an engine must do. It sees token ids, never text."""

from collections.abc import Buffer, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from policy.errors import CheckFailed
from policy.messages import Ids, Sample


class EngineDown(CheckFailed):
    """It died or hung. Unlike an engine that is wrong, it may be started again."""


class Aborted(Exception):
    """The episode is no longer wanted. Nothing of it is kept."""


@dataclass(frozen=True)
class Request:
    prompt: Ids
    seed: int
    routes_from: int | None = None
    """The first token whose experts are wanted. None asks for none."""


@dataclass(frozen=True)
class Sampling:
    temperature: float
    max_tokens: int
    stop_ids: frozenset[int]


@dataclass(frozen=True)
class Reply:
    ids: Ids
    """Including the stop token, if there was one."""
    logprobs: tuple[float, ...]
    """At the sampling temperature."""
    truncated: bool
    """It reached `max_tokens` without a stop token."""
    routes: bytes = b""
    """As a sample's: from the request's `routes_from`, through prompt and reply, up to the last token but one."""


class Engine(Protocol):
    """`adapter` names a loaded version, or is None for the base alone. Any other name is an error."""

    is_bf16: bool
    config: Any
    """The base's, from transformers."""
    reads_back: bool
    """Whether `load_adapter` has seen the tensors that the model computes with, and not only handed them over."""

    def generate(self, requests: Sequence[Request], sampling: Sampling, adapter: str | None) -> list[Reply]:
        """A reply depends on its request, and on no other in the batch."""

    def score(self, ids: Ids, adapter: str | None, start: int = 1) -> list[float]:
        """The log-probability of every token from `start` on, at temperature 1."""

    def reread(self, sample: Sample, adapter: str | None) -> Sample:
        """With the scores of one pass over all its tokens, and if it has routes, those of that pass."""

    def load_adapter(self, name: str, shards: Iterable[Buffer]) -> str:
        """Returns the checksum of what the engine now holds."""

    def load_stored(self, folder: Path) -> None:
        """Load an adapter folder, as the version that its path names."""

    def keep_only(self, name: str) -> None:
        """Drop every other version."""

    def close(self) -> None: ...
