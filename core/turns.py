"""The turns of a conversation, in the form that chat templates read.

A message has a `role` and a `content`, which is always a string. The assistant's may have `reasoning_content`, and
`tool_calls` as `tool_call` makes them. A tool's may have `tool_call_id` and `name`.
"""

import json
import re
import reprlib
from collections.abc import Sequence
from typing import Any

Message = dict[str, Any]
Tool = dict[str, Any]
"""In OpenAI's form: `{"type": "function", "function": {"name": ..., "description": ..., "parameters": ...}}`."""

SURROGATE = re.compile(r"[\ud800-\udfff]")
THINKING_KEYS = ("reasoning_content", "thinking", "reasoning")
_CALL_KEYS = {"name", "arguments", "parameters", "id", "type", "index"}
_ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {"developer": "system"}


class BadMessage(ValueError):
    """Says what is wrong with a message or a tool. Whoever catches it adds where that came from."""


def user(text: str) -> Message:
    return {"role": "user", "content": text}


def assistant(text: str, thinking: str = "", calls: Sequence[dict[str, Any]] = ()) -> Message:
    extras = {"reasoning_content": thinking, "tool_calls": list(calls)}
    return {"role": "assistant", "content": text} | {key: value for key, value in extras.items() if value}


def system_turn(text: str) -> list[Message]:
    return [{"role": "system", "content": text}] if text else []


def with_system(system: str, messages: Sequence[Message]) -> list[Message]:
    """A system turn of their own follows `system`."""
    if system and messages[0]["role"] == "system":
        return [*system_turn(f"{system}\n\n{messages[0]['content']}"), *messages[1:]]
    return [*system_turn(system), *messages]


def tool_call(name: str, arguments: dict[str, Any], call_id: str = "") -> dict[str, Any]:
    return {"type": "function", "function": {"name": name, "arguments": arguments}} | (
        {"id": call_id} if call_id else {}
    )


def tool_result(text: str, name: str = "", call_id: str = "") -> Message:
    extras = {"name": name, "tool_call_id": call_id}
    return {"role": "tool", "content": text} | {key: value for key, value in extras.items() if value}


def read_messages(given: Any) -> list[Message]:
    if not (isinstance(given, list | tuple) and given):
        raise BadMessage(f"found {reprlib.repr(given)}, where a list of one or more messages belongs")
    return [read_message(message) for message in given]


def read_message(given: Any) -> Message:
    """From any of the ways in which OpenAI's API and transformers write one. Other keys are left out."""
    named = given.get("role") if isinstance(given, dict) else given
    if not (isinstance(given, dict) and isinstance(named, str) and (role := _ROLES.get(named))):
        raise BadMessage(f"found {reprlib.repr(named)}, but each message needs a role: system, user, assistant or tool")
    calls = read_list(given.get("tool_calls"), "tool_calls")
    if calls and role != "assistant":
        raise BadMessage(f"the {role}'s turn has tool_calls: only the assistant makes them")
    content = "" if given.get("content") is None and calls else read_text(given.get("content"), f"the {role}'s turn")
    if role == "tool":
        return tool_result(content, str(given.get("name") or ""), str(given.get("tool_call_id") or ""))
    if role != "assistant":
        return {"role": role, "content": content}
    thoughts = {read_text(given[key], f"a reply's {key}") for key in THINKING_KEYS if given.get(key)}
    if len(thoughts) > 1:
        raise BadMessage(f"a reply has different thinking under two of {', '.join(THINKING_KEYS)}: keep one")
    return assistant(content, "".join(thoughts), [_read_call(call) for call in calls])


def read_text(content: Any, what: str) -> str:
    if isinstance(content, list):
        kinds = {str(part.get("type")) for part in content if isinstance(part, dict)} - {"text", "None"}
        if kinds:
            raise BadMessage(f"{what} has a part of type {min(kinds)}, and nibble takes only text: remove that part")
        if all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            content = "".join(part["text"] for part in content)
    if not isinstance(content, str) or SURROGATE.search(content):
        raise BadMessage(f"{what} is not plain text: write it as a string of valid Unicode, or as parts of type text")
    return content


def read_tools(given: Any) -> list[Tool]:
    """A list, or one in JSON. Each may lack OpenAI's wrapper around the function."""
    return [{"type": "function", "function": _function_of(tool, "tool")} for tool in read_list(given, "tools")]


def _read_call(given: Any) -> dict[str, Any]:
    function = _function_of(given, "tool call")
    written = function.get("arguments", function.get("parameters"))  # Llama's calls have the second.
    if written is None and (others := [key for key in function.keys() - _CALL_KEYS if function[key]]):
        raise BadMessage(f"the {min(others)} of a call to {function['name']} would be ignored: name it arguments")
    arguments = read_json_text(written or {}, f"the arguments of {function['name']}")
    if not isinstance(arguments, dict):
        raise BadMessage(f"the arguments of {function['name']} are {reprlib.repr(arguments)}: write a JSON object")
    _check_json(arguments, f"the arguments of {function['name']}")
    return tool_call(function["name"], arguments, str(given.get("id") or ""))


def _function_of(given: Any, what: str) -> dict[str, Any]:
    function = given.get("function") or given if isinstance(given, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str) and function["name"]):
        raise BadMessage(f"a {what} is {reprlib.repr(given)}: write an object with a function's name")
    _check_json(function, f"a {what}")
    return function


def _check_json(value: Any, what: str) -> None:
    try:
        json.dumps(value, ensure_ascii=False).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise BadMessage(f"{what} cannot be written as JSON in valid Unicode ({error}): mend that value") from None


def read_list(given: Any, what: str) -> list[Any]:
    """A list, or one in JSON."""
    if not isinstance(found := read_json_text(given or [], what), list | tuple):
        raise BadMessage(f"{what} must be a list")
    return list(found)


def read_json_text(given: Any, what: str) -> Any:
    try:
        return json.loads(given) if isinstance(given, str) else given
    except (ValueError, RecursionError) as error:
        raise BadMessage(f"found {reprlib.repr(given)} as {what}, which is not JSON ({error}): mend it") from None
