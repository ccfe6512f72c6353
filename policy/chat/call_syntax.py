"""The ways in which models write tool calls, as fields for transformers' response parser.

That parser is lenient: it takes a call that is never closed, and skips what it cannot match between arguments. These
fields match only a whole call, so whatever is left over of one shows a mistake.
"""

import ast
import contextlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nibble.core.turns import Tool, tool_call

GRANITE_MARKER = "<|tool_call|>"
_DEEPEST = 64  # Of a call's arguments. Storing or copying far deeper ones would pass Python's limit of recursion.
_NAMED = {"name": "{name}", "arguments": "{content}"}


@dataclass(frozen=True)
class Syntax:
    sign: str
    """A pattern that shows that a text tries to make a call."""
    field: dict[str, Any]
    framing: str = "(?!)"
    """A pattern for the tags around the calls, which are no part of the answer."""
    has_bare_values: bool = False
    """It writes the string "7" as it does the number."""
    needs_closer: bool = True

    def is_tried_in(self, text: str) -> bool:
        return bool(re.search(self.sign, text, re.DOTALL))

    def parse(self, text: str, tools: Sequence[Tool]) -> tuple[str, tuple[dict[str, Any], ...]]:
        """The text around the calls, and the calls. Raises ValueError unless each is whole."""
        from transformers.utils.chat_parsing import parse_response

        transform = {"call": self.field.get("transform", "{content}")}
        field = self.field | {"repeats": True, "transform": transform}
        if self.needs_closer and (closer := field.get("close_pattern")):  # An unclosed call then lacks a capture.
            field["close_pattern"], transform["closed"] = f"(?P<closed>{closer})", "{closed}"
        around = {"repeats": True, "join": "", "content_args": {"strip": False}}
        try:
            found = parse_response(text, {"start_anchor": "\0", "fields": {"calls": field, "text": around}}, prefix="")
            calls = [
                call for block in found.get("calls", ()) for one in _listed(block) for call in _listed(one["call"])
            ]
            answer = re.sub(self.framing, "", found.get("text", "")).strip()
            if not calls or self.is_tried_in(answer):
                raise ValueError("part of a call is left over")
            return answer, tuple(self._call(call, tools) for call in calls)
        except (KeyError, RecursionError) as error:
            raise ValueError("a call is not closed") from error

    def _call(self, found: Any, tools: Sequence[Tool]) -> dict[str, Any]:
        found = found.get("function", found) if isinstance(found, dict) else None
        if not (isinstance(found, dict) and isinstance(name := found.get("name"), str) and name):
            raise ValueError("a call has no name")
        absent: Any = None if found.keys() - {"name", "type", "id"} else {}
        if not isinstance(arguments := found.get("arguments", found.get("parameters", absent)), dict):
            raise ValueError("a call's arguments are no object")
        if self.has_bare_values:
            schema = next((tool["function"].get("parameters") for tool in tools if tool["function"]["name"] == name), 0)
            declared = _under(schema, "properties")
            arguments = {key: _typed(raw, _types(_under(declared, key), schema)) for key, raw in arguments.items()}
        if _depth(arguments) > _DEEPEST:
            raise ValueError("a call's arguments are nested too deeply")
        json.dumps([name, arguments], ensure_ascii=False, allow_nan=False).encode()  # No NaN, and no half a character.
        return tool_call(name, arguments)


def own_syntaxes(response_template: Any) -> list[Syntax]:
    """The tokenizer's own `response_template`, if it has one that reads calls."""
    field = dict(_under(_under(response_template, "fields"), "tool_calls"))
    for side in ("open", "close"):
        if side in field:
            field[f"{side}_pattern"] = "|".join(map(re.escape, _listed(field.pop(side))))
    if "open_pattern" not in field:
        return []
    is_bare = field.get("content") in ("xml-inline", "kv-lines") and "value_parser" not in str(field)
    return [Syntax(field["open_pattern"], field, has_bare_values=is_bare)]


def _typed(raw: str, types: set[str]) -> Any:
    """The parser's own casts take a `number` through a float, which changes a long one, and follow no `$ref`."""
    if "string" in types:
        return None if "null" in types and raw in ("null", "None") else raw
    with contextlib.suppress(ValueError):
        return raw if isinstance(value := json.loads(raw), str) else value
    if raw.strip() in ("True", "False", "None") or types & {"array", "object"}:  # Some templates print Python's forms.
        with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError):
            return json.loads(json.dumps(ast.literal_eval(raw.strip())))
    return raw


def _types(schema: Any, root: Any, depth: int = 8) -> set[str]:
    if not (isinstance(schema, dict) and depth):
        return set()
    parts = [part for key in ("anyOf", "oneOf", "allOf") for part in _listed(schema.get(key))]
    if "$ref" in schema:
        parts.append(root)
        for key in str(schema["$ref"]).split("/")[1:]:
            parts[-1] = _under(parts[-1], key)
    types = {str(name) for name in _listed(schema.get("type", []))} | ({"null"} if schema.get("nullable") else set())
    types |= {"string" for value in _listed(schema.get("enum", schema.get("const"))) if isinstance(value, str)}
    return types.union(*(_types(part, root, depth - 1) for part in parts))


def _depth(value: Any) -> int:
    inner = list(value.values()) if isinstance(value, dict) else value
    return 1 + max(map(_depth, inner), default=0) if isinstance(inner, list) else 0


def _under(value: Any, key: str) -> Any:
    return value.get(key, {}) if isinstance(value, dict) else {}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _json(opener: str, closer: str = "", **options: Any) -> dict[str, Any]:
    field = {"open_pattern": opener, "content": "json", "content_args": options}
    return field | ({"close_pattern": closer} if closer else {}) | ({"transform": _NAMED} if "<name>" in opener else {})


