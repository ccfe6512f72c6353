"""An instance of the environment, whose results are checked and made into plain values that any process can read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nibble.core.errors import InputError
from nibble.core.scalars import as_number, numbers_and_labels, plain_values
from nibble.core.transcripts import Score, Transcript
from nibble.core.turns import SURROGATE, BadMessage, Message, Tool, assistant, read_message, read_messages, read_tools
from nibble.core.user.failures import Failure
from nibble.core.user.tools import schema_of
from nibble.rollout.play.environments import TextEnv

_SYSTEM, _DEFAULT_FPS = "system_prompt", 10

Action = str | Message | Transcript


@dataclass(frozen=True)
class EnvTraits:
    """What an environment offers beyond `reset` and `step`."""

    has_teacher: bool = False
    can_film: bool = False
    fps: float = _DEFAULT_FPS
    task_count: int | None = None
    """Set if the seed's remainder picks one of this many tasks."""
    reads_transcripts: bool = False
    """Whether its action is the whole episode so far, and its reward comes afterwards, from `score_transcripts`."""
    max_turns: int | None = None
    """The most replies that such an environment allows."""
    scores_groups: bool = False
    """Whether that reward must see all the episodes of a group at once."""


@dataclass(frozen=True)
class ResetResult:
    observation: str | list[Message]
    system: str | None
    tools: Sequence[Tool] = ()
    task: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class StepResult:
    observation: str | list[Message]
    reward: float
    stop_reason: str
    """Empty while the episode goes on."""
    numbers: dict[str, float]
    labels: dict[str, str]


class PlainEnv:
    """Wraps an environment, so that its results are checked and can be sent between processes."""

    def __init__(self, env: TextEnv, is_built_in: bool = False) -> None:
        """A user's wrapper or subclass of a built-in one is played through its own `step`, and paid by it."""
        self._env: Any = env
        self._reads_transcripts = is_built_in and hasattr(env.unwrapped, "score_transcripts")

    def traits(self) -> EnvTraits:
        env, metadata = self._env.unwrapped, self._env.metadata
        can_film, fps = "rgb_array" in metadata.get("render_modes", ()), metadata.get("render_fps") or _DEFAULT_FPS
        count = getattr(env, "task_count", None)
        basics = callable(getattr(env, "teacher", None)), can_film, float(fps), count if type(count) is int else None
        if self._reads_transcripts:
            return EnvTraits(*basics, True, env.max_turns, env.scores_groups())
        return EnvTraits(*basics)

    def reset(self, seed: int) -> ResetResult:
        observation, info = _checked(self._env.reset(seed=seed), "reset", "observation", "info")
        if not isinstance(system := info.get(_SYSTEM), str | None):
            raise InputError(f"the environment's {_SYSTEM} is a {type(system).__name__}: give it as text")
        if isinstance(tools := info.get("tools"), list | tuple):
            tools = [schema_of(tool) if callable(tool) else tool for tool in tools]
        task = self._env.unwrapped.task.row if self._reads_transcripts else {}
        return ResetResult(_observed(observation), system and str(system), _read(read_tools, tools, "tools"), task)

    def step(self, action: Action) -> StepResult:
        parts = "observation", "reward", "terminated", "truncated", "info"
        observation, given, terminated, truncated, info = _checked(self._env.step(action), "step", *parts)
        if (reward := as_number(given)) is None:
            raise InputError(f"the environment's reward for {action!r} is {given!r}: return a finite number")
        stop_reason = "terminated" if terminated else "truncated" if truncated else ""
        values = numbers_and_labels({name: value for name, value in plain_values(info).items() if name != _SYSTEM})
        return StepResult("" if stop_reason else _observed(observation), float(reward), stop_reason, *values)

    def score(self, seed: int, transcripts: Sequence[Transcript], progress: tuple[int, int]) -> list[Score | Failure]:
        return self._env.unwrapped.score_transcripts(seed, transcripts, progress)

    def teacher(self) -> Message:
        if isinstance(action := self._env.unwrapped.teacher(), dict):
            return _read(read_message, action | {"role": "assistant"}, "teacher()")
        if not isinstance(action, str):
            raise InputError(f"the environment's teacher() returned {action!r}: return the action as text")
        return assistant(str(action))

    def render(self) -> np.ndarray:
        return np.asarray(self._env.render())

    def close(self) -> None:
        self._env.close()


def _checked(result: Any, method: str, *parts: str) -> tuple[Any, ...]:
    if not (isinstance(result, tuple) and len(result) == len(parts) and isinstance(result[-1], dict)):
        raise InputError(
            f"the environment's {method}() returned {result!r:.80}: return ({', '.join(parts)}), with a dict for info"
        )
    return result


def _observed(observation: Any) -> str | list[Message]:
    if isinstance(observation, list):
        return _read(read_messages, _whole(observation), "observation")
    if not isinstance(observation, str):
        raise InputError(
            f"the environment gave a {type(observation).__name__}: observations must be text, or a list of messages"
        )
    return _whole(str(observation))


def _whole(value: Any) -> Any:
    """No tokenizer takes half a character. An environment gets one by reading `"\\ud83d"` in a reply as JSON."""
    if isinstance(value, dict):
        return {name: _whole(item) for name, item in value.items()}
    if isinstance(value, list):
        return [*map(_whole, value)]
    return SURROGATE.sub("\ufffd", value) if isinstance(value, str) else value


def _read[Result](read: Callable[[Any], Result], given: Any, what: str) -> Result:
    try:
        return read(given)
    except BadMessage as error:
        raise InputError(f"in the environment's {what}, {error}") from None
