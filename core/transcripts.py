"""What a reward is told of an episode, and what it says of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from nibble.core.errors import InputError
from nibble.core.messages import Ids
from nibble.core.scalars import as_number, plain_values
from nibble.core.turns import Message


@dataclass(frozen=True)
class Transcript:
    prompt: list[Message]
    """What the model was first shown, with the system prompt."""
    completion: list[Message]
    """All that followed: replies, and the tools' results between them. It ends with a reply."""
    ids: Ids = ()
    """Of all its replies, as they were sampled."""
    is_cut: bool = False
    """Whether the last reply reached `rollout.max_tokens`, or still called a tool at the limit of turns."""
    decoded: str | None = None
    """The last reply's ids as text, with its thinking and without its end token."""
    has_tools: bool = False
    """Whether the model was offered any."""

    @property
    def reply(self) -> str:
        return self.completion[-1]["content"]

    @property
    def thinking(self) -> str:
        return self.completion[-1].get("reasoning_content", "")

    @property
    def text(self) -> str:
        """The last reply with its thinking, as TRL and verl show it. A written one is laid out as Qwen's would be."""
        if self.decoded is not None:
            return self.decoded
        if not self.thinking:
            return self.reply
        return f"<think>\n{self.thinking}" + (f"\n</think>\n\n{self.reply}" if self.reply or not self.is_cut else "")


@dataclass(frozen=True)
class Score:
    reward: float
    """Whoever plays the episode deals with one that is not finite."""
    info: dict[str, float | str] = field(default_factory=dict)


def read_score(result: Any, source: str) -> Score:
    """From what a reward function or an agent returned. `source` names that."""
    others = dict(result) if isinstance(result, Mapping) else {"reward": result}
    if (reward := as_number(others.pop("reward", None))) is None:
        raise InputError(f'{source} returned {result!r:.200}: return a number, or a dict with a number under "reward"')
    return Score(float(reward), plain_values(others))
