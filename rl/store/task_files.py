"""The files that say what a run learns from, plays and is paid. A resume notices when one has changed."""

import os
import re
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from nibble.core.files import sha256_of
from nibble.core.tables import open_table
from nibble.core.tables.sources import IN_PACKAGE
from nibble.policy.base.source import find_source
from nibble.rl.recipe.schema import Recipe
from nibble.rl.recipe.stored import variable_digests
from nibble.rl.store.changes import TEMPLATE
from nibble.rl.store.tokenizer_digests import template_digest

_OF_DATA = re.compile(r".*\.data(\.\d+)?")


def input_checksums(recipe: Recipe) -> dict[str, str]:
    """Of all that can change while the recipe stays the same."""
    checksums = task_checksums(recipe) | variable_digests(recipe)
    folder = find_source(recipe.model.base, recipe.model.layers).folder
    checksums[TEMPLATE] = template_digest(folder, recipe.chat.template_text())
    if recipe.dapo and recipe.dapo.has_own_loss:
        checksums |= dict(_checksums("dapo.loss", recipe.dapo.loss, reads_tables=False))
    if recipe.teacher and recipe.teacher.adapter:
        files = sorted(filter(Path.is_file, Path(recipe.teacher.adapter).glob("adapter*")))  # nibble's, or PEFT's.
        checksums["dapo.teacher.adapter"] = " ".join(map(sha256_of, files))
    if recipe.sft and recipe.sft.data:
        checksums |= dict(_checksums("sft.data", recipe.sft.data, reads_tables=recipe.sft.steps > 0))
    return checksums


def task_checksums(recipe: Recipe) -> dict[str, str]:
    """By the key that names each file or data set, as `env.args.data.0`."""
    if not recipe.env:
        return {}
    reads_tables = recipe.env.id in ("", "nibble/Prompts-v0")  # An agent has no id.
    sections = (("env", recipe.env.model_dump()), ("eval", recipe.eval.model_dump()))
    return {key: checksum for name, values in sections for key, checksum in _checksums(name, values, reads_tables)}


def _checksums(key: str, value: Any, reads_tables: bool) -> Iterator[tuple[str, str]]:
    """Without `reads_tables`, a `data` with a `path` may mean anything."""
    if isinstance(value, str) and (file := _file_of(value)):
        yield key, sha256_of(file)
    elif isinstance(value, dict) and "path" in value and reads_tables and _OF_DATA.fullmatch(key):
        yield key, open_table(value).checksum()
    elif isinstance(value, dict | list | tuple):
        for name, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _checksums(f"{key}.{name}", inner, reads_tables)


def _file_of(name: str) -> Path | None:
    """Of a path, `pkg://package/path`, `file.py:name` or `module:name`. A pipe is none, as it can be read only once."""
    source = name.rpartition(":")[0]
    if name.startswith(IN_PACKAGE):
        package, _, inner = name.removeprefix(IN_PACKAGE).partition("/")
        paths = [f"{folder}/{inner}" for folder in _module(package).submodule_search_locations or ()]
    else:
        paths = [os.path.expanduser(name), os.path.expanduser(source), _module(source).origin or ""]
    return next((Path(path) for path in paths if os.path.isfile(path)), None)


def _module(dotted_name: str) -> ModuleSpec:
    """Found without running its package, which may need a GPU that the driver lacks. It is empty if there is none."""
    top, *rest = dotted_name.split(".")
    spec = find_spec(top) if top.isidentifier() and top != "__main__" else None
    for part in rest:
        spec = spec and PathFinder.find_spec(part, spec.submodule_search_locations or [])
    return spec or ModuleSpec(dotted_name, None)
