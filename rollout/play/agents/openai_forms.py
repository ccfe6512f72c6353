"""OpenAI's chat completions: what a request may say, and how answers and errors are written."""

import json
import secrets
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from nibble.core.turns import BadMessage, Message, read_messages, read_tools
from nibble.rollout.play.dialogue import Terms

Count = Annotated[int, Field(ge=1)]
_NEUTRAL: dict[str, tuple[Any, ...]] = {  # Keys that would change a reply, with the values at which they do not.
    **dict.fromkeys(("top_p", "repetition_penalty"), (1,)),
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "min_p", "logprobs"), (0,)),
    **dict.fromkeys(("temperature", "seed", "reasoning_effort"), ()),
    "top_k": (0, -1),
    "logit_bias": ({},),
    "response_format": ({"type": "text"},),
    "tool_choice": ("auto", "none"),
}


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = "invalid_request_error" if status < 500 else "server_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class _Body(BaseModel):
    model_config = ConfigDict(extra="allow")

    messages: list[Any]
    model: str = "nibble"
    tools: list[Any] = []
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    n: Annotated[int, Field(ge=1, le=128)] = 1
    stop: str | list[str] = []
    stream: bool = False
    stream_options: dict[str, Any] = {}
    chat_template_kwargs: dict[str, Any] = {}


@dataclass(frozen=True)
class ChatRequest:
    messages: list[Message]
    terms: Terms
    stop: tuple[str, ...] = ()
    choices: int = 1
    temperature: float | None = None
    model: str = "nibble"
    streams: bool = False
    streams_usage: bool = False
    sampling_keys: frozenset[str] = frozenset()
    """Those with which it asks for other sampling."""


@dataclass(frozen=True)
class Choice:
    message: Message
    finish_reason: Literal["stop", "length", "tool_calls"]
    prompt_tokens: int
    reply_tokens: int


def read_request(text: bytes) -> ChatRequest:
    try:
        given = json.loads(text)
        given = {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given
        body = _Body.model_validate(given)
        messages, tools = read_messages(_with_content(body.messages)), read_tools(body.tools)
    except ValidationError as error:
        key = str(next(iter((first := error.errors()[0])["loc"]), "body"))
        raise ApiError(400, f"{key}: {first['msg']}", param=key) from None
    except BadMessage as error:
        raise ApiError(400, str(error), param="messages") from None
    except ValueError as error:
        raise ApiError(400, f"the body is not JSON: {error}") from None
    if given.get("functions"):
        raise ApiError(400, "functions is not supported: give them as tools", param="functions")
    most = body.max_completion_tokens or body.max_tokens
    return ChatRequest(
        messages,
        Terms(tools, body.chat_template_kwargs, most, body.tool_choice != "none", body.parallel_tool_calls),
        tuple(filter(None, [body.stop] if isinstance(body.stop, str) else body.stop)),
        body.n,
        body.temperature,
        body.model,
        body.stream,
        bool(body.stream_options.get("include_usage")),
        frozenset(key for key, neutral in _NEUTRAL.items() if key in given and given[key] not in neutral),
    )


def completion(request: ChatRequest, choices: Sequence[Choice]) -> dict[str, Any]:
    written = [
        {"index": index, "message": _written(choice.message), "logprobs": None, "finish_reason": choice.finish_reason}
        for index, choice in enumerate(choices)
    ]
    return _head(request, "chat.completion") | {"choices": written, "usage": _usage(choices)}


def chunks(request: ChatRequest, choices: Sequence[Choice]) -> Iterator[dict[str, Any]]:
    head = _head(request, "chat.completion.chunk")
    for index, choice in enumerate(choices):
        message = _written(choice.message)
        deltas = [{key: message[key]} for key in ("role", "reasoning_content", "content") if message.get(key)]
        deltas += [{"tool_calls": [call | {"index": at}]} for at, call in enumerate(message.get("tool_calls", ()))]
        for delta, reason in [*((delta, None) for delta in deltas), ({}, choice.finish_reason)]:
            yield head | {"choices": [{"index": index, "delta": delta, "logprobs": None, "finish_reason": reason}]}
    if request.streams_usage:
        yield head | {"choices": [], "usage": _usage(choices)}


def _with_content(messages: list[Any]) -> list[Any]:
    """Clients give an empty reply back with null for its content."""
    is_empty = [isinstance(one, dict) and one.get("role") == "assistant" and not one.get("content") for one in messages]
    return [one | {"content": ""} if empty else one for one, empty in zip(messages, is_empty, strict=True)]


def _head(request: ChatRequest, kind: str) -> dict[str, Any]:
    name = f"chatcmpl-{secrets.token_hex(12)}"
    return {"id": name, "object": kind, "created": int(time.time()), "model": request.model}


def _written(message: Message) -> dict[str, Any]:
    if not (calls := message.get("tool_calls")):
        return message
    arguments = [json.dumps(call["function"]["arguments"], ensure_ascii=False) for call in calls]
    calls = [
        call | {"function": call["function"] | {"arguments": text}} for call, text in zip(calls, arguments, strict=True)
    ]
    return message | {"content": message["content"] or None, "tool_calls": calls}


def _usage(choices: Sequence[Choice]) -> dict[str, int]:
    prompt, replies = choices[0].prompt_tokens, sum(choice.reply_tokens for choice in choices)
    return {"prompt_tokens": prompt, "completion_tokens": replies, "total_tokens": prompt + replies}
