"""Reading a recipe and its overrides."""

import os
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from policy.errors import InputError
from policy.source import TESTBED
from rl.schema import Recipe


def shipped_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(str(resources.files("recipes"))).glob("*.yaml"))}


def load_recipe(source: str, overrides: Sequence[str] = ()) -> Recipe:
    """`source` is a YAML file or a shipped recipe's name. Each override is `dotted.key=value`."""
    path = Path(source).expanduser()
    if not path.is_file():
        if source not in shipped_recipes():
            raise InputError(f"{source} is not a file: give a YAML file, or one of {', '.join(shipped_recipes())}")
        path = shipped_recipes()[source]
    try:
        config = OmegaConf.load(path)
        if not isinstance(config, DictConfig):
            raise InputError(f"{source} holds a list: a recipe is a mapping, with run_dir and model at least")
        for override in overrides:
            _apply(config, override)
        return Recipe.model_validate(OmegaConf.to_container(config, resolve=True, throw_on_missing=True))
    except (OSError, UnicodeError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise InputError(f"cannot read the recipe {source}: {error}") from None
    except ValidationError as error:
        raise InputError(f"the recipe {source} is not valid:\n" + "\n".join(map(_explain, error.errors()))) from None


def with_absolute_paths(recipe: Recipe) -> Recipe:
    """Actors need not start in the driver's working folder."""

    def absolute(path: str | None) -> str | None:
        return path and os.path.abspath(os.path.expanduser(path))

    base = recipe.model.base
    if base != TESTBED and Path(base).expanduser().exists():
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
        changes["env"] = recipe.env.model_copy(update={"id": absolute(recipe.env.id)})
    return recipe.model_copy(update=changes)


def _apply(config: DictConfig, override: str) -> None:
    key, equals, text = override.partition("=")
    if not (key and equals):
        raise InputError(f"cannot read the override {override!r}: write it as dotted.key=value")
    parsed: Any = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"]))
    try:
        OmegaConf.update(config, key, parsed["value"], merge=False)
    except (ValueError, TypeError, IndexError):
        raise InputError(f"cannot apply the override {override!r}: correct the key, or set a whole list") from None


def _explain(problem: Any) -> str:
    key = ".".join(map(str, problem["loc"]))
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "extra_forbidden":
        return f"  {key} is not a recipe key: correct it or remove it"
    if problem["type"] == "missing":
        return f"  {key} is required: add it"
    if key.startswith("rollout.sglang") or (key and isinstance(problem["input"], dict)):  # It may hold a server's key.
        return f"  {key}: {message}"
    return f"  {key} is {problem['input']!r}: {message}" if key else f"  {message}"
