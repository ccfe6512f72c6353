"""The values that pass between the trainer and the engines. Importing them loads no torch."""

from dataclasses import dataclass

Ids = tuple[int, ...]


@dataclass(frozen=True)
class Sample:
    """One sequence to learn from."""

    ids: Ids
    targets: tuple[int, ...]
    """The positions in `ids` whose tokens carry a loss: rising, and never 0."""
    engine_logprobs: tuple[float, ...] = ()
    """For DAPO: each target's log-probability when it was sampled."""
    advantage: float = 0.0
    routes: bytes = b""
    """For routing replay, the experts that the engine chose: uint16 `[len(ids) - 1, layers with experts, top_k]`."""


@dataclass(frozen=True)
class AdapterVersion:
    """All that an engine needs, beside the weights, to prove that it holds the trainer's adapter."""

    name: str
    checksum: str
