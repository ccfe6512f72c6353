"""nibble's public Python names. Importing it also registers its environments with Gymnasium."""

from typing import TYPE_CHECKING, Any

from nibble import envs  # noqa: F401
from nibble.core.errors import CheckFailed, Collapsed, InputError

if TYPE_CHECKING:
    from nibble.rl.commands.api import TrainResult, evaluate, load, train

__all__ = ["CheckFailed", "Collapsed", "InputError", "TrainResult", "evaluate", "load", "train"]


def __getattr__(name: str) -> Any:
    """Every actor and worker imports this package, and none of them needs the commands."""
    if name not in __all__:
        raise AttributeError(f"module 'nibble' has no attribute {name!r}")
    from nibble.rl.commands import api

    return getattr(api, name)
