"""Text to ids, with only the template's own markers as control tokens.

transformers' `sanitize_control_tokens` does not serve. It takes only whole conversations, and it leaves a `</think>`
in the text for the template to cut at.
"""

import functools
import json
import re
import secrets
import threading
from collections.abc import Collection, Iterable
from typing import Any

from nibble.core.messages import Ids

_SHIELD = "\ud800"  # A lone surrogate, which no valid text holds.
_ESCAPED_SHIELD = r"\ud800"
_CONTEXT_TOKENS = 4


class Codec:
    """A tokenizer that any thread may use. A marker in a text becomes its control token unless it was shielded.

    `hidden` are strings that are shielded too, because the template would act on them.
    """

    def __init__(self, tokenizer: Any, markers: dict[str, int], hidden: Collection[str] = ()) -> None:
        self.markers = markers
        self._tokenizer, self._lock = tokenizer, threading.Lock()  # A tokenizer changes its settings as it encodes.
        self._live = re.compile(f"(?:{_any_of(markers)})(?!{_SHIELD})")
        self._to_shield = re.compile(_any_of({*markers, *hidden, _ESCAPED_SHIELD}))
        self._alias_prefix = secrets.token_hex(8)
        self.encode = functools.lru_cache(maxsize=4096)(self._encode)
        self.decode = functools.lru_cache(maxsize=4096)(self._decode)

    def shield(self, value: Any) -> Any:
        """`value` with the markers in its strings hidden from the template and the tokenizer, to be spelt out."""
        if isinstance(value, str):
            return self._to_shield.sub(lambda found: _SHIELD.join(found[0]) + _SHIELD, value.replace(_SHIELD, "\ufffd"))
        if isinstance(value, dict):
            return {self.shield(key): self.shield(item) for key, item in value.items()}
        return [self.shield(item) for item in value] if isinstance(value, list) else value

    def markers_in(self, text: str) -> list[str]:
        return self._live.findall(text)

    def following(self, before: Ids, text: str) -> Ids:
        """The ids of `text` after ids that cannot change. Encoded alone, it might get a space in front."""
        for context in (self.decode(before[-_CONTEXT_TOKENS:]), "\n", "."):
            known, joined = self.encode(context), self.encode(context + text)
            if joined[: len(known)] == known:
                return joined[len(known) :]
        return self.encode(text)

    def extended(self, ids: Ids, text: str, more: str) -> tuple[Ids, int]:
        """The ids of `text + more`, given the `ids` of `text`, and how many of those are unchanged."""
        start = max((found.start() for found in self._live.finditer(text)), default=0)
        old = self._encode(text[start:])  # No token reaches across a marker, so what comes before one stays.
        if ids[len(ids) - len(old) :] != old:
            start, old = 0, ids
        kept, new = len(ids) - len(old), self._encode(text[start:] + more)
        same = next((at for at, token in enumerate(old) if new[at : at + 1] != (token,)), len(old))
        return ids[:kept] + new, kept + same

    def _encode(self, text: str, special_tokens: bool = False) -> Ids:
        with self._lock:
            if _SHIELD not in text:
                return tuple(self._tokenizer.encode(text, add_special_tokens=special_tokens))
            text = self._live.sub(lambda found: self._alias(found[0]), text).replace(_SHIELD, "")
            return tuple(self._with_aliases.encode(text, add_special_tokens=special_tokens).ids)

    def _decode(self, ids: Ids) -> str:
        with self._lock:
            return self._tokenizer.decode(list(ids), clean_up_tokenization_spaces=False)

    def _alias(self, token: str) -> str:
        return f"<{self._alias_prefix}:{self.markers[token]}>" if token in self.markers else token

    @functools.cached_property
    def _with_aliases(self) -> Any:
        """A copy of the tokenizer that knows each control token only by a name that no text holds."""
        from tokenizers import Tokenizer

        spec = json.loads(self._tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
        for token in spec["added_tokens"]:
            token["content"] = self._alias(token["content"])
        model = spec["model"]  # Its vocabulary may hold the markers too, and would then make them from plain text.
        if isinstance(model["vocab"], dict):
            model["vocab"] = {self._alias(piece): number for piece, number in model["vocab"].items()}
        else:
            model["vocab"] = [(self._alias(piece), score) for piece, score in model["vocab"]]
        if model.get("unk_token"):
            model["unk_token"] = self._alias(model["unk_token"])
        if "merges" in model:
            model["merges"] = [pair for pair in model["merges"] if not self.markers.keys() & {*pair, "".join(pair)}]
        return Tokenizer.from_str(json.dumps(spec))


def with_shields_restored(rendered: str) -> str:
    """A template escapes the shield where it prints a list or a dict in Python's form, or as JSON in ASCII."""
    return re.sub(rf"{re.escape(_ESCAPED_SHIELD)}(?!\\ud[c-f])", _SHIELD, rendered)


def unshielded(text: str) -> str:
    return text.replace(_SHIELD, "")


def _any_of(strings: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(strings, key=len, reverse=True))) or "(?!)"
