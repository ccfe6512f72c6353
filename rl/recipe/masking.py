"""Telling which of a recipe's values are secrets, and keeping those out of all that is shown, stored or sent."""

import json
import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from typing import Any, TextIO, cast
from urllib.parse import quote, quote_plus

from nibble.core.errors import CheckFailed, InputError
from nibble.core.progress import log

MASK = "<masked>"

_SECRET_WORD = re.compile(
    r"\w*(token|secrets?|passw(or)?ds?)|(api|access|secret|private)keys?|key|pwd|passphrase"
    r"|cred(ential)?s?|auth(orization)?|cookies?"
)
_OF_DATA = re.compile(
    r"\b(answer|question|prompt|label|target|input|output|text|reward|sort|group|cache|id|info"
    r"|eos|bos|pad|unk|sep|mask|stop|start|end|think|special|per) (key|token)\b"
    r"|\b(key|token) (?!(for|of|id|value)\b)"
)
_ABOUT_A_SECRET = re.compile(r"\b(file|path|dir|env|var|variable|name|column|field|word|number|type|mode|url|budget)$")
_IN_TEXT = (
    re.compile(r"://[^/\s:@]*:(?P<value>[^/\s]+)@"),
    re.compile(r"://(?P<value>[^/\s:@]{16,})@"),
    re.compile(r"(?:[?&;]|(?<!\S)--)(?P<name>[\w-]{1,64})=(?P<value>[^\s&;'\"]+)"),
    re.compile(r"\bBearer (?![a-z]{1,15}\b(?!-))(?P<value>[^\s'\"]+)"),
)
_SHORTEST, _LONGEST_WORD = 6, 9

_stand_ins: dict[str, str] = {}
"""What is shown in place of each secret that this process has read."""


def names_a_secret(*names: object) -> bool:
    """`api_key`, `HF_TOKEN` and `dbPassword` do. `max_tokens`, `answer_key` and `key_color` do not."""
    for name in names:
        spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(name)[:200]).lower()
        words = " ".join(re.findall(r"[a-z]+", spaced)).replace("api key", "apikey")
        if not _ABOUT_A_SECRET.search(words) and any(map(_SECRET_WORD.fullmatch, _OF_DATA.sub("", words).split())):
            return True
    return False


def masked(value: Any, is_secret: bool = False) -> Any:
    """Plain values, without the secrets that their names or their form give away. Those are hidden from then on."""
    if isinstance(value, dict):
        return {name: masked(item, is_secret or names_a_secret(name)) for name, item in value.items()}
    if isinstance(value, list | tuple):
        flags = [isinstance(item, str) and re.fullmatch(r"--[\w-]+", item) and names_a_secret(item) for item in value]
        return [masked(item, is_secret or bool(flag)) for item, flag in zip(value, [False, *flags], strict=False)]
    if not (isinstance(value, str) and value):
        return MASK if is_secret and isinstance(value, bytes) else value
    if is_secret:
        return _mask(value)
    for pattern in _IN_TEXT:
        value = pattern.sub(_mask_found, value)
    return value


def remember(value: str, stand_in: str = MASK, is_certain: bool = False) -> None:
    """A path or a short word turns up in other text by chance, so it is hidden there only if it `is_certain`."""
    is_common = (value.isalpha() and len(value) <= _LONGEST_WORD) or re.fullmatch(r"[\d.]{1,9}", value)
    if len(value) >= _SHORTEST and not os.path.exists(value) and (is_certain or not is_common):
        encoded = value.encode(errors="surrogateescape")
        for spelling in (value, repr(value)[1:-1], json.dumps(value)[1:-1], quote(encoded), quote_plus(encoded)):
            if stand_in != MASK or spelling not in _stand_ins:
                _stand_ins[spelling] = stand_in


def hidden(value: Any, only_masked: bool = False) -> Any:
    """Text, or plain values, without the secrets that this process has read. An environment may repeat one anywhere."""
    if isinstance(value, dict):
        return {name: hidden(item, only_masked) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [hidden(item, only_masked) for item in value]
    known = [secret for secret, stand_in in list(_stand_ins.items()) if stand_in == MASK or not only_masked]
    if isinstance(value, str) and (found := [secret for secret in known if secret in value]):
        longest_first = "|".join(map(re.escape, sorted(found, key=len, reverse=True)))
        return re.sub(longest_first, lambda match: _stand_ins[match[0]], value)
    return value


@contextmanager
def secrets_hidden() -> Iterator[None]:
    """In the log, in errors, and on stderr, where Ray repeats what the actors print."""
    for name, value in os.environ.items():  # A reward function reads its key from there.
        if names_a_secret(name):
            remember(value, f"${{oc.env:{name}}}")
    log.addFilter(_hide_in_record)
    try:
        with redirect_stderr(cast(TextIO, HidingStream(sys.stderr))):
            yield
    except (InputError, CheckFailed) as error:
        error.args = tuple(hidden(error.args))
        raise


class HidingStream:
    """A text stream that writes no secret."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(hidden(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _hide_in_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = hidden(record.getMessage()), None
    return True


def _mask(secret: str) -> str:
    if secret == MASK or re.search(r"\$\{[\w.]+[:}]", secret):  # A reference is none, but its default is.
        return re.sub(r"(\$\{oc\.env:\w+),[^${}]*\}", r"\1}", secret)
    remember(secret.removeprefix("Bearer "))
    return MASK


def _mask_found(found: re.Match[str]) -> str:
    if not names_a_secret(found.groupdict().get("name", "secret")):
        return found[0]
    start, end = (place - found.start() for place in found.span("value"))
    return found[0][:start] + _mask(found["value"]) + found[0][end:]
