"""Replacing a name in a library, and failing if an upgrade has moved it or changed what it is called with."""

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any


def replace(owner: Any, name: str, function: Callable[..., Any]) -> None:
    """`function` must accept the original's arguments."""
    original = _original(owner, name)
    parameters = inspect.signature(original).parameters.values()
    positional = [p for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    keywords = {p.name: p for p in parameters if p.kind is p.KEYWORD_ONLY}
    own, takes_anything = inspect.signature(function), any(p.kind is p.VAR_POSITIONAL for p in parameters)
    try:
        (own.bind_partial if takes_anything else own.bind)(*positional, **keywords)
    except TypeError as error:
        raise TypeError(f"{owner.__name__}.{name} now takes {[p.name for p in parameters]}") from error
    is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)
    setattr(owner, name, staticmethod(function) if is_static else function)


def wrap(owner: Any, name: str, function: Callable[..., Any]) -> None:
    """`function` gets the original, and then the arguments of the call."""
    original = _original(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return function(original, *args, **kwargs)

    setattr(owner, name, wrapped)


def declare(*operators: str) -> None:
    """Compiled operators that a module looks up when it is imported. None can run."""
    import torch

    for name in operators:
        torch.library.define(f"sgl_kernel::{name}", "() -> ()")


def take_general_paths(module: str) -> Any:
    """Imports it, and has it pass over its branches for a CPU, which call compiled kernels."""
    imported: Any = importlib.import_module(module)
    _original(imported, "_is_cpu")
    imported._is_cpu = False
    return imported


def _original(owner: Any, name: str) -> Any:
    if not hasattr(owner, name):
        raise AttributeError(f"{owner.__name__}.{name} is gone")
    return getattr(owner, name)
