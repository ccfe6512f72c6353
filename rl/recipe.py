"""Reading a recipe and its overrides, and writing one."""

import logging
import os
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf._key_path import split_key
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from policy.errors import InputError
from policy.source import TESTBED
from rl.job_paths import code_for_actors, prompt_args_for_actors
from rl.omegaconf_patches import bounded
from rl.prompt_check import check_prompts, is_prompts
from rl.recipe_errors import Places, explain, override_name
from rl.recipe_keys import Key
from rl.recipe_limits import MAX_BYTES, MAX_DEPTH, Size
from rl.recipe_yaml import Document, to_yaml
from rl.schema import Recipe

log = logging.getLogger("nibble")


def shipped_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(str(resources.files("recipes"))).glob("*.yaml"))}


def load_recipe(source: str, overrides: Sequence[str] = ()) -> Recipe:
    """`source` is a YAML file or a shipped recipe's name. Each override is `dotted.key=value`."""
    size = Size()
    document = Document(_read(source), source, size)
    if not isinstance(document.value, dict | None):
        raise InputError(f"{source} is not a recipe: write key: value lines, with run_dir and model at least")
    places = Places(document.places)
    with bounded(), places.explaining(()):
        config = OmegaConf.create(document.value or {})
        for number, override in enumerate(overrides):
            if not all(override.partition("=")[:2]):
                # It may be a server's key, which the shell has split from its flag.
                name = f"number {number + 1}" if "sglang" in "".join(overrides) else repr(override[:100])
                raise InputError(f"cannot read the override {name}: write it as dotted.key=value")
            _apply(config, override, places, size)
        _measure(config, (), places, Size())
    try:
        return Recipe.model_validate(OmegaConf.to_container(config, resolve=True, throw_on_missing=True))
    except ValidationError as error:
        raise InputError(explain(error, places, OmegaConf.to_container(config))) from None


def dump_recipe(recipe: Recipe) -> str:
    """YAML that `load_recipe` reads as the same recipe, whatever its strings hold."""
    return to_yaml(recipe.model_dump())


def with_absolute_paths(recipe: Recipe) -> Recipe:
    """Actors need not start in the driver's working folder. Prompts that they could not play are refused here."""

    def absolute(path: str | None) -> str | None:
        return path and os.path.abspath(os.path.expanduser(path))

    base = recipe.model.base
    if base != TESTBED and os.path.exists(os.path.expanduser(base)):
        base = os.path.abspath(os.path.expanduser(base))
    changes: dict[str, Any] = {
        "run_dir": absolute(recipe.run_dir),
        "model": recipe.model.model_copy(update={"base": base, "warm_start": absolute(recipe.model.warm_start)}),
    }
    sglang = recipe.rollout.sglang
    paths = {"python": absolute(sglang.python), "adapter_dir": absolute(sglang.adapter_dir)}
    changes["rollout"] = recipe.rollout.model_copy(update={"sglang": sglang.model_copy(update=paths)})
    if recipe.sft:
        changes["sft"] = recipe.sft.model_copy(update={"data": absolute(recipe.sft.data)})
    if recipe.env and ".py:" in recipe.env.id:
        changes["env"] = recipe.env.model_copy(update={"id": code_for_actors(recipe.env.id)})
    if recipe.env and is_prompts(recipe.env.id):
        args, held_out = prompt_args_for_actors(recipe.env.args), prompt_args_for_actors(recipe.eval.args)
        check_prompts(args, held_out)
        changes["env"] = recipe.env.model_copy(update={"args": args})
        changes["eval"] = recipe.eval.model_copy(update={"args": held_out})
    return recipe.model_copy(update=changes)


def _read(source: str) -> str:
    path = os.path.expanduser(source)
    if not os.path.isfile(path):
        if source not in shipped_recipes():
            raise InputError(f"{source} is not a file: give a YAML file, or one of {', '.join(shipped_recipes())}")
        path = str(shipped_recipes()[source])
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {source} ({error.strerror}): name a file that you may read") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"{source} passes a recipe's limit of {MAX_BYTES:,} bytes: move data to a file of its own")
    return content.decode("utf-8-sig", "surrogateescape")  # `Document` names the line of a bad byte.


def _apply(config: DictConfig, override: str, places: Places, size: Size) -> None:
    dotted, _, text = override.partition("=")
    key = tuple(split_key(dotted))
    name = override_name(key, text)
    with Places({(): name}).explaining(key[:MAX_DEPTH]):
        size.add(dotted, len(key))
        value = Document(text, name, size, under=key).value
        try:
            OmegaConf.update(config, dotted, value, merge=False)
        except (ValueError, TypeError, LookupError, OmegaConfBaseException):
            raise InputError(f"cannot apply {name}: correct the key, or set a whole list") from None
    places.override(key, name)
    if not text.strip():
        log.warning(f"{name} has no value, and is read as null: write null if that is meant")


def _measure(value: Any, key: Key, places: Places, size: Size) -> None:
    """Follows every reference within the limits, which `to_container` would do without any."""
    size.add(value, len(key))
    if isinstance(value, Mapping | Sequence) and not isinstance(value, str | bytes):
        for name in value if isinstance(value, Mapping) else range(len(value)):
            with places.explaining((*key, str(name))):
                if isinstance(value, Mapping):
                    size.add(name, len(key))
                _measure(value[name], (*key, str(name)), places, size)
