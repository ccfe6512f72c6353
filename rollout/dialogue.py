"""Between text and token ids. Text is tokenized once, and sampled ids stay as they were sampled."""

import functools
import inspect
import re
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from policy.errors import InputError
from policy.files import read_json
from policy.messages import Ids
from rollout.settings import ChatSettings

Message = dict[str, Any]
_REPLY_MARK = "NIBBLE0REPLY0MARK"


class TemplateRefusal(InputError):
    """The chat template cannot render these turns."""


class Dialogue:
    """Goes through the model's chat template. Without one, each text is its own prompt as it stands."""

    def __init__(self, folder: Path, chat: ChatSettings | None = None) -> None:
        from transformers import AutoTokenizer

        if not (folder / "tokenizer.json").is_file():
            raise InputError(f"{folder} has no tokenizer.json: add it, or train only on rows of input_ids and labels")
        self._tokenizer: Any = AutoTokenizer.from_pretrained(folder)
        self._lock = threading.Lock()  # A tokenizer changes its own settings as it encodes.
        self.encode = functools.lru_cache(maxsize=4096)(self._encode)
        self.decode = functools.lru_cache(maxsize=4096)(self._decode)
        chat = chat or ChatSettings()
        self._check_options(chat.options)
        self.system, self._options = chat.system or "", {"enable_thinking": False} | chat.options

        configs = [
            read_json(path) for name in ("config", "generation_config") if (path := folder / f"{name}.json").exists()
        ]
        listed = [self._tokenizer.eos_token_id, *(config.get("eos_token_id") for config in configs)]
        ends = [end for ends in listed if ends is not None for end in (ends if isinstance(ends, list) else [ends])]
        self._turn_end = self._templates_end(ends)  # Some configs leave it out.
        self._ends = (*self._turn_end, *ends)
        self.stop_ids = frozenset(self._ends)

    def system_with(self, own: str | None) -> str:
        """An episode's system prompt: the recipe's, and then the environment's `own`."""
        return "\n\n".join(filter(None, (self.system, own)))

    def opening(self, messages: Sequence[Message]) -> Ids:
        """The prompt for the first reply."""
        if self._tokenizer.chat_template:
            return self.encode(self._render(messages))
        return self.encode("".join(message["content"] for message in messages), special_tokens=True)

    def follow_up(self, reply: Ids, messages: Sequence[Message]) -> Ids:
        """What comes between `reply` and the next one."""
        if not self._tokenizer.chat_template:
            return self.encode("".join(message["content"] for message in messages))
        text = self._after_reply(messages)
        # The text keeps its end token while it is encoded, as some tokenizers treat a text's start otherwise.
        ids = self.encode(text.lstrip())
        return ids[1:] if reply[-1:] == ids[:1] == self._turn_end else self.encode(text)

    def written_reply(self, text: str) -> Ids:
        """A teacher's reply, with the token that ends a turn."""
        return self.encode(text) + self._ends[:1]

    def _after_reply(self, messages: Sequence[Message]) -> str:
        """A template may rewrite earlier turns, so it is shown only a mark, and we keep what follows that."""
        _, mark, after = self._render([user("."), assistant(_REPLY_MARK), *messages]).partition(_REPLY_MARK)
        if not mark:
            raise TemplateRefusal("the model's chat template leaves out earlier replies: use one that shows them")
        return after

    def _templates_end(self, listed: Sequence[int]) -> Ids:
        """The control token with which the template closes a reply, if it has one."""
        try:
            first = self.encode(self._after_reply([user(".")]).lstrip())[:1] if self._tokenizer.chat_template else ()
        except TemplateRefusal:  # It may serve for one turn even so, and will raise again if it is asked for two.
            return ()
        controls = {number for number, token in self._tokenizer.added_tokens_decoder.items() if token.special}
        return first if {*first} <= {*controls, *listed} else ()

    def _check_options(self, options: dict[str, Any]) -> None:
        """A template takes any variable, so a misspelt one would do nothing."""
        words = set(re.findall(r"\w+", str(self._tokenizer.chat_template or "")))
        ours = {"messages", *inspect.signature(self._tokenizer.apply_chat_template).parameters} - {"tools", "documents"}
        for name, value in options.items():
            if name in ours:
                raise InputError(f"chat.options.{name} is for nibble to set: remove it")
            if name not in words and (name, value) != ("enable_thinking", False):
                raise InputError(f"the base has no chat template that reads {name}: correct chat.options")

    def _render(self, messages: Sequence[Message]) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                list(messages), tokenize=False, add_generation_prompt=True, **self._options
            )
        except TemplateError as error:
            raise TemplateRefusal(
                f"the model's chat template refuses these turns ({error}): change them, or the recipe's chat section"
            ) from None

    def _encode(self, text: str, special_tokens: bool = False) -> Ids:
        with self._lock:
            return tuple(self._tokenizer.encode(text, add_special_tokens=special_tokens))

    def _decode(self, reply: Ids) -> str:
        with self._lock:
            return self._tokenizer.decode([token for token in reply if token not in self.stop_ids])


def user(text: str) -> Message:
    return {"role": "user", "content": text}


def assistant(text: str) -> Message:
    return {"role": "assistant", "content": text}


def system_turn(text: str) -> list[Message]:
    return [{"role": "system", "content": text}] if text else []
