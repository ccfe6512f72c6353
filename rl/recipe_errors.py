"""Saying what is wrong with a recipe, and where that was written."""

import re
import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from omegaconf._key_path import split_key
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException
from pydantic import ValidationError

from policy.errors import InputError
from rl.recipe_keys import Key, may_hold_secret, nearest_keys, takes_one_value
from rl.recipe_limits import Refused

_MOST_SHOWN = 10
_MENDS = {"model_type": "write a section, as {key: value}", "tuple_type": "write a list, as [a, b]"}
_brief = reprlib.Repr(maxstring=100).repr


class Places:
    """For each key, the file and line or the override that set it."""

    def __init__(self, lines: dict[Key, str]) -> None:
        self._places = dict(lines)
        self._overrides: dict[Key, str] = {}

    def override(self, key: Key, name: str) -> None:
        kept = {other: place for other, place in self._places.items() if other[: len(key)] != key}
        self._places = {key[:length]: name for length in range(1, len(key) + 1)} | kept
        self._overrides[key] = name

    def of(self, key: Key) -> str:
        return self._places[key] if key in self._places else self.of(key[:-1])

    def of_section(self, key: Key) -> str:
        """A rule that spans a section's keys may have been broken by any override in it."""
        inside = [name for other, name in self._overrides.items() if other[: len(key)] == key]
        return ", with ".join(dict.fromkeys([self.of(key), *inside[-_MOST_SHOWN:]]))

    @contextmanager
    def explaining(self, key: Key) -> Iterator[None]:
        """Turns what OmegaConf raises while it works on `key` into an `InputError`."""
        try:
            yield
        except Refused as error:
            raise InputError(f"{self.of(key)}: {error}") from None
        except RecursionError:
            raise InputError(
                f"{self.of(key)}: too many references lead to each other: write the value itself"
            ) from None
        except OmegaConfBaseException as error:
            key = key or tuple(split_key(str(error.full_key or "")))
            if isinstance(error, MissingMandatoryValue):
                raise InputError(f"{self.of(key)}: {_dotted(key)} is ???: give it a value") from None
            cause = "" if may_hold_secret(key) else f" ({str(error).splitlines()[0][:200]})"
            raise InputError(
                f"{self.of(key)}: cannot read {_dotted(key)}{cause}: correct it, or write \\${{ for a plain ${{"
            ) from None


def override_name(key: Key, text: str) -> str:
    is_plain = re.fullmatch(r"[^\s\[{@]{0,100}", text) and text.isprintable()
    return f"the override {_dotted(key)}={text if is_plain and not may_hold_secret(key) else '...'}"


def explain(error: ValidationError, places: Places, written: Any) -> str:
    """`written` has its references unresolved, as one may bring in a secret."""
    problems: dict[Key, list[Any]] = {}
    for problem in error.errors():
        key = tuple(map(str, problem["loc"]))
        if takes_one_value(key[:-1]):
            key = key[:-1]  # Pydantic reports each member of a union under a name of its own.
        if not (problem["type"] == "too_short" and (*key, "0") in problems):  # Its bad items were not counted.
            problems.setdefault(key, []).append(problem)
    lines = [_explain(key, found, places, written) for key, found in list(problems.items())[:_MOST_SHOWN]]
    if len(problems) > _MOST_SHOWN:
        lines.append(f"and {len(problems) - _MOST_SHOWN} more")
    return "\n  ".join(["the recipe is not valid:", *lines])


def _explain(key: Key, problems: list[Any], places: Places, written: Any) -> str:
    kind, value, name = problems[0]["type"], problems[0]["input"], _dotted(key)
    if kind in ("extra_forbidden", "invalid_key"):
        nearest = " or ".join(map(_dotted, nearest_keys(key)))
        mend = "in a file, indent each part under the last" if nearest == name else f"did you mean {nearest}?"
        return f"{places.of(key)}: {name} is not a recipe key: {mend}"
    if kind == "missing":
        return f"{places.of(key)}: {name} is required: add it"
    message = ", or ".join(problem["msg"].removeprefix("Value error, ") for problem in problems)
    message = _MENDS.get(kind, message)
    if isinstance(value, dict):
        return f"{places.of_section(key)}: {name}{': ' * bool(key)}{message}"
    if may_hold_secret(key) or isinstance(value, list):
        return f"{places.of(key)}: {name}: {message}"
    for part in problems[0]["loc"][: len(key)]:
        if isinstance(written, list) or (isinstance(written, dict) and part in written):
            written = written[part]
    return f"{places.of(key)}: {name} is {'null' if written is None else _brief(written)}: {message}"


def _dotted(key: Key) -> str:
    name = ".".join(key)[:200]
    # With no space after its colon, a value becomes part of its key.
    return re.sub(r"[:=].*", "...", name) if may_hold_secret(key) else name
