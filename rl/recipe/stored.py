"""A recipe as it is stored and shown: with a reference for what came from the environment, and with no secret."""

import datetime
import hashlib
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

import yaml

from nibble.core.errors import InputError
from nibble.rl.recipe.documents import Loader, read_yaml
from nibble.rl.recipe.errors import Places, validated
from nibble.rl.recipe.keys import Key, is_passed_on
from nibble.rl.recipe.masking import MASK, hidden, masked, names_a_secret, remember
from nibble.rl.recipe.schema import Recipe

_MOVED = re.compile(r"(pkg://| )(recipes)([/.])(?=arithmetic[/:])")  # An older nibble installed that package too.
_DIGEST_DIGITS = 6  # Enough to notice a change, and too few to search for a value with.


@dataclass(frozen=True)
class Origin:
    """A value that was written as a reference, and the environment variables that went into it."""

    value: Any
    written: str
    variables: Mapping[str, str]


class _Reference(str):
    """Text that is written as it is, for OmegaConf to resolve."""


class _Dumper(yaml.SafeDumper):
    """Also quotes text such as 1e3, which only OmegaConf takes for a number."""


for _first, _resolvers in Loader.yaml_implicit_resolvers.items():
    for _tag, _pattern in _resolvers:
        _Dumper.add_implicit_resolver(_tag, _pattern, [_first])

_origins: dict[Key, Origin] = {}
"""Of the recipes that this process has loaded. Each counts only for a recipe that has its value under its key."""


def note_origin(key: Key, origin: Origin | None) -> None:
    _origins.pop(key, None)
    if origin:
        _origins[key] = origin
        for name, value in origin.variables.items():
            remember(value, f"${{oc.env:{name}}}", is_certain=names_a_secret(name, *key))


def shown_recipe(recipe: Recipe) -> dict[str, Any]:
    return _parse(dump_recipe(recipe), "the recipe").model_dump(mode="json")


def dump_recipe(recipe: Recipe) -> str:
    """YAML that `load_recipe` reads as the same recipe, whatever its strings hold, unless a secret had to be masked."""
    # Written out, DAPO's clips would stay when the file is run with another loss, and GSPO's are 700 times smaller.
    values = recipe.model_dump(exclude={"dapo": recipe.dapo.implied_keys} if recipe.dapo else None)
    return yaml.dump(_map_leaves(_escaped, _without_secrets(values, ())), Dumper=_Dumper, sort_keys=False)


def read_stored_recipe(run_dir: Path) -> Recipe:
    """Its references stay as text, so their variables need not be set."""
    path = run_dir / "recipe.yaml"
    try:
        return _parse(_MOVED.sub(r"\1nibble\3\2\3", path.read_text("utf-8-sig", "surrogateescape")), str(path))
    except OSError as error:
        raise InputError(f"cannot read {path} ({error.strerror}): restore the file") from None


def comparable(stored: Recipe, recipe: Recipe) -> tuple[dict[str, Any], dict[str, Any]]:
    """Both as they are shown. An older nibble stored a variable's value, which is taken for the reference to it."""
    old, new = stored.model_dump(mode="json"), shown_recipe(recipe)
    for key, origin in _origins_in(recipe):
        if (before := _at(old, key)) is not None and "${" not in str(before):
            is_same = before == origin.value or not _public_variables(key, origin)
            parent = _at(old, key[:-1])
            parent[_index(parent, key[-1])] = _at(new, key) if is_same else masked(before, is_secret=True)
    return _without_secrets(old, (), origins={}), _without_secrets(new, (), origins={})


def variable_digests(recipe: Recipe) -> dict[str, str]:
    """By `key:VARIABLE`. A secret has none, as a new key is no new task."""
    return {
        f"{'.'.join(key)}:{name}": hashlib.sha256(ascii(masked(value)).encode()).hexdigest()[:_DIGEST_DIGITS]
        for key, origin in _origins_in(recipe)
        for name, value in _public_variables(key, origin).items()
    }


def _parse(text: str, name: str) -> Recipe:
    document = read_yaml(text, places := Places({(): name}))
    return validated(_map_leaves(_unescaped, document), document, places)


def _map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _map_leaves(change, item) for name, item in value.items()}
    return [_map_leaves(change, item) for item in value] if isinstance(value, list | tuple) else change(value)


def _escaped(value: Any) -> Any:
    """OmegaConf takes ${ for a reference and ??? for a missing value, unless a backslash comes first."""
    if not isinstance(value, str | PurePath | datetime.date):
        return value
    text = str(value)
    if isinstance(value, _Reference):
        return text
    return f"\\{text}" if text.lstrip("\\") == "???" else re.sub(r"(?<!\\)(\\*)\$\{", r"\1\1\\${", text)


def _unescaped(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    return value[1:] if re.fullmatch(r"\\+\?\?\?", value) else re.sub(r"(?<!\\)(\\*)\1\\\$\{", r"\1${", value)


def _without_secrets(value: Any, key: Key, origins: Mapping[Key, Origin] = _origins) -> Any:
    if (origin := origins.get(key)) and origin.value == value:
        return _Reference(masked(origin.written, names_a_secret(*key)))
    if isinstance(value, dict):
        return {name: _without_secrets(item, (*key, str(name)), origins) for name, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_without_secrets(item, (*key, str(n)), origins) for n, item in enumerate(value)]
        flagged = masked([item if isinstance(item, str) else None for item in items])  # The value after `--token`.
        return [MASK if other == MASK else item for item, other in zip(items, flagged, strict=True)]
    if not is_passed_on(key):
        return value
    return hidden(masked(value, names_a_secret(*key)), only_masked=True)


def _origins_in(recipe: Recipe) -> Iterator[tuple[Key, Origin]]:
    values = recipe.model_dump()
    return ((key, origin) for key, origin in _origins.items() if _at(values, key) == origin.value)


def _public_variables(key: Key, origin: Origin) -> dict[str, str]:
    return {name: value for name, value in origin.variables.items() if not names_a_secret(name, *key)}


def _at(values: Any, key: Key) -> Any:
    for part in key:
        if (index := _index(values, part)) is None:
            return None
        values = values[index]
    return values


def _index(values: Any, part: str) -> Any:
    indices = values if isinstance(values, dict) else range(len(values)) if isinstance(values, list | tuple) else ()
    return next((index for index in indices if str(index) == part), None)