def _tagged(opener: str, argument: str, closer: str, tags: str, **options: Any) -> dict[str, Any]:
    """Each argument has tags of its own, and its VALUE holds none of `tags`."""
    argument = argument.replace("VALUE", f"(?P<value>(?:(?!{tags}).)*?)")
    return {
        "open_pattern": rf"{opener}(?=(?>\s*{argument})*\s*{closer})",
        "close_pattern": closer,
        "content": "xml-inline",
        "content_args": {"tag_pattern": argument} | options,
        "transform": _NAMED,
    }


_DEEPSEEK, _DSML = "<\uff5ctool\u2581{}\uff5c>".format, "\uff5cDSML\uff5c ?"
_HARMONY_HEADER = r"(?:<\|channel\|>\w+)? ?to="

SYNTAXES = (
    # Qwen2.5, Qwen3, Hermes, Granite 4
    Syntax("</?tool_call>", _json("<tool_call>", r"(?<=[}\]]\s*)</tool_call>")),
    # GLM
    Syntax(
        "</?tool_call>",
        _tagged(
            r"<tool_call>\s*(?P<name>[^<>\s{}()\"]+)",
            r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>VALUE</arg_value>",
            "</tool_call>",
            "</?arg_(?:key|value)>|</tool_call>",
        ),
        has_bare_values=True,
    ),
    # Qwen3.5, Qwen3-Coder, Nemotron
    Syntax(
        "</?tool_call>|<function=",
        _tagged(
            r"<tool_call>\s*<function=(?P<name>[^<>\n]+)>",
            r"<parameter=(?P<key>[^<>\n]+)>\n?VALUE\n?</parameter>",
            r"</function>\s*</tool_call>",
            r"</?parameter[=>]|</function>\s*</tool_call>",
        ),
        has_bare_values=True,
    ),
    # Granite 3
    Syntax(r"<\|?tool_call\|?>", _json(r"<\|?tool_call\|?>")),
    # gpt-oss names the function before the channel or after it.
    Syntax(
        rf"(?:^|<\|start\|>assistant){_HARMONY_HEADER}",
        _json(
            rf"{_HARMONY_HEADER}(?:functions\.)?(?P<name>[^\s<]+)(?:[\w ]|<\|(?:channel|constrain)\|>)*<\|message\|>"
        ),
        framing=r"<\|channel\|>commentary<\|message\|>|<\|end\|>|<\|start\|>assistant",
    ),
    # Llama 3
    Syntax(r'<\|python_tag\|>|^\s*\{\s*"(?:name|type)".*"parameters"', _json(r"<\|python_tag\|>|^\s*(?=\{)")),
    # DeepSeek V3 and V3.1
    Syntax(
        _DEEPSEEK(r"(?:call\w*\u2581\w+|sep)"),
        _json(
            _DEEPSEEK("call\u2581begin")
            + rf"(?|function{_DEEPSEEK('sep')}(?P<name>[^\n<{{]+)\n```json|(?P<name>[^\n<]+){_DEEPSEEK('sep')})",
            r"(?:```)?" + _DEEPSEEK("call\u2581end"),
        ),
        framing=_DEEPSEEK("calls\u2581(?:begin|end)"),
    ),
    # DeepSeek V3.2 and V4
    Syntax(
        f"</?{_DSML}",
        _tagged(
            f'<{_DSML}invoke name="(?P<name>[^"]+)">',
            f'<{_DSML}parameter name="(?P<key>[^"]+)" string="(?P<is_text>true|false)">VALUE</{_DSML}parameter>',
            f"</{_DSML}invoke>",
            f"</?{_DSML}",
            value_parser_by={"group": "is_text", "parsers": {"false": {"name": "json"}}},
        ),
        framing=rf"</?{_DSML}\w*calls>",
    ),
    # Mistral
    Syntax(
        r"\[TOOL_CALLS\]", _json(r"\[TOOL_CALLS\](?P<name>[^\[\s]+)\[ARGS\]", r"(?=\[TOOL_CALLS\])"), needs_closer=False
    ),
    # Mistral 7B v0.3, Nemo, Mixtral 8x22B
    Syntax(r"\[TOOL_CALLS\]", _json(r"\[TOOL_CALLS\]")),
    # Kimi K2
    Syntax(
        r"<\|tool_call\w+\|>",
        _json(
            r"<\|tool_call_begin\|>\s*(?:functions\.)?(?P<name>[^<\s]+):\d+\s*<\|tool_call_argument_begin\|>",
            r"<\|tool_call_end\|>",
        ),
        framing=r"<\|tool_calls_section_(?:begin|end)\|>",
    ),
    # MiniMax-M2
    Syntax(
        "</?minimax:tool_call>|</?invoke[ >]",
        _tagged(
            '<invoke name="(?P<name>[^"]+)">',
            '<parameter name="(?P<key>[^"]+)">VALUE</parameter>',
            "</invoke>",
            "</?parameter[ >]|</invoke>",
        ),
        framing="</?minimax:tool_call>",
        has_bare_values=True,
    ),
    # Gemma 4
    Syntax(
        r"<\|tool_call>|<tool_call\|>",
        _json(
            r"<\|tool_call>call:(?P<name>[^{\s]+)", r"<tool_call\|>", unquoted_keys=True, string_delims=[['<|"|>'] * 2]
        ),
    ),
    # LFM2
    Syntax(
        r"<\|tool_call_(?:start|end)\|>",
        _json(r"<\|tool_call_start\|>", r"<\|tool_call_end\|>") | {"content": "python-call-list"},
    ),
)
