"""The ids of tool calls, for templates that read them. Rows often have none, or another model's."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from nibble.core.turns import Message


@dataclass(frozen=True)
class IdForm:
    sign: str
    """What shows that a template has such ids."""
    made: str
    """The id of a conversation's call with this `number`, to the function `name`."""
    valid: str
    sampled: str = ""
    """Finds the ids in a reply, if the model writes them."""

    def given_to(self, messages: Sequence[Message]) -> list[Message]:
        """Each call keeps its id if the model could have written it. Each result gets its call's."""
        turns, count = [], 0
        waiting: list[tuple[str | None, str]] = []  # The old and the new id of each call that has no result yet.
        for turn in messages:
            if turn["role"] == "tool" and waiting:
                at = next((at for at, (old, _) in enumerate(waiting) if old == turn.get("tool_call_id")), 0)
                turn = turn | {"tool_call_id": waiting.pop(at)[1]}
            elif calls := turn.get("tool_calls"):
                waiting = [(call.get("id"), self._of(call, number)) for number, call in enumerate(calls, count)]
                turn = turn | {"tool_calls": [one | {"id": new} for one, (_, new) in zip(calls, waiting, strict=True)]}
                count += len(calls)
            turns.append(turn)
        return turns

    def _of(self, call: Message, number: int) -> str:
        name, own = call["function"]["name"], call.get("id", "")
        is_valid = re.fullmatch(self.valid.replace("NAME", re.escape(name)), own)
        return own if is_valid else self.made.format(name=name, number=number)


KIMI = IdForm(  # The id is the only place for the function's name.
    "<|tool_call_argument_begin|>",
    "functions.{name}:{number}",
    r"functions\.NAME:\d+",
    r"<\|tool_call_begin\|>\s*([^<\s]+)\s*<\|tool_call_argument_begin\|>",
)
_MISTRAL = IdForm('"call_id": "', "call{number:05}", "[A-Za-z0-9]{9}", r'"id":\s*"([A-Za-z0-9]{9})"\s*\}')
_UNSHOWN = IdForm("tool_call_id", "call{number:05}", "(?s).+")  # Gemma 4 finds a result's function by the id.


def id_form(source: str) -> IdForm | None:
    return next((form for form in (KIMI, _MISTRAL, _UNSHOWN) if form.sign in source), None)
