"""What tells one replica's server from another's."""

import secrets
from dataclasses import dataclass, field
from pathlib import Path

from nibble.rollout.engines.sglang.client import Keys


@dataclass(frozen=True)
class ServerSetup:
    """The part of a server's setup that comes from the run, and not from the recipe."""

    index: int = 0
    log: Path | None = None
    """For a server that is launched. None is a temporary file."""
    cache_tokens: int | None = None
    """The size of its KV cache, where the plan fixes it."""
    run_id: str = field(default_factory=lambda: secrets.token_hex(4))
    keys: Keys = field(default_factory=Keys.from_environment)
    """For a server that the user runs."""
