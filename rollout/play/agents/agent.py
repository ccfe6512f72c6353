"""The user's agent: finding it, and calling it in a worker process."""

import functools
import inspect
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from nibble.core.errors import InputError
from nibble.core.transcripts import Score, read_score
from nibble.core.user.functions import UserFunction, find_function

_LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Agent:
    name: str
    working_folder: str
    """It keeps apart the files that one relative path can mean."""

    def load(self) -> str:
        """Returns the name of its module."""
        for variable in ("no_proxy", "NO_PROXY"):  # A proxy would get the episode's key, and could not reach us.
            listed = os.environ.get(variable) or os.environ.get(variable.swapcase(), "")
            if listed != "*" and _LOOPBACK not in listed.split(","):
                os.environ[variable] = ",".join(filter(None, (listed, _LOOPBACK)))
        return _found(self).module

    def check(self, extras: Mapping[str, Any]) -> None:
        function = _found(self)
        try:
            inspect.signature(function.call).bind("task", "base_url", "api_key", **extras)
        except TypeError as error:
            raise InputError(
                f"{function.title} cannot be called ({error}): give it the parameters task, base_url and api_key, "
                "and then one for each of env.args but data"
            ) from None

    def is_async(self) -> bool:
        return _found(self).is_async

    def solve(self, *arguments: Any, **extras: Any) -> Score:
        return read_score(_found(self).run(*arguments, **extras), _found(self).title)

    async def solve_async(self, *arguments: Any, **extras: Any) -> Score:
        return read_score(await _found(self).call(*arguments, **extras), _found(self).title)


@functools.cache
def _found(agent: Agent) -> UserFunction:
    return find_function(agent.name, "agent")
