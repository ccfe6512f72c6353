"""Reading a recipe and its overrides."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import resources
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import GrammarParseError, MissingMandatoryValue, OmegaConfBaseException
from omegaconf.resolvers import oc

from nibble.core.errors import InputError
from nibble.core.progress import log
from nibble.rl.recipe.dicts import read_dict
from nibble.rl.recipe.documents import read_yaml
from nibble.rl.recipe.errors import Places, dotted, validated
from nibble.rl.recipe.keys import Key, is_passed_on, key_of, may_hold_secret
from nibble.rl.recipe.masking import MASK, masked, names_a_secret
from nibble.rl.recipe.schema import Recipe
from nibble.rl.recipe.stored import Origin, note_origin

RecipeSource = str | os.PathLike[str] | Mapping[str, Any]
_PLAIN_TYPES = ("bool", "bytes", "float", "int", "str", "pathlib.Path")


def shipped_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(str(resources.files("nibble.recipes"))).glob("*.yaml"))}


def load_recipe(source: RecipeSource, overrides: Sequence[str] = ()) -> Recipe:
    """`source` is a YAML file, a shipped recipe's name or a dict. Each override is `dotted.key=value`."""
    places = Places({(): "the dict" if isinstance(source, Mapping) else os.fspath(source)})
    with _explained(places):
        document = read_dict(source) if isinstance(source, Mapping) else read_yaml(_read(places[()]), places)
    if not isinstance(document, dict | None):
        raise InputError(f"{source} is not a recipe: write key: value lines, with run_dir and model at least")
    with _resolvers() as variables, _explained(places):
        config = OmegaConf.create(document or {})
        for number, override in enumerate(overrides, start=1):
            if not all(override.partition("=")[:2]):
                # It may be a secret, which the shell has split from its name.
                may_be_secret = any("sglang" in other or names_a_secret(other) for other in overrides)
                name = f"number {number}" if may_be_secret else repr(masked(override)[:100])
                raise InputError(f"cannot read the override {name}: write it as dotted.key=value")
            _apply(config, override, places)
        written = OmegaConf.to_container(config)
        for name in re.findall(r"(?<!\\)\$\{\s*(?!oc\.)([\w.-]+)\s*:", str(written)):
            if OmegaConf.has_resolver(name):  # Any library may have registered an `eval`.
                raise InputError(f"a recipe cannot run code: replace ${{{name}:...}} with its value")
        _note_origins(config, (), places, variables)
        values = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    masked(values)  # From here on, its secrets are hidden wherever they turn up.
    return validated(values, written, places)


def _read(source: str) -> str:
    path = os.path.expanduser(source)
    if not os.path.isfile(path):
        if source not in shipped_recipes():
            raise InputError(f"{source} is not a file: give a YAML file, or one of {', '.join(shipped_recipes())}")
        path = str(shipped_recipes()[source])
    try:
        return Path(path).read_text("utf-8-sig", "surrogateescape")  # `read_yaml` names the line of a bad byte.
    except OSError as error:
        raise InputError(f"cannot read {source} ({error.strerror}): name a file that you may read") from None


def _apply(config: DictConfig, override: str, places: Places) -> None:
    path, _, text = override.partition("=")
    key = key_of(path)
    is_shown = re.fullmatch(r"[^\s\[{@?]{0,100}", text) and text.isprintable() and not may_hold_secret(key)
    name = f"the override {dotted(key)}={text if is_shown else '...'}"
    for replaced in [other for other in places if other[: len(key)] == key]:
        del places[replaced]
    for length in range(len(key) + 1):
        places.setdefault(key[:length], name)
    value = read_yaml(text, places, under=key)
    try:
        OmegaConf.update(config, path, value, merge=False)
    except GrammarParseError:
        raise
    except (ValueError, TypeError, LookupError, OmegaConfBaseException):
        raise InputError(f"cannot apply {name}: correct the key, or set a whole list") from None
    if not text.strip():
        log.warning(f"{name} has no value, and is read as null: write null if that is meant")


def _note_origins(section: Any, key: Key, places: Places, variables: dict[str, str]) -> None:
    """Resolves one value at a time, to learn which environment variables go into each."""
    written: Any = OmegaConf.to_container(section)
    for name in written if isinstance(written, dict) else range(len(written)):
        variables.clear()
        value, inner, read = section[name], (*key, str(name)), dict(variables)
        if OmegaConf.is_config(value):
            _note_origins(value, inner, places, variables)
            value = OmegaConf.to_container(value, resolve=True)
        if is_passed_on(inner):
            if isinstance(value, str) and MASK in value:
                raise InputError(
                    f"{places.of(inner)}: {dotted(inner)} was masked when it was stored: give it as an override"
                )
            is_kept = read and not isinstance(value, int | float | None)
            note_origin(inner, Origin(value, written[name], read) if is_kept else None)


@contextmanager
def _resolvers() -> Iterator[dict[str, str]]:
    """Meanwhile, oc.env records the variables that it reads, and oc.coerce imports no module."""
    variables: dict[str, str] = {}

    def env(name: str, *default: Any) -> str | None:
        if name in os.environ:
            variables[name] = os.environ[name]
        return oc.env(name, *default)

    def coerce(kind: str, value: Any) -> Any:
        if kind not in _PLAIN_TYPES:
            raise ValueError(f"a recipe cannot import code: give oc.coerce one of {', '.join(_PLAIN_TYPES)}")
        return oc.coerce(kind, value)

    def register(*resolvers: Callable[..., Any]) -> None:
        for resolver in resolvers:
            OmegaConf.register_resolver(f"oc.{resolver.__name__}", resolver, replace=True, annotation_validation="off")

    register(env, coerce)
    try:
        yield variables
    finally:
        register(oc.env, oc.coerce)


@contextmanager
def _explained(places: Places) -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise InputError(f"{places.of(())}: its references lead to each other: write the value itself") from None
    except OmegaConfBaseException as error:
        key = key_of(str(error.full_key or ""))
        if isinstance(error, MissingMandatoryValue):
            problem = f"{dotted(key)} is ???: give it a value"
        elif unset := re.search(r"Environment variable '(\w+)' not found", str(error)):
            problem = f"{dotted(key)} needs the environment variable {unset[1]}: set it"
        else:
            cause = "" if may_hold_secret(key) else f" ({str(error).splitlines()[0][:200]})"
            problem = f"cannot read {dotted(key)}{cause}: correct it, or write \\${{ for a plain ${{"
        raise InputError(f"{places.of(key)}: {problem}") from None
