"""Saying what is wrong with a recipe, and where that was written, without repeating a secret."""

import re
import reprlib
from collections.abc import Iterator
from typing import Any

from pydantic import ValidationError

from nibble.core.errors import InputError
from nibble.rl.recipe.foreign_keys import VERL_SECTIONS, foreign_hint
from nibble.rl.recipe.keys import Key, may_hold_secret, nearest_keys, takes_one_value
from nibble.rl.recipe.masking import hidden, masked
from nibble.rl.recipe.schema import Recipe

_MENDS = {"model_type": "write a section, as {key: value}", "tuple_type": "write a list, as [a, b]"}
_UNLIKE_ANY = "nibble has no key like it: remove it, or look in docs/keys.md"


class Places(dict[Key, str]):
    """For each key, the file and line or the override that set it."""

    def of(self, key: Key) -> str:
        return self[key] if key in self else self.of(key[:-1])


def dotted(key: Key) -> str:
    """With no space after its colon, a value becomes part of its key."""
    return re.sub(r"[:=].*", "...", ".".join(key)) if may_hold_secret(key) else ".".join(key)


def validated(values: Any, written: Any, places: Places) -> Recipe:
    """Errors quote `written`, whose references are unresolved, as one may bring in a secret."""
    try:
        return Recipe.model_validate(values)
    except ValidationError as error:
        problems: dict[Key, list[Any]] = {}
        for problem in error.errors():
            key = tuple(map(str, problem["loc"]))
            if not (problem["type"] == "too_short" and (*key, "0") in problems):  # Its bad items were not counted.
                # Pydantic reports each member of a union under a name of its own.
                problems.setdefault(key[:-1] if takes_one_value(key[:-1]) else key, []).append(problem)
    lines = []
    for key, found in problems.items():
        if found[0]["type"] in ("extra_forbidden", "invalid_key"):
            mends = _mends_of_unknown(key, found[0]["input"])
            lines += [f"{places.of(own)}: {dotted(own)} is not a recipe key: {mend}" for own, mend in mends]
        else:
            lines.append(places.of(key) + _explain(key, found, written, places))
    raise InputError(hidden("\n  ".join(["the recipe is not valid:", *lines])))


def _mends_of_unknown(key: Key, value: Any, may_be_typo: bool = True) -> Iterator[tuple[Key, str]]:
    """An unknown section may be another tool's, so the keys inside it get their own."""
    parts = tuple(".".join(key).lstrip("+").split("."))  # Hydra adds a key with a +.
    inside = value if isinstance(value, dict) else {}
    nearest = " or ".join(map(dotted, nearest_keys(parts))) if may_be_typo and parts[0] not in VERL_SECTIONS else ""
    if nearest == dotted(key):
        yield key, "in a file, indent each part under the last, and in a dict, nest them"
    elif not (inside and parts[-1] in VERL_SECTIONS) and (hint := foreign_hint(parts)):
        yield key, hint
    else:
        if nearest or not inside:
            yield key, f"did you mean {nearest}?" if nearest else _UNLIKE_ANY
        for name, item in inside.items():
            mends = _mends_of_unknown((*key, str(name)), item, may_be_typo and not nearest)
            yield from (found for found in mends if not (nearest and found[1] == _UNLIKE_ANY))


def _explain(key: Key, problems: list[Any], written: Any, places: Places) -> str:
    kind, value, name = problems[0]["type"], problems[0]["input"], dotted(key)
    if kind == "missing":
        return f": {name} is required: add it"
    message = _MENDS.get(kind) or ", or ".join(problem["msg"].removeprefix("Value error, ") for problem in problems)
    if isinstance(value, dict):  # Any override in a section may have broken a rule that spans its keys.
        inside = {at for other, at in places.items() if other[: len(key)] == key and at.startswith("the override")}
        overrides = "".join(f", with {at}" for at in sorted(inside - {places.of(key)}))
        return f"{overrides}: {name}: {message}" if key else f"{overrides}: {message}"
    if may_hold_secret(key) or isinstance(value, list):
        return f": {name}: {message}"
    for part in problems[0]["loc"][: len(key)]:
        if isinstance(written, list) or (isinstance(written, dict) and part in written):
            written = written[part]
    return f": {name} is {'null' if written is None else reprlib.Repr(maxstring=100).repr(masked(written))}: {message}"
