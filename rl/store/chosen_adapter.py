"""From `--checkpoint` to an adapter that has been verified."""

import filecmp
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from nibble.core.errors import InputError
from nibble.core.progress import log
from nibble.policy.lora.files import CONFIG, WEIGHTS
from nibble.rl.recipe.stored import read_stored_recipe
from nibble.rl.store.checkpoints import Checkpoint, checkpoint_in, list_checkpoints
from nibble.rl.store.run_folder import best_checkpoint


@dataclass(frozen=True)
class ChosenAdapter:
    folder: Path
    checkpoint: Checkpoint | None
    run_dir: Path | None
    """Of the run that trained it. None for an adapter from elsewhere."""


def choose_adapter(run_dir: Path, name: str) -> ChosenAdapter:
    """`name` is `last`, `best`, a checkpoint's name, or the folder of a checkpoint or of an adapter."""
    run_dir = run_dir.absolute()
    if name == "last":
        return _last(run_dir)
    if name == "best":
        if best := best_checkpoint(run_dir):
            return _verified(best, run_dir)
        raise InputError(f"{run_dir} has no checkpoint with a reward to choose the best by: {_choices(run_dir)}")
    folders = run_dir / "checkpoints" / name, Path(os.path.abspath(os.path.expanduser(name)))
    if not (folder := next(filter(os.path.isdir, folders), None)):
        raise InputError(f"--checkpoint {name} is no folder, and no checkpoint of {run_dir}: {_choices(run_dir)}")
    parent = folder.parent if folder.name == "adapter" else folder
    if checkpoint := checkpoint_in(parent):
        owner = parent.resolve().parent.parent
        return _verified(checkpoint, owner if (owner / "run.json").exists() else run_dir)
    return _last(parent) if (parent / "run.json").exists() else ChosenAdapter(folder, None, None)


def check_is_the_runs_warm_start(run_dir: Path, warm_start: str) -> None:
    """A recipe names the adapter that its run began with. Any other was probably meant to be evaluated."""
    with suppress(InputError):
        began_with = read_stored_recipe(run_dir).model.warm_start
        if began_with and os.path.realpath(began_with) == os.path.realpath(warm_start):
            return
    raise InputError(
        f"model.warm_start is {warm_start}, and no run in {run_dir} began with that: "
        f"add --checkpoint {warm_start} to evaluate that adapter, or --checkpoint last for the run's own"
    )


def _last(run_dir: Path) -> ChosenAdapter:
    copy = run_dir / "adapter"
    if checkpoints := list_checkpoints(run_dir / "checkpoints"):
        chosen = _verified(checkpoints[-1], run_dir)
        if copy.exists() and not _are_equal(copy, chosen.folder):
            log.warning(f"{copy} is stale or damaged, so {chosen.folder} is used. `nibble train` copies it again")
        return chosen
    if not copy.exists():
        raise InputError(f"{run_dir} has no adapter yet: run `nibble train` first, or correct run_dir")
    log.warning(f"{run_dir} has no checkpoint left, so {copy} is used, with no checksum to verify it by")
    return ChosenAdapter(copy, None, run_dir)


def _verified(checkpoint: Checkpoint, run_dir: Path) -> ChosenAdapter:
    if damage := checkpoint.adapter_damage():
        raise InputError(f"{checkpoint.folder} is damaged ({damage}): {_choices(run_dir, checkpoint)}")
    return ChosenAdapter(checkpoint.folder / "adapter", checkpoint, run_dir)


def _are_equal(first: Path, second: Path) -> bool:
    return len(filecmp.cmpfiles(first, second, (CONFIG, WEIGHTS), shallow=False)[0]) == 2


def _choices(run_dir: Path, but: Checkpoint | None = None) -> str:
    names = [one.folder.name for one in list_checkpoints(run_dir / "checkpoints") if one != but]
    if names:
        return f"give --checkpoint one of {', '.join(names)}"
    return "restore it from a copy" if but else "run `nibble train` first, or correct run_dir"
