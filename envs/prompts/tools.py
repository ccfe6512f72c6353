"""The user's tools: plain functions, which run in worker processes."""

import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from nibble.core.errors import InputError
from nibble.core.turns import Message, Tool, tool_result
from nibble.core.user.callers import Caller
from nibble.core.user.functions import UserFunction, find_function, located_function
from nibble.core.user.tools import schema_of

_have_raised: set[str] = set()

log = logging.getLogger("nibble")


@dataclass(frozen=True)
class Tools:
    names: tuple[str, ...]
    working_folder: str
    """It keeps apart the files that one relative path can mean."""

    def load(self) -> str:
        """Returns the name of the first one's module."""
        return next((function.module for function in _functions(self).values()), "")

    def describe(self) -> list[tuple[Tool, bool]]:
        """Each one's schema, and whether it is async."""
        return [(schema_of(function.call, name), function.is_async) for name, function in _functions(self).items()]

    def schemas(self, caller: Caller) -> list[Tool]:
        return [schema for schema, _ in _described(self, caller)]

    def answer(self, call: dict[str, Any], caller: Caller) -> tuple[Message, bool]:
        """The result, and whether the tool raised. The call fits its tool's schema."""
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        if any(is_async and schema["function"]["name"] == name for schema, is_async in _described(self, caller)):
            text, has_raised = caller.call_async(partial(self._run_async, name, arguments))
        else:
            text, has_raised = caller.call(partial(self._run, name, arguments))
        text = text.encode(errors="replace").decode()
        if has_raised and name not in _have_raised:  # The fault may be the tool's, which no call could get past.
            _have_raised.add(name)
            log.warning(f"the tool {name} raised, and the model was told {text!r}. env/tool_errors counts such calls")
        return tool_result(text, name, call.get("id", "")), has_raised

    def _run(self, name: str, arguments: dict[str, Any]) -> tuple[str, bool]:
        try:
            return str(_functions(self)[name].run(**arguments)), False
        except Exception as error:
            return _as_result(error), True

    async def _run_async(self, name: str, arguments: dict[str, Any]) -> tuple[str, bool]:
        try:
            return str(await _functions(self)[name].call(**arguments)), False
        except Exception as error:
            return _as_result(error), True


def tool_names(given: Any) -> tuple[str, ...]:
    names = [given] if isinstance(given, str) else given or []
    if not (isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)):
        raise InputError(f"the tools are {given!r:.200}: write a list of path/to/file.py:function, or module:function")
    return tuple(names)


def located(given: Any, locate: Callable[[str], str]) -> list[str]:
    return [located_function(name, locate) for name in tool_names(given)]


@functools.cache
def _functions(tools: Tools) -> dict[str, UserFunction]:
    functions: dict[str, UserFunction] = {}
    for function in (find_function(name, "tool") for name in tools.names):
        if functions.setdefault(function.name, function) is not function:
            raise InputError(f"two tools are named {function.name}: rename or remove one")
    return functions


@functools.lru_cache(maxsize=16)
def _described(tools: Tools, caller: Caller) -> list[tuple[Tool, bool]]:
    return caller.call(tools.describe) if tools.names else []


def _as_result(error: Exception) -> str:
    """The model is told, and may do better."""
    if isinstance(error, InputError):
        raise error
    return f"Error: {type(error).__name__}: {error}"
