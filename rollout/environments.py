"""Making the recipe's environment."""

import functools
import importlib.util
import sys
from pathlib import Path
from typing import Any

import gymnasium

from policy.errors import InputError
from rollout.settings import EnvSettings

TextEnv = gymnasium.Env[str, str]


def make_env(settings: EnvSettings, **extra: Any) -> TextEnv:
    try:
        return construct(settings, **extra)
    except InputError:
        raise
    except (gymnasium.error.Error, ImportError, OSError, SyntaxError, TypeError, ValueError) as error:
        raise InputError(f"cannot make the environment {settings.id}, so check env.id and env.args: {error}") from error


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
    sys.path.append(str(path.parent))  # It may import the files beside it.
    spec.loader.exec_module(module)
    found = getattr(module, name, None)
    if not (isinstance(found, type) and issubclass(found, gymnasium.Env)):
        raise InputError(f"{path} has no subclass of gymnasium.Env named {name}: correct env.id")
    return found
