"""Finding a function of the user's, as `path/to/file.py:function` or `module:function`."""

import functools
import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from nibble.core.errors import InputError
from nibble.core.user.callers import InProcess


@dataclass(frozen=True)
class UserFunction:
    call: Callable[..., Any]
    name: str
    module: str
    title: str
    """For messages: what it is, and where it is defined."""

    @property
    def is_async(self) -> bool:
        """A plain wrapper around an async function is not, as it may run a loop of its own."""
        return any(map(inspect.iscoroutinefunction, (self.call, type(self.call).__call__)))

    def run(self, /, *arguments: Any, **keywords: Any) -> Any:
        """As a plain function. Such a wrapper may also hand on what is still to be awaited."""
        result = self.call(*arguments, **keywords)
        return InProcess().call_async(lambda: result) if inspect.isawaitable(result) else result


def find_function(name: Any, role: str) -> UserFunction:
    """`role` is for messages, as "reward function". Functions of one file share one run of it."""
    source, _, attribute = name.rpartition(":") if isinstance(name, str) else ("", "", "")
    if not (source and attribute.isidentifier()):
        raise InputError(f"the {role} is {name!r}: write path/to/file.py:function, or module:function")
    path = Path(source).expanduser().absolute() if source.endswith(".py") else None
    if path and not path.is_file():
        raise InputError(f"the {role} names {path}, which is not a file: correct the path")
    try:
        with redirect_stdout(sys.stderr):  # A command's stdout is for its results.
            module = _run_file(path, path.stat().st_mtime_ns) if path else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        raise InputError(_import_failure(source, error, role)) from error
    if not callable(function := getattr(module, attribute, None)):
        raise InputError(f"{source} has no function named {attribute}: correct the {role}'s name")
    code = getattr(inspect.unwrap(function), "__code__", None)
    where = f"{code.co_name} ({code.co_filename}, line {code.co_firstlineno})" if code else name
    return UserFunction(function, attribute, module.__name__, f"the {role} {where}")


def located_function(name: Any, locate: Callable[[str], str]) -> Any:
    """With its file, if it names one, passed through `locate`."""
    if not (isinstance(name, str) and ".py:" in name):
        return name
    file, _, attribute = name.rpartition(":")
    return f"{locate(file)}:{attribute}"


@functools.cache
def _run_file(path: Path, changed_at: int) -> ModuleType:
    """`changed_at` lets a notebook try again with a mended file."""
    spec = importlib.util.spec_from_file_location(f"nibble_user_{path.stem}", path)
    assert spec and spec.loader  # There are both for any name that ends in .py.
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))  # As for a script: the files beside it come before installed ones.
    spec.loader.exec_module(module)
    return module


def _import_failure(source: str, error: BaseException, role: str) -> str:
    if isinstance(error, SyntaxError) and error.filename:
        return f"{error.filename}, line {error.lineno}: {error.msg}: mend the {role}'s code"
    cause = f"{type(error).__name__}: {error}"
    frames = traceback.extract_tb(error.__traceback__)
    if own := next((frame for frame in frames if frame.name == "<module>"), None):
        return f"{own.filename}, line {own.lineno}: importing it raised {cause}: mend the {role}'s code"
    return f"cannot import the {role}'s {source} ({cause}): install the module, or name a .py file that you may read"
