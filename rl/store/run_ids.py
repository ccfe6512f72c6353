"""run.json: a run's id, which follows its folder when that moves, and which a copy does not share."""

import secrets
from contextlib import suppress
from pathlib import Path

from nibble.core.errors import InputError
from nibble.core.files import read_versioned, write_versioned
from nibble.rl.recipe.stored import read_stored_recipe

FORMAT_VERSION = 1


def new_id() -> str:
    return secrets.token_hex(4)


def stored_id(run_dir: Path) -> str:
    return read_versioned(run_dir / "run.json", FORMAT_VERSION)["id"]


def write_id(file: Path, run_id: str, run_dir: Path) -> None:
    place = {"path": str(run_dir.resolve()), "inode": run_dir.stat().st_ino}
    write_versioned(file, FORMAT_VERSION, {"id": run_id, **place})


def is_a_copy(run_dir: Path) -> bool:
    """A move to another file system counts as one, since the original may be training on another machine."""
    stored = read_versioned(run_dir / "run.json", FORMAT_VERSION)
    if "path" in stored:
        return stored["path"] != str(run_dir.resolve()) and stored.get("inode") != run_dir.stat().st_ino
    with suppress(InputError):  # An older nibble left only the recipe's run_dir to go by.
        original = Path(read_stored_recipe(run_dir).run_dir)
        return stored_id(original) == stored["id"] and not original.samefile(run_dir)
    return False
