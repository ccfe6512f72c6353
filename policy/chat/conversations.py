"""A written conversation as samples to learn from."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from nibble.core.messages import Ids, Sample
from nibble.core.turns import Tool
from nibble.policy.chat.template import ChatTemplate, Message, TemplateRefusal, system_turn


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[Message]
    """It ends with a reply. One with a `weight` of 0 carries no loss."""
    options: dict[str, Any] = field(default_factory=dict)
    """Variables for the template, over the recipe's."""
    documents: Sequence[dict[str, Any]] = ()
    keep_history: bool = False
    """Earlier replies stay whole, as in an episode, even where the template would rewrite them."""
    may_be_templated: bool = False
    """Its one prompt was given as a bare string."""
    tools: Sequence[Tool] = ()


def samples_of(conversation: Conversation, template: ChatTemplate) -> list[Sample]:
    """Each reply carries a loss once, after the prompt that the model would be given for it."""
    template = template.with_tools(conversation.tools, reads_calls=False)
    messages = template.with_call_ids(conversation.messages)
    if messages[0]["role"] != "system":
        messages = [*system_turn(template.system), *messages]
    for before, message in zip([None, *messages], messages, strict=False):
        if message["role"] == "assistant" and (before is None or before["role"] == "assistant"):
            raise TemplateRefusal("a reply has no prompt before it: add one")
    prompt = next(message["content"] for message in conversation.messages if message["role"] != "system")
    is_templated = template.is_templated(prompt, refuses_doubt=conversation.may_be_templated)
    if is_templated and not conversation.may_be_templated:
        raise TemplateRefusal(
            "the user's turn is already templated: write its turns as messages, or give it as a string under prompt"
        )
    if not (is_templated or conversation.keep_history) and template.has_template:
        return list(_as_templated(messages, conversation, template))
    if conversation.documents or (is_templated and conversation.options):
        raise TemplateRefusal(
            "documents and chat_template_kwargs have no effect on this row: remove them, or write them into a turn"
        )
    return list(_as_played(messages, conversation, template))


def _as_templated(messages: list[Message], conversation: Conversation, template: ChatTemplate) -> Iterator[Sample]:
    """Replies share a sample until the template rewrites what came before, as when it drops earlier thinking."""
    codec, text = template.codec, ""
    ids: Ids = ()
    targets: list[int] = []
    for at, message in enumerate(messages):
        if message["role"] != "assistant" or message.get("weight") == 0:
            continue
        mode = template.for_replies([message], conversation.options)
        prompt = mode.prompt_text(messages[:at], conversation.documents)
        reply, end = mode.reply_text(message, prompt), _end_of(messages, at, template)
        if not prompt.startswith(text):
            yield Sample(ids, tuple(targets))
            text, ids, targets = "", (), []
        ids, _ = codec.extended(ids, text, prompt[len(text) :])
        ids, first = codec.extended(ids, prompt, reply)
        ids, text = ids + end, prompt + reply + codec.decode(end)
        if not first:
            raise TemplateRefusal("a reply has no prompt before it: add one")
        targets += range(first, len(ids))
    yield Sample(ids, tuple(targets))


def _as_played(messages: list[Message], conversation: Conversation, template: ChatTemplate) -> Iterator[Sample]:
    """The ids that an episode with the same turns would have."""
    template = template.for_replies([turn for turn in messages if turn["role"] == "assistant"], conversation.options)
    ids: Ids = ()
    reply: Ids = ()
    targets: list[int] = []
    calls: Sequence[dict[str, Any]] = ()
    waiting, is_split = [], False
    for at, message in enumerate(messages):
        if message["role"] != "assistant":
            waiting.append(message)
            continue
        if ids:
            before, ids = ids, template.continued(ids, reply, waiting, calls)
            if targets and ids[: len(before)] != before:
                yield Sample(before, tuple(targets))
                targets, is_split = [], True
        elif not (ids := template.opening(waiting, conversation.may_be_templated)):
            raise TemplateRefusal("a reply has no prompt before it: add one")
        reply, calls, waiting = template.written_message(ids, message), message.get("tool_calls", ()), []
        if end := _end_of(messages, at, template):
            reply = reply[:-1] + end
        if message.get("weight") != 0:
            targets += range(len(ids), len(ids) + len(reply))
        ids += reply
    if targets or not is_split:
        yield Sample(ids, tuple(targets))


def _end_of(messages: Sequence[Message], at: int, template: ChatTemplate) -> Ids:
    """A reply that a tool answers has made a call, even if the row has that in the content."""
    is_answered = any(message["role"] == "tool" for message in messages[at + 1 : at + 2])
    return template.call_end if is_answered or messages[at].get("tool_calls") else template.end
