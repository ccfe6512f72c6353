"""Our packages have common names. A user's module of the same name must neither hide one nor be hidden by it."""

import importlib.util
import platform
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from policy.errors import InputError

PACKAGES = ("envs", "policy", "rl", "rollout", "trainer")
_ROOT = Path(__file__).parents[1]


def check_imports(*first_folders: Path) -> None:
    """This process imports our own packages, and still would with `first_folders` put first on its path."""
    for package in PACKAGES:
        for spec in (importlib.util.find_spec(package), PathFinder.find_spec(package, list(map(str, first_folders)))):
            if path := _foreign_file(spec):
                raise InputError(
                    f"{path} would hide nibble's own {package} on {platform.node()}: rename it, or keep it out of "
                    "the working folder, the script's folder and PYTHONPATH"
                )


def check_neighbours(file: Path) -> None:
    """An environment's `file` may import the modules beside it, but ours are imported before it is."""
    for package in PACKAGES:
        for path in (file.with_name(f"{package}.py"), *file.with_name(package).glob("*.py")):
            if path.is_file() and path != file and not file.parent.samefile(_ROOT):
                raise InputError(
                    f"`import {package}` in {file} would give nibble's own {package}, and not {path}: "
                    f"rename your {package}, or move the environment to another folder"
                )


def _foreign_file(spec: ModuleSpec | None) -> Path | None:
    if spec is None or spec.origin is None:  # A folder without __init__.py gives way to a package further on.
        return None
    return None if Path(spec.origin).resolve() == (_ROOT / spec.name / "__init__.py").resolve() else Path(spec.origin)
