"""The keys that a recipe can have, as the schema declares them."""

from collections.abc import Iterator
from difflib import SequenceMatcher
from typing import Any, get_args, get_origin

from policy.settings import Section
from rl.schema import Recipe

Key = tuple[str, ...]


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


def takes_text(key: Key) -> bool:
    return _ANNOTATIONS.get(key) in (str, str | None)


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
    return key == ("rollout",) or any("sglang" in part for part in key)


def nearest_keys(unknown: Key) -> list[Key]:
    """The name counts most, so that a key in the wrong section is found."""
    *parent, name = ".".join(unknown)[:200].lower().split(".")
    initials = "".join(word[:1] for word in name.split("_"))  # learning_rate is lr.

    def nearness(key: Key) -> float:
        likeness = 0.9 if key[-1] == initials else SequenceMatcher(None, name, key[-1]).ratio()
        return likeness + 0.15 * (list(key[:-1]) == parent) + 0.05 * (list(key[:1]) == parent[:1])

    scores = {key: nearness(key) for key in _ANNOTATIONS}
    return [key for key, score in scores.items() if score == max(scores.values())]
