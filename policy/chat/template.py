"""Between turns and token ids. Text is tokenized once, and sampled ids stay as they were sampled."""

import copy
import datetime
import functools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nibble.core.messages import Ids
from nibble.core.turns import Message, Tool, assistant, system_turn, user
from nibble.policy.chat.call_reader import find_syntax, read_calls
from nibble.policy.chat.channels import as_history, with_one_text
from nibble.policy.chat.codec import Codec
from nibble.policy.chat.markers import find_markers, listed_ends
from nibble.policy.chat.rendering import (
    PROBE_TOOL,
    USER_MARK,
    Renderer,
    TemplateRefusal,
    check_options,
    dated,
    in_own_terms,
)
from nibble.policy.chat.replies import ParsedReply, ReplyFormat, known_tags, without_end
from nibble.policy.chat.settings import ChatSettings
from nibble.policy.chat.tokenizer import load_tokenizer

__all__ = ["ChatTemplate", "Message", "ParsedReply", "TemplateRefusal", "assistant", "system_turn", "user"]

_TAIL_TOKENS = 24  # Enough for a prompt's last tag and the spaces after it, at a byte a token.


class ChatTemplate:
    """The base's tokenizer and chat template. Without a template, each text is its own prompt as it stands.

    Any thread may use it. Only the template writes control tokens: a marker in a turn's text is spelt out.
    """

    def __init__(self, folder: Path, chat: ChatSettings | None = None) -> None:
        chat = chat or ChatSettings()
        self.system = chat.system or ""
        self._tokenizer = load_tokenizer(folder, chat.template_text())
        day = chat.date or datetime.date.today()  # What is learnt of the template must still hold after midnight.
        self._source = dated(self._tokenizer.get_chat_template(), day) if self._tokenizer.chat_template else ""
        # A base may have a second template, named tool_use.
        self._tool_source = self._source and dated(self._tokenizer.get_chat_template(tools=[PROBE_TOOL]), day)
        options = in_own_terms(self._source, {"enable_thinking": False} | chat.options)
        check_options(self._tokenizer, self._source, options, "chat.options")
        self._renderer = Renderer(self._tokenizer, self._source, options)

        listed = listed_ends(folder, self._tokenizer)
        markers = find_markers(self._tokenizer, self._renderer, self._source + self._tool_source, listed)
        self.codec = Codec(self._tokenizer, markers, known_tags(self._source) or ())
        self._listed_ends = [marker for marker, number in self.codec.markers.items() if number in listed]
        self._format = ReplyFormat(self._renderer, self.codec, self._listed_ends) if self._source else None
        own_ends = [markers[end] for end in self._format.ends] if self._format else []
        call_ends = [markers[end] for end in self._format.calls.ends] if self._format else []
        self.end: Ids = (*own_ends, *listed)[:1]
        """The token that a written reply ends with, if the base has one."""
        self.stop_ids = frozenset((*own_ends, *call_ends, *listed))
        """They are the same with any tools."""
        self.tools: Sequence[Tool] = ()
        self._shown_tools: Sequence[Tool] = ()
        self._changed: dict[str, Any] = {}
        self._variants = functools.lru_cache(maxsize=256)(self._make_variant)
        self._switch = functools.lru_cache(maxsize=512)(Renderer.switch)
        self._syntax = functools.lru_cache(maxsize=256)(
            functools.partial(find_syntax, response_template=getattr(self._tokenizer, "response_template", None))
        )

    @property
    def has_template(self) -> bool:
        return self._format is not None

    def with_tools(self, tools: Sequence[Tool], reads_calls: bool = True) -> "ChatTemplate":
        """This template with these tools in its prompts. SFT only writes calls, so it needs no way to read them."""
        if not tools:
            return self
        if not self._format:
            raise TemplateRefusal(
                "the base has no chat template to show the tools: set chat.template, or remove the tools"
            )
        template = self._variant({"tools": [PROBE_TOOL]}, tools)
        if reads_calls:
            self._syntax(template._format)
        return template

    def system_with(self, own: str | None) -> str:
        """An episode's system prompt: the recipe's, and then the environment's `own`."""
        return "\n\n".join(filter(None, (self.system, own)))

    def encode(self, text: str, special_tokens: bool = False) -> Ids:
        """Plain text. `special_tokens` adds those that the tokenizer puts around a text."""
        return self.codec.encode(self.codec.shield(text), special_tokens)

    def opening(self, messages: Sequence[Message], may_be_templated: bool = False) -> Ids:
        """The prompt for the first reply.

        `may_be_templated` is for a task's own prompt, which is used as it is if it has been through the template.
        """
        *before, last = (message["content"] for message in messages)
        if not self._format:
            text, start = "".join((*before, last)), self._tokenizer.bos_token
            if may_be_templated and start and self.encode("", True)[:1] == (self._tokenizer.bos_token_id,):
                text = text.removeprefix(start)
            return self.encode(text, special_tokens=True)
        if may_be_templated and self.is_templated(last, refuses_doubt=True):
            if not all(text.strip() in last for text in before):
                raise TemplateRefusal(
                    "the prompt is already templated, so the system prompt has no place in it: "
                    "remove the system prompt, or give the prompt as plain text"
                )
            if not all(tool["function"]["name"] in last for tool in self.tools):
                raise TemplateRefusal(
                    "the prompt is already templated, so the tools have no place in it: give the prompt as plain text"
                )
            return self.codec.encode(last)
        return self.codec.encode(self.prompt_text(messages))

    def follow_up(self, reply: Ids, messages: Sequence[Message], calls: Sequence[dict[str, Any]] = ()) -> Ids:
        """What comes between `reply` and the next one. `calls` are the reply's, which `messages` may answer."""
        if not self._format:
            return self.codec.following(reply, self.codec.shield("".join(turn["content"] for turn in messages)))
        return self.codec.following(reply, self._format.after_reply(reply, calls, messages, self._shown_tools))

    def continued(self, ids: Ids, reply: Ids, messages: Sequence[Message], calls: Sequence[dict[str, Any]] = ()) -> Ids:
        """The whole prompt for the next reply. `ids` end with `reply`, and the prompt begins with them.

        gpt-oss is the exception. The token that ends its answer is never an input, so its history is rewritten.
        """
        if self._format and self._format.has_channels and messages[0]["role"] != "tool" and ids[-1:] != self.call_end:
            ids = reply = as_history(ids[:-1] if ids[-1] in self.stop_ids else ids, self.codec)
        return ids + self.follow_up(reply, messages, calls)

    def with_call_ids(self, messages: Sequence[Message]) -> list[Message]:
        """A written conversation, with ids such as the model gives its calls."""
        return self._format.calls.with_ids(messages) if self._format else list(messages)

    def written_reply(self, prompt: Ids, text: str, thinking: str = "") -> Ids:
        """A teacher's reply to `prompt`, with the token that ends a turn. `text` may hold the thinking, in tags."""
        return self.written_message(prompt, assistant(text, thinking))

    def written_message(self, prompt: Ids, message: Message) -> Ids:
        """The ids that the model would sample after `prompt` to give this reply, with its end token."""
        text = self._mode_of(prompt).reply_text(message, self.codec.decode(prompt[-_TAIL_TOKENS:]))
        return self.codec.following(prompt, text) + (self.call_end if message.get("tool_calls") else self.end)

    @property
    def call_end(self) -> Ids:
        """The token that a written reply ends with if it calls a tool."""
        ends = self._format.calls.ends if self._format else ()
        return (self.codec.markers[ends[0]],) if ends else self.end

    def read(self, prompt: Ids, reply: Ids) -> ParsedReply:
        """A sampled reply's thinking and answer, and with tools its calls. Unclosed thinking leaves no answer."""
        text = self.codec.decode(tuple(token for token in reply if token not in self.stop_ids))
        if not self._format:
            return ParsedReply("", text)
        prompt_end = self.codec.decode(prompt[-_TAIL_TOKENS:]) if self._format.tags else ""
        if not self.tools:
            return self._format.read(prompt_end, text)
        is_ended = bool(reply) and reply[-1] in self.stop_ids
        return read_calls(self._format, self._syntax(self._format), self.tools, prompt_end, text, is_ended)

    def prompt_text(self, messages: Sequence[Message], documents: Sequence[Any] = ()) -> str:
        """The template's prompt after written turns, for `codec`."""
        assert self._format
        if self._format.has_channels:
            messages = [*map(with_one_text, messages)]
        turns = [*map(self._format.shown, self.with_call_ids(messages))]
        return self._renderer.prompt(turns, self.codec.shield(list(documents)), self._shown_tools)

    def reply_text(self, reply: Message, prompt: str = "") -> str:
        """A written reply as the model would write it, for `codec`, without its end token."""
        if self._format:
            return self._format.write(reply, prompt)
        if reply.get("tool_calls"):
            raise TemplateRefusal("the base has no chat template to place tool_calls: write them into the content")
        if reply.get("reasoning_content"):
            raise TemplateRefusal(
                "the base has no chat template to place a reply's thinking: write it into the content"
            )
        return self.codec.shield(without_end(reply["content"], self._listed_ends))

    def for_replies(self, replies: Sequence[Message], options: dict[str, Any]) -> "ChatTemplate":
        """This template with a row's own `options`, and with thinking on if any of these written replies has some."""
        if options := in_own_terms(self._source, options):
            check_options(self._tokenizer, self._source, options, "chat_template_kwargs")
        template = self._with(self.codec.shield(options))
        if not (self._format and any(self._format.parts(reply).thinking for reply in replies)):
            return template
        switch = self._switch(template._renderer, True)
        if against := sorted(switch.keys() & options.keys()):
            raise TemplateRefusal(f"a reply holds thinking, but the row's {against[0]} turns it off: remove one")
        return template._with(switch)

    def is_templated(self, text: str, refuses_doubt: bool = False) -> bool:
        """Whether `text` begins and ends as the template's prompts do, with thinking on or off."""
        if not self._format:
            return False
        head = self._format.prompt.partition(USER_MARK)[0]
        start = next((head.partition(marker)[0] + marker for marker in self.codec.markers_in(head)), head.strip())
        endings = tuple(mode._ending for mode in self._modes() if mode._ending.strip())
        if start and text.startswith(start) and text.endswith(endings):
            return True
        markers, bare = self.codec.markers_in(text), text.strip()
        head = head.removeprefix(self._tokenizer.bos_token or "").strip()
        has_markers = len(markers) > 1 and bare.startswith(markers[0]) and markers[0] in start + head
        has_frame = head and bare.startswith(head) and bare.endswith(tuple(map(str.strip, endings)))
        if refuses_doubt and (has_markers or has_frame):
            raise TemplateRefusal(
                f"the prompt {text!r:.80} seems templated, but does not begin and end as the model's chat template "
                "would have it: give it as plain text, or as apply_chat_template(add_generation_prompt=True) writes it"
            )
        return False

    @property
    def _ending(self) -> str:
        return self._format.prompt.rpartition(USER_MARK)[2] if self._format else ""

    def _modes(self) -> list["ChatTemplate"]:
        return [self, *(self._with(self._switch(self._renderer, on)) for on in (True, False))]

    def _mode_of(self, prompt: Ids) -> "ChatTemplate":
        """A prompt that came templated may have thinking on where the recipe has it off, or the other way round."""
        if not (self._format and self._format.tags and prompt):
            return self
        state = self._format.thinking_after(self.codec.decode(prompt[-_TAIL_TOKENS:]))
        return next((mode for mode in self._modes() if self._format.thinking_after(mode._ending) == state), self)

    def _with(self, options: dict[str, Any]) -> "ChatTemplate":
        return self._variant(options, self.tools) if options and self._format else self

    def _variant(self, options: dict[str, Any], tools: Sequence[Tool]) -> "ChatTemplate":
        changed = dict(sorted((self._changed | options).items()))
        return self._variants(json.dumps(changed), json.dumps(list(tools)) if tools else "")

    def _make_variant(self, changed: str, tools: str) -> "ChatTemplate":
        if tools:
            variant = copy.copy(self._variants(changed, ""))
            variant.tools = json.loads(tools)
            variant._shown_tools = variant._renderer.acceptable(self.codec.shield(variant.tools))
            return variant
        variant = copy.copy(self)
        variant._changed = json.loads(changed)
        source = self._tool_source if variant._changed.get("tools") == [PROBE_TOOL] else self._source
        variant._renderer = Renderer(self._tokenizer, source, self._renderer.options | variant._changed)
        variant._format = ReplyFormat(variant._renderer, self.codec, self._listed_ends)
        return variant
