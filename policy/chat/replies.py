"""How a chat template frames a reply and its thinking. It is learnt by rendering replies that hold only marks."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from nibble.core.messages import Ids
from nibble.core.turns import Message, Tool, assistant, tool_call, user
from nibble.policy.chat.calls import CallFormat
from nibble.policy.chat.channels import has_channels, read_channels
from nibble.policy.chat.codec import Codec
from nibble.policy.chat.rendering import TOOL_MARK, USER_MARK, Renderer, TemplateRefusal, made_up_id

_THINK_TAGS = ("<think>", "</think>")
_KNOWN_TAGS = (_THINK_TAGS, ("<|channel>thought", "<channel|>"))  # Some templates name these only to cut them out.
_ANSWER, _THINKING = "NIBBLE0ANSWER0MARK", "NIBBLE0THINKING0MARK"


@dataclass(frozen=True)
class ParsedReply:
    thinking: str
    answer: str
    calls: tuple[dict[str, Any], ...] = ()
    """As `core.turns.tool_call` writes them."""
    mistake: str = ""
    """Why its tool calls cannot be read. `calls` is then empty, and `answer` holds their text."""


class ReplyFormat:
    """Writes a reply as the model would after the template's prompt, and reads one back.

    `listed_ends` are the end tokens that the base's files name. All text that it returns for encoding is shielded.
    """

    def __init__(self, renderer: Renderer, codec: Codec, listed_ends: Collection[str]) -> None:
        self._renderer, self._codec = renderer, codec
        self.has_channels = has_channels(renderer.source, codec)
        self.prompt = renderer.prompt(renderer.start)
        self._head, self._shows_replies, self._tail = self._probe(assistant(_ANSWER)).partition(_ANSWER)
        self._lead = self._head.removeprefix(self.prompt) if self._head.startswith(self.prompt) else ""
        self._find_thinking()
        self._find_end(listed_ends)
        self.calls = CallFormat(renderer, codec, self.ends, any(end in self._tail for end in self.ends))
        self._written_ends = sorted({*listed_ends, *self.ends}, key=len, reverse=True)

    def thinking_after(self, prompt: str) -> Literal["open", "closed", "free"]:
        """How a prompt with this ending leaves the thinking."""
        if self.tags and prompt.rstrip().endswith(self.tags):
            return "open" if prompt.rstrip().endswith(self.tags[0]) else "closed"
        return "free"

    def parts(self, message: Message) -> ParsedReply:
        """The thinking and the answer of a written reply, with the spaces around them."""
        text = without_end(message["content"], self._written_ends, self._before_end.strip())
        given = message.get("reasoning_content", "")
        if not self.tags:
            if given.strip():
                raise TemplateRefusal(
                    "the model's chat template has no place for a reply's thinking: write it into the content"
                )
            return ParsedReply("", text)
        for opener, closer in (self.tags, _THINK_TAGS):
            thinking, closed, answer = text.partition(closer)
            is_opened = thinking.lstrip().startswith(opener)
            if is_opened and not closed:
                raise TemplateRefusal(f"a reply's {opener} is never closed: add {closer} and the answer")
            # Replies that were sampled after a prompt that opened the thinking hold only its end.
            if is_opened or (closed and opener not in thinking and self.tags == _THINK_TAGS and not given):
                thinking = thinking.lstrip().removeprefix(opener) if is_opened else thinking
                if given.strip() and given.strip() != thinking.strip():
                    raise TemplateRefusal("a reply has thinking both in its content and beside it: keep one")
                return ParsedReply(thinking, answer) if thinking.strip() else ParsedReply("", answer.lstrip())
        if self._codec.markers_in(self._lead):  # As gpt-oss's final channel, which the template will write again.
            text = text.removeprefix(self._lead)
        return ParsedReply(given if given.strip() else "", text)

    def shown(self, message: Message, may_be_inline: bool = True) -> Message:
        """A written turn as the template must be given it."""
        if message["role"] != "assistant":
            keys = ("role", "content", *(("name", "tool_call_id") if message["role"] == "tool" else ()))
            return {key: self._codec.shield(message[key]) for key in keys if key in message}
        self.calls.check_count(calls := message.get("tool_calls", ()))
        return self.calls.added(self._shown_text(message, may_be_inline), calls)

    def _shown_text(self, message: Message, may_be_inline: bool) -> Message:
        parts = self.parts(message)
        thinking, answer = self._codec.shield([parts.thinking, parts.answer])
        answer = self.calls.unshielded(answer)
        if not thinking:
            return assistant(answer)
        if parts.thinking != message.get("reasoning_content"):
            if may_be_inline and self._takes_inline:
                return assistant(thinking.join(_THINK_TAGS) + answer)
            thinking, answer = thinking.strip(), answer.lstrip()
        return assistant(answer, thinking) | {"reasoning": thinking}

    def write(self, message: Message, prompt_end: str = "") -> str:
        """What the model must write after a prompt to give this reply, up to its end token."""
        text = self._write(message)
        if not (self.tags and prompt_end):
            return text
        # Some templates open the thinking after a user's turn but not after a tool's, or the other way round.
        usual, state = self.thinking_after(self.prompt), self.thinking_after(prompt_end)
        if (usual, state) == ("open", "free"):
            opener = self.prompt[self.prompt.rindex(self.tags[0]) :]
            return opener + text if self.parts(message).thinking else text.partition(self.tags[1])[2].lstrip()
        if (usual, state) == ("free", "open"):
            is_opened = text.lstrip().startswith(self.tags[0])
            return text.partition(self.tags[0])[2].lstrip() if is_opened else self._after_thinking.lstrip() + text
        return text

    def _write(self, message: Message) -> str:
        state, apart = self.thinking_after(self.prompt), self.shown(message, may_be_inline=False)
        thinking, calls = apart.get("reasoning_content", ""), message.get("tool_calls", ())
        tail, before_end = (self.calls.tail, "") if calls else (self._tail, self._before_end)
        said = self._shown_text(message, False)["content"].strip() if calls else ""
        if thinking and state == "closed":
            raise TemplateRefusal(
                "a reply holds thinking, but its prompt turns thinking off: remove it, or turn it on in chat.options"
            )
        needed = self.tags[1] if self.tags and (thinking or state == "open") else ""
        # gpt-oss closes the thinking and opens the answer with one run of markers, of which a call has only the first.
        closer = next(iter(self._codec.markers_in(needed)), needed) if calls else needed
        for form in (self.shown(message), apart) if self._shows_replies else ():
            body = self._between(self.prompt, form, tail)
            if body is not None and closer in body and thinking.strip() in body and said in body:
                return body + before_end
        # The template shows a finished reply otherwise than it asks for one: it may cut the thinking out.
        bare = {key: value for key, value in apart.items() if not key.startswith("reasoning")}
        answer = self._between(self._head, bare, tail) if self._shows_replies else apart["content"]
        if answer is None:
            raise TemplateRefusal("the model's chat template frames this reply unlike others: change its text")
        if said not in answer:
            raise TemplateRefusal("the model's chat template leaves out the text beside a tool call: remove that text")
        thought = self._before_thinking + thinking.strip() + self._after_thinking if needed else ""
        return thought + answer + before_end

    def read(self, prompt_end: str, text: str, has_tools: bool = False) -> ParsedReply:
        """Takes a sampled reply apart. `text` has no end token."""
        if self.has_channels:
            return ParsedReply(*read_channels(text, has_tools))
        text = text.removesuffix(self._before_end)
        if self.tags and (self.thinking_after(prompt_end) == "open" or text.lstrip().startswith(self.tags[0])):
            thinking, _, answer = text.lstrip().removeprefix(self.tags[0]).partition(self.tags[1])
            return ParsedReply(thinking.strip(), answer.lstrip())
        lead = self._lead if text.startswith(self._lead) else self._lead.lstrip()  # Decoding may drop a first space.
        return ParsedReply("", text.removeprefix(lead))

    def after_reply(
        self, reply: Ids, calls: Sequence[dict[str, Any]], messages: Sequence[Message], tools: Sequence[Tool]
    ) -> str:
        """A template may rewrite earlier turns, so it is shown only a mark, and we keep what follows that.

        An end that the model wrote is not written again.
        """
        end = next((marker for marker, number in self._codec.markers.items() if (number,) == reply[-1:]), "")
        has_results = bool(messages) and messages[0]["role"] == "tool" and self.calls.is_shown
        turns = self.calls.stand_ins(reply, calls, messages) if has_results else [assistant(_ANSWER), *messages]
        text = self._renderer.prompt([*self._renderer.start, *map(self.shown, turns)], tools=tools)
        own, others = (self.calls.ends, self.ends) if has_results else (self.ends, self.calls.ends)
        is_ended = end in own or (end in others and not self.calls.opens_results)
        if has_results:
            return self.calls.after_stand_in(text).removeprefix(self.calls.closing_in_history if is_ended else "")
        return text.partition(_ANSWER)[2].removeprefix(self._closing_in_history if is_ended else "")

    def _probe(self, *turns: Message, asks: bool = False) -> str:
        return self._renderer.attempt([*self._renderer.start, *turns], asks)

    def _between(self, head: str, reply: Message, tail: str) -> str | None:
        text = self._renderer.render([*self._renderer.start, reply], asks=False)
        fits = text.startswith(head) and text[len(head) :].endswith(tail)
        return text[len(head) :].removesuffix(tail) if fits else None

    def _find_thinking(self) -> None:
        self.tags = known_tags(self._renderer.source)
        self._before_thinking = self._after_thinking = ""
        reply = assistant(_ANSWER, _THINKING) | {"reasoning": _THINKING}
        text = self._probe(reply)
        if self.tags and _THINKING not in text:  # Kimi's templates show it only in a reply that makes a call.
            beside = self._probe(reply | {"tool_calls": [tool_call(TOOL_MARK, {}, made_up_id(0))]})
            text = beside if _THINKING + self.tags[1] + _ANSWER in beside else text
        if found := re.match(f"{re.escape(self.prompt)}(.*){_THINKING}(.*){_ANSWER}", text, re.DOTALL):
            self._before_thinking, self._after_thinking = found.groups()
            opener = found[1].strip() or "".join(self._codec.markers_in(self.prompt)[-1:])
            if not self.tags and opener and found[2].strip():
                self.tags = opener, found[2].strip()
        elif self.tags:
            is_open = self.thinking_after(self.prompt) == "open"
            gap = self.prompt[len(self.prompt.rstrip()) :] if is_open else "\n"
            self._before_thinking = "" if is_open else self.tags[0] + gap
            self._after_thinking = gap + self.tags[1] + (2 * gap if self.tags == _THINK_TAGS else "")

        # A template that does not look for thinking in the content puts its own empty thinking before it.
        inline = assistant(f"\n{_THINKING}\n".join(_THINK_TAGS) + _ANSWER)
        self._takes_inline = self.tags == _THINK_TAGS and not any(
            _THINK_TAGS[1] in before or before.count(_THINK_TAGS[0]) > 1
            for part in self._probe(inline, user(USER_MARK), inline).split(USER_MARK)[1:]
            for before in part.split(_THINKING)[:-1]
        )

    def _find_end(self, listed: Collection[str]) -> None:
        """Most templates close a reply. With some, as with GLM's, the model ends it by opening the user's turn."""

        def closers(text: str) -> list[str]:
            markers = self._codec.markers_in(text)
            return markers if markers and text.lstrip().startswith(markers[0]) else []

        onward = self._probe(assistant(_ANSWER), user(USER_MARK), asks=True).partition(_ANSWER)[2]
        onward = onward.partition(USER_MARK)[0]
        always_asks = self._probe(assistant(_ANSWER), asks=True) == self._head + _ANSWER + self._tail
        last = self._tail if closers(self._tail) and not (always_asks and closers(onward)) else onward
        candidates = [marker for marker in closers(last) if marker not in self._after_thinking]
        end = next(iter([marker for marker in candidates if marker in listed and marker in onward] + candidates), "")
        self._before_end = last.partition(end)[0] if end else ""
        other = end if onward.startswith(self._before_end + end) else "".join(closers(onward)[:1])
        self._closing_in_history = onward.partition(other)[0] + other if other else ""
        self.ends = tuple(filter(None, (end, "" if other in self._after_thinking else other)))
        """The control tokens that end a reply. A written one gets the first."""


def known_tags(source: str) -> tuple[str, str] | None:
    """The usual tags around thinking, if this template names one of them."""
    return next((tags for tags in _KNOWN_TAGS if any(tag in source for tag in tags)), None)


def without_end(text: str, ends: Sequence[str], before_end: str = "") -> str:
    """A written reply without the end tokens at its end, as it will be given one."""
    while end := next((end for end in ends if text.rstrip().endswith(end)), None):
        text = text.rstrip().removesuffix(end).removesuffix(before_end)
    return text
