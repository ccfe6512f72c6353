"""The files that say what a run plays and how it is paid. A resume notices when one has changed."""

import os
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path

from policy.files import sha256_of
from rl.schema import Recipe


def task_checksums(recipe: Recipe) -> dict[str, str]:
    """By the key that names each file."""
    if not recipe.env:
        return {}
    names = {"env.id": recipe.env.id} | {f"env.args.{key}": value for key, value in recipe.env.args.items()}
    names |= {f"eval.args.{key}": value for key, value in recipe.eval.args.items()}
    files = {key: _file_of(name) for key, name in names.items() if isinstance(name, str)}
    return {key: sha256_of(file) for key, file in files.items() if file}


def _file_of(name: str) -> Path | None:
    """Of a path, `pkg://package/path`, `file.py:name` or `module:name`."""
    from envs.prompts.task import IN_PACKAGE  # `import nibble` must work beside a user's own `envs`.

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
