"""The turns and tools of an SFT row, in the layouts of TRL, OpenAI, ShareGPT and Alpaca."""

import reprlib
from collections.abc import Iterator
from typing import Any

from nibble.core.jsonl import BadRow
from nibble.core.turns import (
    THINKING_KEYS,
    Message,
    Tool,
    assistant,
    read_json_text,
    read_list,
    read_message,
    read_text,
    read_tools,
    system_turn,
    user,
)

_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool", "function": "tool"}
_OWN_KEYS = {"assistant": ("weight", "tool_calls", *THINKING_KEYS), "tool": ("name", "tool_call_id")}
_NULLS_IN_SCHEMAS = ("default", "const")


def turns_of(row: dict[str, Any]) -> list[Message] | None:
    """None if the row has no known layout. It must hold no key whose value is null."""
    if "messages" in row:
        return _turns(read_list(row["messages"], "messages"))
    if "prompt" in row and "completion" in row:
        prompt, completion = row["prompt"], row["completion"]
        given = prompt if isinstance(prompt, list) else [user(prompt)]
        turns = _turns(given + (completion if isinstance(completion, list) else [assistant(completion)]))
        return [
            turn | {"weight": 0} if turn["role"] == "assistant" and at < len(given) else turn
            for at, turn in enumerate(turns)
        ]
    if "conversations" in row:
        turns = _turns(read_list(row["conversations"], "conversations"))
    elif "instruction" in row and "output" in row:
        turns = _turns(list(_alpaca(row)))
    else:
        return None
    has_system = any(turn["role"] == "system" for turn in turns)
    return turns if has_system else _turns(system_turn(row.get("system", ""))) + turns


def tools_of(row: dict[str, Any]) -> list[Tool]:
    if row.get("tools") and row.get("functions"):
        raise BadRow("it has both tools and functions: keep one")
    tools = row.get("tools") or row.get("functions")
    # A table gives each tool the parameters of all the others, as nulls.
    is_padded = isinstance(tools, list) and _without_nulls(tools, _NULLS_IN_SCHEMAS) != tools
    return read_tools(_without_nulls(tools) if is_padded else tools)


def _alpaca(row: dict[str, Any]) -> Iterator[Message]:
    for pair in read_list(row.get("history"), "history"):
        if not (isinstance(pair, list) and len(pair) == 2):
            raise BadRow(f"its history holds {reprlib.repr(pair)}: write each exchange as [instruction, reply]")
        yield from (user(pair[0]), assistant(pair[1]))
    parts = [read_text(row.get(key, ""), f"its {key}") for key in ("instruction", "input")]
    yield from (user("\n".join(filter(None, parts))), assistant(row["output"]))


def _turns(messages: list[Any]) -> list[Message]:
    # Only a table gives a user's turn a null for tool_calls. It then gives each call the arguments of all the others.
    is_padded = any(
        isinstance(message, dict)
        and message.get("role") in ("system", "user")
        and any(message.get(key, ...) is None for key in ("tool_calls", "function_call"))
        for message in messages
    )
    return [_turn(_without_nulls(message) if is_padded else message) for message in messages]


def _turn(message: Any) -> Message:
    if isinstance(message, dict):
        message = _in_openai_form({key: value for key, value in message.items() if value is not None})
    turn = read_message(message)
    for key in message.keys() - {"role", "content", *_OWN_KEYS.get(turn["role"], ())}:
        if message[key] not in ("", []):
            raise BadRow(f"a message's {key} would be ignored: remove it from the {turn['role']}'s turn")
    if message.get("weight", 1) not in (0, 1) and turn["role"] == "assistant":
        raise BadRow(f"a reply's weight is {reprlib.repr(message['weight'])}: write 1, or 0 for no loss")
    return turn | {"weight": message.get("weight")} if turn["role"] == "assistant" else turn


def _in_openai_form(message: dict[str, Any]) -> dict[str, Any]:
    """From ShareGPT's, or from the one that OpenAI had before tool_calls."""
    if "role" not in message and "from" in message:
        message["role"], message["content"] = message.pop("from"), message.pop("value", None)
    if message.get("role") == "function_call":
        message["role"], message["function_call"] = "assistant", message.pop("content", None)
    if "function_call" in message and not message.get("tool_calls"):
        calls = read_json_text(message.pop("function_call") or [], "a function_call")
        message["tool_calls"] = calls if isinstance(calls, list) else [calls]
    role = message.get("role")
    return message | {"role": _ROLES.get(role, role)} if isinstance(role, str) else message


def _without_nulls(value: Any, kept: tuple[str, ...] = ()) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item, kept) for key, item in value.items() if item is not None or key in kept}
    return [_without_nulls(item, kept) for item in value] if isinstance(value, list) else value
