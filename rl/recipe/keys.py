"""The keys that a recipe can have, as the schema declares them."""

import re
from collections.abc import Iterator
from difflib import SequenceMatcher
from typing import Any, get_args, get_origin

from nibble.core.section import Section
from nibble.rl.recipe.masking import names_a_secret
from nibble.rl.recipe.schema import Recipe

Key = tuple[str, ...]
_LIKE_A_TYPO = 0.75  # One wrong letter in four.


def key_of(path: str) -> Key:
    """`a.b[0]` is ("a", "b", "0")."""
    return tuple(re.findall(r"[^.\[\]]+", path))


def sections_in(annotation: Any) -> list[type[Section]]:
    return [
        kind for kind in (annotation, *get_args(annotation)) if isinstance(kind, type) and issubclass(kind, Section)
    ]


def _annotations(section: type[Section], parent: Key = ()) -> Iterator[tuple[Key, Any]]:
    for name, field in section.model_fields.items():
        yield (*parent, name), field.annotation
        for inner in sections_in(field.annotation):
            yield from _annotations(inner, (*parent, name))


_ANNOTATIONS = dict(_annotations(Recipe))


def takes_text(key: Key, typed: str = "") -> bool:
    if key == ("sft", "data"):  # A file's name, unless it is written as a list or a data set.
        return not re.fullmatch(r"\[.*\]|\{.*\}", typed.strip(), re.DOTALL)
    return _ANNOTATIONS.get(key) in (str, str | None)


def is_passed_on(key: Key) -> bool:
    """Whether its value is for an environment, a template or a server, and nibble can read a run without it."""
    parents = (_ANNOTATIONS.get(key[:length]) for length in range(len(key)))
    is_in_a_dict = any(get_origin(annotation) is dict for annotation in parents)
    return is_in_a_dict or key == ("chat", "system") or key[:-1] == ("rollout", "sglang", "flags")


def takes_one_value(key: Key) -> bool:
    annotation = _ANNOTATIONS.get(key)
    return key in _ANNOTATIONS and not sections_in(annotation) and get_origin(annotation) not in (dict, tuple)


def readings_of_blank(key: Key) -> list[Any]:
    """What `key:` with nothing after it can mean."""
    annotation = _ANNOTATIONS.get(key)
    sections = sections_in(annotation)
    if sections and type(None) in get_args(annotation):
        return [None] if any(field.is_required() for field in sections[0].model_fields.values()) else [None, {}]
    return [{}] if sections or get_origin(annotation) is dict else [None]


def may_hold_secret(key: Key) -> bool:
    """A server's key is most likely typed under rollout.sglang, or where that was meant."""
    return key == ("rollout",) or any("sglang" in part for part in key) or names_a_secret(*key)


def nearest_keys(unknown: Key) -> list[Key]:
    """Those that are spelt nearly alike, if any. The name counts most, so that a key in the wrong section is found."""
    *parent, name = ".".join(unknown).lower().split(".")
    as_long = [key for key in _ANNOTATIONS if abs(len(name) - len(key[-1])) <= 1]
    likeness = {key: SequenceMatcher(None, name, key[-1]).ratio() for key in as_long}
    scores = {
        key: alike + 0.15 * (list(key[:-1]) == parent) + 0.05 * (list(key[:1]) == parent[:1])
        for key, alike in likeness.items()
        if alike >= _LIKE_A_TYPO or sorted(name) == sorted(key[-1])
    }
    return [key for key, score in scores.items() if score == max(scores.values())]
