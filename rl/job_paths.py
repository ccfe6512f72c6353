"""Paths in a Ray job, whose working folder is a temporary copy that each node keeps in a place of its own."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from policy.errors import InputError
from rl.cluster import is_ray_job
from rl.shadowing import check_imports, check_neighbours

_COPIES = "working_dir_files"  # Ray unpacks each job's folder into one of this name.


def check_lasting(run_dir: str) -> None:
    path = Path(run_dir).expanduser()
    if is_ray_job() and (not path.is_absolute() or _COPIES in path.resolve().parts):
        raise InputError(
            f"run_dir is {run_dir}, which would vanish with the job's folder: give an absolute path outside it, "
            "on storage that every node mounts"
        )


def code_for_actors(name: str) -> str:
    """`path/to/file.py:name`, as an actor on any node can open it."""
    file, _, attribute = name.rpartition(":")
    check_neighbours(Path(os.path.abspath(os.path.expanduser(file))))
    return f"{file_for_actors(file)}:{attribute}"


def file_for_actors(name: str) -> str:
    file, here = Path(os.path.abspath(os.path.expanduser(name))), Path.cwd()
    if here.parent.name == _COPIES and file.is_relative_to(here):
        file = file.relative_to(here)  # Each actor starts in its own node's copy.
    return str(file)


def prompt_args_for_actors(args: Mapping[str, Any]) -> dict[str, Any]:
    """Of `nibble/Prompts-v0`. What is no path is left for the environment to judge."""
    check_imports()
    from envs.prompts.task import IN_PACKAGE  # `import nibble` must work beside a user's own `envs`.

    args = dict(args)
    if isinstance(data := args.get("data"), str | Path) and data and not str(data).startswith(IN_PACKAGE):
        args["data"] = file_for_actors(str(data))
    if isinstance(reward := args.get("reward"), str) and ".py:" in reward:
        args["reward"] = code_for_actors(reward)
    return args
