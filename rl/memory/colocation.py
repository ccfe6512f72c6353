"""What a GPU holds when a trainer rank and SGLang take turns on it."""

from dataclasses import dataclass

PROBE_TOKENS = 96
"""The longest pass that the trainer makes while the engine has its cache: the check of a sync."""


@dataclass(frozen=True)
class Phase:
    trainer_bytes: int
    engine_bytes: int

    @property
    def total_bytes(self) -> int:
        return self.trainer_bytes + self.engine_bytes


@dataclass(frozen=True)
class Colocation:
    stepping: Phase
    """The engine has given back its KV cache. It keeps its weights, its graphs, and the memory of its last pass."""
    playing: Phase
    """The trainer has given back the memory of its passes, and may sync or save."""

    @property
    def peak_bytes(self) -> int:
        return max(self.stepping.total_bytes, self.playing.total_bytes)
