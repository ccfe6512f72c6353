"""What a GPU holds when a trainer rank and engines take turns on it."""

from dataclasses import dataclass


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
    """The engines have given back what they can."""
    playing: Phase
    """The trainer has given back the memory of its passes, and may sync or save."""

    @property
    def peak_bytes(self) -> int:
        return max(self.stepping.total_bytes, self.playing.total_bytes)
