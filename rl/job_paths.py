"""Paths in a Ray job, whose working folder is a temporary copy that each node keeps in a place of its own."""

import os
from pathlib import Path

from policy.errors import InputError
from rl.cluster import is_ray_job
from rl.shadowing import check_neighbours

_COPIES = "working_dir_files"  # Ray unpacks each job's folder into one of this name.


def check_lasting(run_dir: str) -> None:
    path = Path(run_dir).expanduser()
    if is_ray_job() and (not path.is_absolute() or _COPIES in path.resolve().parts):
        raise InputError(
            f"run_dir is {run_dir}, which would vanish with the job's folder: give an absolute path outside it, "
            "on storage that every node mounts"
        )


def env_id_for_actors(env_id: str) -> str:
    """`path/to/file.py:ClassName`, as an actor on any node can open it."""
    name, _, class_name = env_id.rpartition(":")
    file, here = Path(os.path.abspath(os.path.expanduser(name))), Path.cwd()
    check_neighbours(file)
    if here.parent.name == _COPIES and file.is_relative_to(here):
        file = file.relative_to(here)  # Each actor starts in its own node's copy.
    return f"{file}:{class_name}"
