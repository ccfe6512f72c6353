"""Between text and token ids. Text is tokenized once, and sampled ids stay as they were sampled."""

import functools
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from policy.errors import InputError
from policy.files import read_json
from policy.messages import Ids

Message = dict[str, str]
_REPLY_MARK = "NIBBLE0REPLY0MARK"


class Dialogue:
    """Goes through the model's chat template. Without one, each text is its own prompt as it stands."""

    def __init__(self, folder: Path) -> None:
        from transformers import AutoTokenizer

        if not (folder / "tokenizer.json").is_file():
            raise InputError(f"{folder} has no tokenizer.json: add it, or train only on rows of input_ids and labels")
        self._tokenizer: Any = AutoTokenizer.from_pretrained(folder)
        self._lock = threading.Lock()  # A tokenizer changes its own settings as it encodes.
        configs = [
            read_json(path) for name in ("config", "generation_config") if (path := folder / f"{name}.json").exists()
        ]
        listed = [self._tokenizer.eos_token_id, *(config.get("eos_token_id") for config in configs)]
        self._ends = [
            end for ends in listed if ends is not None for end in (ends if isinstance(ends, list) else [ends])
        ]
        self.stop_ids = frozenset(self._ends)
        self.encode = functools.lru_cache(maxsize=4096)(self._encode)
        self.decode = functools.lru_cache(maxsize=4096)(self._decode)

    def opening(self, messages: Sequence[Message]) -> Ids:
        """The prompt for the first reply."""
        if self._tokenizer.chat_template:
            return self.encode(self._render(messages))
        return self.encode("".join(message["content"] for message in messages), special_tokens=True)

    def follow_up(self, reply: Ids, messages: Sequence[Message]) -> Ids:
        """What comes between `reply` and the next one."""
        if not self._tokenizer.chat_template:
            return self.encode("".join(message["content"] for message in messages))
        # A template may rewrite earlier turns, so it is shown only a mark, and we keep what follows that.
        ids = self.encode(
            self._render([user("."), {"role": "assistant", "content": _REPLY_MARK}, *messages]).split(_REPLY_MARK)[1]
        )
        return ids[1:] if reply[-1] == ids[0] and ids[0] in self.stop_ids else ids

    def written_reply(self, text: str) -> Ids:
        """A teacher's reply, with the token that ends a turn."""
        after = self.follow_up((-1,), [user(".")])[:1]
        return self.encode(text) + (after if self.stop_ids & set(after) else tuple(self._ends[:1]))

    def _render(self, messages: Sequence[Message]) -> str:
        return self._tokenizer.apply_chat_template(
            list(messages), tokenize=False, add_generation_prompt=True, enable_thinking=False
        )

    def _encode(self, text: str, special_tokens: bool = False) -> Ids:
        with self._lock:
            return tuple(self._tokenizer.encode(text, add_special_tokens=special_tokens))

    def _decode(self, reply: Ids) -> str:
        with self._lock:
            return self._tokenizer.decode([token for token in reply if token not in self.stop_ids])


def user(text: str) -> Message:
    return {"role": "user", "content": text}
