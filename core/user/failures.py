"""How a call to users' code can fail."""

import traceback
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Literal

from nibble.core.errors import InputError


@dataclass(frozen=True)
class Failure:
    """How the environment misbehaved."""

    kind: Literal["raised", "hung", "non_finite_reward"]
    cause: str
    """One line."""
    traceback: str = ""
    is_collateral: bool = False
    """Whether something else had ended the process that the episode's environment lived in."""

    def __str__(self) -> str:
        return f"{self.cause}\n{self.traceback}".rstrip()


class CallFailed(Exception):
    """Carries a `Failure` to whoever plays the episode."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure)
        self.failure = failure


def guarded[Result](call: Callable[[], Result]) -> Result:
    """Whatever `call` raises becomes a `CallFailed`, except for an `InputError`, which stops the run."""
    try:
        return call()
    except BaseException as error:  # Users' code may call sys.exit, or raise a timeout that is no `Exception`.
        raise _sendable(error) from None


async def guarded_async[Result](call: Callable[[], Awaitable[Result]]) -> Result:
    try:
        return await call()
    except BaseException as error:
        raise _sendable(error) from None


def _sendable(error: BaseException) -> InputError | CallFailed:
    if isinstance(error, InputError):
        return InputError(str(error))  # A user's subclass could not be sent to another process.
    if isinstance(error, CallFailed):
        return error
    own = traceback.TracebackException(type(error), error, error.__traceback__ and error.__traceback__.tb_next)
    cause = next(own.format_exception_only()).strip().partition("\n")[0]
    return CallFailed(Failure("raised", f"it raised {cause:.200}", "".join(own.format()).rstrip()))
