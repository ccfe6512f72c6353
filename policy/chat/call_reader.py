"""Reading the tool calls of a sampled reply, in the syntax that the chat template writes them in."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from nibble.core.turns import Tool, assistant, tool_call
from nibble.policy.chat.call_syntax import SYNTAXES, Syntax, own_syntaxes
from nibble.policy.chat.codec import unshielded
from nibble.policy.chat.rendering import TOOL_MARK, TemplateRefusal, made_up_id
from nibble.policy.chat.replies import ParsedReply, ReplyFormat

_PROBE_ARGUMENTS = {"text": "7", "count": 7, "tags": ["a b", 1.5]}
_PROBE_TYPES = {"text": {"type": "string"}, "count": {"type": "integer"}, "tags": {"type": "array"}}
_PROBE_TOOL = {"function": {"name": TOOL_MARK, "parameters": {"properties": _PROBE_TYPES}}}


def find_syntax(form: ReplyFormat, response_template: Any) -> Syntax:
    """The first that reads back a call as the template writes it."""
    if not form.calls.is_shown:
        raise TemplateRefusal(
            "the model's chat template never shows a tool call, so nibble cannot tell how the model writes one: "
            "set chat.template to one that shows tool_calls, or remove the tools"
        )
    text = unshielded(form.write(assistant("", calls=[tool_call(TOOL_MARK, _PROBE_ARGUMENTS, made_up_id(0))])))
    for syntax in (*SYNTAXES, *own_syntaxes(response_template)):
        found = read_calls(form, syntax, [_PROBE_TOOL], form.prompt, text, is_ended=True)
        if (found.answer, found.calls) == ("", (tool_call(TOOL_MARK, _PROBE_ARGUMENTS),)):
            return syntax
    raise TemplateRefusal(
        f"nibble cannot read tool calls as the model's chat template writes them, {text!r:.200}: "
        "give the base's tokenizer_config.json a response_template that reads them, or remove the tools"
    )


def read_calls(
    form: ReplyFormat, syntax: Syntax, tools: Sequence[Tool], prompt_end: str, text: str, is_ended: bool
) -> ParsedReply:
    """Takes a sampled reply apart. `text` has no end token."""
    reply = form.read(prompt_end, text, has_tools=True)
    if not syntax.is_tried_in(reply.answer):
        if form.tags and form.tags[1] not in text and syntax.is_tried_in(reply.thinking):
            return replace(reply, mistake="The tool call was not made, because the thinking before it was not closed.")
        return reply
    if not is_ended:
        return replace(reply, mistake="The tool call was not made, because the reply was cut off before its end.")
    try:
        return ParsedReply(reply.thinking, *syntax.parse(reply.answer, tools))
    except ValueError as error:
        cause = error.__cause__
        fault = f"its JSON is not valid ({cause.msg})" if isinstance(cause, json.JSONDecodeError) else "it is malformed"
        return replace(reply, mistake=f"The tool call was not made, because {fault}.")
