"""What an engine must do. It sees token ids, never text."""

from collections.abc import Buffer, Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from nibble.core.errors import CheckFailed
from nibble.core.messages import Ids, Sample

LARGEST_SUPPORT = 4096
"""SGLang returns no larger one."""
CACHE_GB = 4.0
_GRACE_PASSES = 8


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
    max_tokens: int | None = None
    """In place of the sampling's."""


@dataclass(frozen=True)
class Sampling:
    temperature: float
    """0 takes the likeliest token."""
    max_tokens: int
    stop_ids: frozenset[int]
    top_p: float = 1.0
    top_k: int | None = None
    """A token is kept if it is among the `top_k` likeliest, and those before it have no more than `top_p` in all."""

    @property
    def most_kept(self) -> int | None:
        """How many tokens a support can have. None if the whole distribution is sampled, or only its peak."""
        return (self.top_k or LARGEST_SUPPORT) if self.temperature and (self.top_k or self.top_p < 1) else None


@dataclass(frozen=True)
class Reply:
    ids: Ids
    """Including the stop token, if there was one."""
    logprobs: tuple[float, ...]
    """At the sampling temperature, or at 1 if that is 0. They are normalized over `supports`, if there are any."""
    truncated: bool
    """It reached `max_tokens` without a stop token."""
    routes: bytes = b""
    """As a sample's: from the request's `routes_from`, through prompt and reply, up to the last token but one."""
    supports: tuple[bytes, ...] = ()
    """As a sample's, for each of `ids`."""


Generate = Callable[[Sequence[Request]], list[Reply]]
"""An engine's `generate`, with its sampling and its adapter chosen."""
Pause = Callable[[int, int], bool]
"""Whether `advance` should return, given how many of its replies have ended, and how many passes it has made."""


@dataclass(frozen=True, eq=False)
class Pausable:
    """A `Generate` that need not wait for its slowest reply."""

    advance: Callable[..., Sequence[Reply | None]]
    """An engine's, with its sampling and its adapter chosen."""

    def __call__(self, requests: Sequence[Request]) -> list[Reply]:
        return list(filter(None, self.advance(requests, pause=lambda ended, passes: False)))


def until_paused(generate: Generate, requests: Sequence[Request], pause: Pause) -> Sequence[Reply | None]:
    return generate.advance(requests, pause=pause) if isinstance(generate, Pausable) else generate(requests)


def without_stragglers(count: int) -> Pause:
    """Leaves behind those of `count` replies that take over twice as long as half of them.

    To return sooner would have the caller wait for its environments more often, for fewer episodes each time.
    """
    half_way: list[int] = []

    def pause(ended: int, passes: int) -> bool:
        if not half_way and 2 * ended >= count:
            half_way.append(passes)
        return any(passes >= max(2 * first, first + _GRACE_PASSES) for first in half_way)

    return pause


class Engine(Protocol):
    """A model that samples and scores, with the adapter versions that it has loaded.

    `adapter` names one of those, or is None for the base alone. Any other name is an error.
    """

    is_bf16: bool
    config: Any
    """The base's, from transformers."""
    reads_back: bool
    """Whether `load_adapter` has seen the tensors that the model computes with, and not only handed them over."""

    def generate(self, requests: Sequence[Request], sampling: Sampling, adapter: str | None) -> list[Reply]:
        """A reply depends on its request, and on no other in the batch."""

    def advance(
        self, requests: Sequence[Request], sampling: Sampling, adapter: str | None, pause: Pause
    ) -> Sequence[Reply | None]:
        """As `generate`, but it may pause. A request with no reply yet stays in the batch: ask for it again."""

    def forget(self) -> None:
        """No later reply depends on earlier requests, even by rounding, if its kind can promise that."""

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

    def abort(self) -> None:
        """If its kind batches continuously, every `generate` in progress raises `Aborted`."""

    def release_cache(self) -> None:
        """Leave the KV cache's memory to a trainer on the same GPUs, until `resume_cache`."""

    def resume_cache(self) -> None: ...

    def close(self) -> None: ...
