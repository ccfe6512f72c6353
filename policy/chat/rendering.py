"""Running a chat template, with its variables and its date."""

import datetime
import functools
import inspect
import json
import re
from collections.abc import Sequence
from typing import Any

from jinja2 import TemplateError

from nibble.core.errors import InputError
from nibble.core.turns import Message, Tool, assistant, system_turn, tool_call, tool_result, user
from nibble.policy.chat.codec import with_shields_restored
from nibble.policy.chat.kimi_tools import kimi_variables

USER_MARK, TOOL_MARK = "NIBBLE0USER0MARK", "NIBBLE0TOOL0MARK"
_PROBE_PARAMETERS = {"type": "object", "properties": {"text": {"type": "string", "description": "."}}, "required": []}
PROBE_TOOL = {"type": "function", "function": {"name": TOOL_MARK, "description": ".", "parameters": _PROBE_PARAMETERS}}
"""It stands for any tools while a template's ways are learnt, so that they are learnt once."""
_SWITCHES: dict[str, tuple[Any, Any]] = {  # The variables with which templates turn thinking off and on.
    "enable_thinking": (False, True),
    "thinking": (False, True),
    "thinking_mode": ("chat", "thinking"),
    "reasoning_effort": ("none", "high"),
}


class TemplateRefusal(InputError):
    """The chat template cannot render these turns."""


class Renderer:
    """A chat template with values for its variables."""

    def __init__(self, tokenizer: Any, source: str, options: dict[str, Any]) -> None:
        self._tokenizer, self.source, self.options = tokenizer, source, options
        self._check_shown = functools.lru_cache(maxsize=1024)(self._check_roles)
        self.start = [user(USER_MARK)]
        """The shortest conversation that the template takes."""
        if not self.attempt(self.start) and self.attempt([*system_turn("."), *self.start]):
            self.start = [*system_turn("."), *self.start]

    def prompt(self, messages: Sequence[Message], documents: Sequence[Any] = (), tools: Sequence[Tool] = ()) -> str:
        """The text that asks for the next reply. The template must show every turn, call, document and tool."""
        turns = tuple(
            (
                message["role"],
                *(isinstance(call["function"]["arguments"], str) for call in message.get("tool_calls", ())),
            )
            for message in messages
        )
        self._check_shown(turns, tuple(map(tuple, documents)))
        given = {"documents": list(documents), "tools": list(tools)}
        return self.render(messages, True, **{name: value for name, value in given.items() if value})

    def render(self, messages: Sequence[Message], asks: bool = True, **more: Any) -> str:
        variables = self.options | more
        try:
            text = self._tokenizer.apply_chat_template(
                list(messages),
                chat_template=self.source,
                tokenize=False,
                add_generation_prompt=asks,
                **variables | kimi_variables(self.source, variables.get("tools")),
            )
        except (TemplateError, TypeError, ValueError, RecursionError) as error:
            raise TemplateRefusal(
                f"the model's chat template refuses these turns ({error}): change them, or the recipe's chat section"
            ) from None
        return with_shields_restored(text)

    def attempt(self, messages: Sequence[Message], asks: bool = True, **more: Any) -> str:
        """For finding out what a template does: one that refuses these turns gives no text, and may serve others."""
        try:
            return self.render(messages, asks, **more)
        except TemplateRefusal:
            return ""

    def acceptable(self, tools: list[Tool]) -> list[Tool]:
        """OpenAI's API lets a function lack a description or parameters. Some templates fail unless they are empty."""
        if self.attempt(self.start, tools=tools):
            return tools
        empty = {"description": "", "parameters": {"type": "object", "properties": {}}}
        tools = [
            tool | {"function": tool["function"] | {key: tool["function"].get(key) or empty[key] for key in empty}}
            for tool in tools
        ]
        try:
            self.render(self.start, tools=tools)
        except TemplateRefusal as error:
            raise TemplateRefusal(
                f"the model's chat template fails on the tools' schemas ({error.__context__}): "
                "give each parameter a type and a description"
            ) from None
        return tools

    def switch(self, on: bool) -> dict[str, Any]:
        """The variables that must change for thinking to be on, or off."""
        now = self.attempt(self.start)
        return {
            name: values[on]
            for name, values in _SWITCHES.items()
            if name in self.source
            # GLM-5.3 reads reasoning_effort, but takes "none" for its default, as it does any unknown value.
            and (values[0] is False or re.search(f"[\"']{values[0]}[\"']", self.source))
            and self.attempt(self.start, **{name: values[not on]}) == now
            and self.attempt(self.start, **{name: values[on]}) not in (now, "")
        }

    def _check_roles(self, shapes: tuple[tuple[Any, ...], ...], document_keys: tuple[tuple[str, ...], ...]) -> None:
        """A turn's shape is its role, and for each of its calls whether the arguments are a string."""
        turns, results = [], 0
        for at, (role, *calls) in enumerate(shapes):
            mark = f"NIBBLE{at}TURN"
            if role == "tool":
                turns.append(tool_result(mark, "f", made_up_id(results)))
            elif calls:
                arguments = [{"text": f"NIBBLE{at}CALL{number}."} for number in range(len(calls))]
                given: list[Any] = [json.dumps(one) if calls[0] else one for one in arguments]
                turns.append(assistant("", calls=[tool_call("f", one, made_up_id(n)) for n, one in enumerate(given)]))
            else:
                turns.append({"role": role, "content": mark})
            results = results + 1 if role == "tool" else 0
        documents = [dict.fromkeys(keys, f"NIBBLE{at}DOCUMENT") for at, keys in enumerate(document_keys)]
        text = self.render(turns, documents=documents) if documents else self.render(turns)
        for turn in turns:
            if turn["content"] not in text:
                raise TemplateRefusal(
                    f"the model's chat template leaves out the text of a turn of the {turn['role']}: "
                    "remove that turn, or set chat.template to one that shows it"
                )
        if any(f"NIBBLE{at}CALL{n}." not in text for at, shape in enumerate(shapes) for n in range(len(shape) - 1)):
            raise TemplateRefusal(
                "the model's chat template leaves out a tool call: set chat.template to one that shows it"
            )
        if self.options.get("tools") == [PROBE_TOOL] and TOOL_MARK not in text:
            raise TemplateRefusal(
                "the model's chat template leaves out the tools: "
                "set chat.template to one that shows them, or remove them"
            )
        if any(f"NIBBLE{at}DOCUMENT" not in text for at in range(len(documents))):
            raise TemplateRefusal(
                "the model's chat template leaves out these documents: "
                "give each the keys that it reads, or write them into a turn"
            )


