"""A stored turn as the pieces of text that a person reads, in the report and in wandb."""

import json
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from nibble.rl.recipe.masking import hidden


class Block(NamedTuple):
    kind: Literal["given", "result", "thinking", "reply", "call", "mistake"]
    """Only `thinking`, `reply` and `call` were sampled in this turn."""
    heading: str
    text: str


def blocks_of(turn: dict[str, Any], system: str | None) -> Iterator[Block]:
    """Without the episode's `system` prompt, which is shown once."""
    for message in turn.get("messages") or [{"role": "user", "content": turn["observation"]}]:
        role, content, calls = message["role"], written(message["content"]), message.get("tool_calls", ())
        if role == "tool":
            yield Block("result", f"result of {message.get('name') or 'a tool'}", content)
        elif (content or not calls) and (role, content) != ("system", system):
            yield Block("given", "assistant, as given" if role == "assistant" else str(role), content)
        for function in (call["function"] for call in calls):
            yield Block("given", f"call {function['name']}, as given", written(function["arguments"]))
    if turn.get("thinking"):
        yield Block("thinking", "thinking", written(turn["thinking"]))
    if turn["action"] or not turn.get("calls"):
        yield Block("reply", "assistant", written(turn["action"]))
    for function in (call["function"] for call in turn.get("calls", ())):
        yield Block("call", f"call {function['name']}", written(function["arguments"]))
    if turn.get("mistake"):
        yield Block("mistake", "malformed call", written(turn["mistake"]))


def written(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(hidden(value), ensure_ascii=False)
