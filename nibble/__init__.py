"""nibble's public Python names. Importing it also registers its environments with Gymnasium."""

from nibble import _shadowing  # noqa: F401

# isort: split
import envs as _envs  # noqa: F401
from policy.errors import CheckFailed, Collapsed, InputError
from rl.api import load, train

__all__ = ["CheckFailed", "Collapsed", "InputError", "load", "train"]
