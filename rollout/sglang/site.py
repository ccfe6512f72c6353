"""What tells one replica's server from another's."""

from dataclasses import dataclass, field
from pathlib import Path

from rollout.sglang.client import Keys


@dataclass(frozen=True)
class Site:
    index: int = 0
    log: Path | None = None
    """For a server that is launched. None is a temporary file."""
    cache_tokens: int | None = None
    """The size of its KV cache, where the plan fixes it."""
    keys: Keys = field(default_factory=Keys.from_environment)
    """For a server that the user runs."""