def made_up_id(number: int) -> str:
    return f"call{number:05}"  # Mistral's templates take only nine letters and digits.


def in_own_terms(source: str, options: dict[str, Any]) -> dict[str, Any]:
    """Kimi's and DeepSeek's templates know `enable_thinking` as `thinking`."""
    if "enable_thinking" in source or not re.search(r"(?<![.\w])thinking is defined", source):
        return options
    renamed = {"thinking": options["enable_thinking"]} if "enable_thinking" in options else {}
    return renamed | {name: value for name, value in options.items() if name != "enable_thinking"}


def check_options(tokenizer: Any, source: str, options: dict[str, Any], where: str) -> None:
    """A template takes any variable, so a misspelt one would do nothing."""
    ours = {"messages", "conversations", *inspect.signature(tokenizer.apply_chat_template).parameters}
    for name, value in options.items():
        if name in ours - {"tools", "documents"}:
            raise TemplateRefusal(f"{where}.{name} is for nibble to set: remove it")
        if not re.search(rf"\b{re.escape(name)}\b", source) and (name, value) != ("enable_thinking", False):
            raise TemplateRefusal(f"the base has no chat template that reads {name}: correct {where}")


def dated(source: str, date: datetime.date | None) -> str:
    """The template with a `strftime_now` of its own. transformers lets no function in as a variable."""
    if date is None or "strftime_now" not in source:
        return source
    codes = [("%%", "\0"), *((code, date.strftime(code)) for code in sorted({*re.findall(r"%-?[A-Za-z]", source)}))]
    filters = "".join(f" | replace({json.dumps(old)}, {json.dumps(new)})" for old, new in [*codes, ("\0", "%")])
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n" + source
