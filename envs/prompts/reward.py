"""The user's reward function: finding it, calling it with a row's fields, and reading its result."""

import copy
import functools
import importlib
import importlib.util
import inspect
import numbers
import reprlib
import sys
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from policy.errors import InputError
from policy.jsonl import BadRow


class Reward:
    """It gets the reply, and then by keyword the fields that it names, or all of them if it takes `**fields`."""

    def __init__(self, name: str) -> None:
        """`name` is `path/to/file.py:function` or `module:function`."""
        self._function = _find(name)
        code = getattr(inspect.unwrap(self._function), "__code__", None)
        self._title = f"the reward function {name}"
        if code:
            self._title = f"the reward function {code.co_name} ({code.co_filename}, line {code.co_firstlineno})"
        if inspect.iscoroutinefunction(self._function):
            raise InputError(f"{self._title} is async: make it a plain function, as episodes already run in threads")
        try:
            self._signature = inspect.signature(self._function)
            self._signature.bind_partial("")
        except (TypeError, ValueError):
            raise InputError(f"{self._title} cannot take the reply: make that its first parameter") from None
        self._takes_all = any(each.kind is each.VAR_KEYWORD for each in self._signature.parameters.values())

    def check_row(self, row: Mapping[str, Any]) -> None:
        try:
            self._signature.bind("", **self._fields(row))
        except TypeError as error:
            raise BadRow(
                f"{self._title} cannot be called with it ({error}): after the reply, name each parameter as a field "
                f"of the row, which has {reprlib.repr(list(row))}"
            ) from None

    def __call__(self, reply: str, row: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
        """The reward, and the other numbers. Whoever plays the episode deals with one that is not finite."""
        try:
            result = self._function(reply, **copy.deepcopy(self._fields(row)))  # All episodes share the row.
        except Exception as error:
            error.add_note(f"The prompt was {row['prompt']!r:.200}, and the reply {reply!r:.200}.")
            raise
        others = dict(result) if isinstance(result, Mapping) else {"reward": result}
        if "reward" not in others or not all(isinstance(value, numbers.Real | np.bool_) for value in others.values()):
            raise InputError(
                f"{self._title} returned {result!r:.200} for the reply {reply!r:.80}: "
                'return a number, or a dict of numbers with "reward" among them'
            )
        reward = others.pop("reward")
        return float(reward) if isinstance(reward, bool | np.bool_) else reward, others

    def _fields(self, row: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in row.items() if self._takes_all or name in self._signature.parameters}


def _find(name: str) -> Callable[..., Any]:
    source, _, attribute = name.rpartition(":")
    if not (source and attribute.isidentifier()):
        raise InputError(f"the reward is {name!r}: write path/to/file.py:function, or module:function")
    path = Path(source).expanduser().absolute() if source.endswith(".py") else None
    if path and not path.is_file():
        raise InputError(f"the reward names {path}, which is not a file: correct the path")
    try:
        module = _run_file(path, path.stat().st_mtime_ns) if path else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        raise InputError(_import_failure(source, error)) from error
    if not callable(function := getattr(module, attribute, None)):
        raise InputError(f"{source} has no function named {attribute}: correct the reward's name")
    return function


@functools.cache
def _run_file(path: Path, changed_at: int) -> ModuleType:
    """`changed_at` lets a notebook try again with a mended file."""
    spec = importlib.util.spec_from_file_location(f"nibble_reward_{path.stem}", path)
    assert spec and spec.loader  # There are both for any name that ends in .py.
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # It may import the files beside it.
    spec.loader.exec_module(module)
    return module


def _import_failure(source: str, error: BaseException) -> str:
    if isinstance(error, SyntaxError) and error.filename:
        return f"{error.filename}, line {error.lineno}: {error.msg}: mend the reward function's code"
    cause = f"{type(error).__name__}: {error}"
    frames = traceback.extract_tb(error.__traceback__)
    if own := next((frame for frame in frames if frame.name == "<module>"), None):
        return f"{own.filename}, line {own.lineno}: importing it raised {cause}: mend the reward function's code"
    return f"cannot import the reward's {source} ({cause}): install the module, or name a .py file that you may read"
