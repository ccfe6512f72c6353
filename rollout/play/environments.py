"""Making the recipe's environment."""

import functools
import importlib
import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gymnasium

from nibble.core.errors import InputError
from nibble.rollout.settings import EnvSettings

TextEnv = gymnasium.Env[str, str]


def is_built_in(env_id: str) -> bool:
    """Gymnasium also takes an id with a module before it."""
    return env_id.rpartition(":")[2].startswith("nibble/")


def load_code(env_id: str) -> str:
    """Import what defines the environment. Returns the name of that module."""
    source, _, name = env_id.rpartition(":")
    with _explained(env_id):
        if source.endswith(".py"):
            return _load_class(Path(source).absolute(), name).__module__
        return source and importlib.import_module(source).__name__


def make_env(settings: EnvSettings, **extra: Any) -> TextEnv:
    with _explained(settings.id):
        return construct(settings, **extra)


@contextmanager
def _explained(env_id: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (gymnasium.error.Error, ImportError, OSError, SyntaxError, TypeError, ValueError) as error:
        raise InputError(f"cannot make the environment {env_id}, so check env.id and env.args: {error}") from error


def construct(settings: EnvSettings, **extra: Any) -> TextEnv:
    """`make_env`, with the constructor's errors left as they are."""
    path, _, class_name = settings.id.rpartition(":")
    if path.endswith(".py"):
        return _load_class(Path(path).absolute(), class_name)(**settings.args | extra)
    return gymnasium.make(settings.id, disable_env_checker=True, **settings.args | extra)


@functools.cache
def _load_class(path: Path, name: str) -> Any:
    spec = importlib.util.spec_from_file_location(f"nibble_env_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise InputError(f"env.id names {path}, which is not a file: correct the path")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))  # As for a script: the files beside it come before installed ones.
    spec.loader.exec_module(module)
    found = getattr(module, name, None)
    if not (isinstance(found, type) and issubclass(found, gymnasium.Env)):
        raise InputError(f"{path} has no subclass of gymnasium.Env named {name}: correct env.id")
    return found
