"""Everything that a run stores."""

import fcntl
import json
import secrets
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from policy.errors import InputError
from policy.files import flush_to_disk, read_versioned, write_versioned
from rl.checkpoints import (
    Checkpoint,
    model_identity,
    newest_checkpoint,
    progress_key,
    prune_checkpoints,
    write_checkpoint,
)
from rl.schema import Recipe, Stage
from rollout.episodes import Episode

FORMAT_VERSION = 1
_CONTENTS = ("recipe.yaml", "metrics.jsonl", "episodes", "checkpoints", "adapter")

Row = dict[str, Any]
"""A line of metrics.jsonl."""


def newest_adapter(run_dir: Path) -> Path:
    if not (run_dir / "adapter").exists():
        raise InputError(f"{run_dir} has no adapter yet: run `nibble train` first, or correct run_dir")
    return run_dir / "adapter"


def nearest_folder(run_dir: str) -> Path:
    """For a command that must not make `run_dir`, a folder on the same storage."""
    return next(path for path in (Path(run_dir), *Path(run_dir).parents) if path.is_dir())


class RunFolder:
    def __init__(self, recipe: Recipe) -> None:
        """Only reads. A recipe whose model differs from the stored run's is refused."""
        self._recipe, self._identity = recipe, model_identity(recipe.model)
        self.path = Path(recipe.run_dir)
        self.engine_logs = self.path / "engines"
        self.rows: list[Row] = []
        self.run_id = secrets.token_hex(4)
        self.checkpoint: Checkpoint | None = None
        self._read()

    def _read(self) -> None:
        if (self.path / "run.json").exists():
            self.run_id = read_versioned(self.path / "run.json", FORMAT_VERSION)["id"]
        elif taken := [name for name in _CONTENTS if (self.path / name).exists()]:
            raise InputError(f"{self.path} is not a nibble run, yet holds {taken[0]}: choose another run_dir")
        self.checkpoint = newest_checkpoint(self.path)
        if self.checkpoint:
            self.checkpoint.check_identity(self._identity)

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Hold the folder for training, with its contents taken back to the last checkpoint."""
        is_new = not self.path.exists()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / ".lock").open("w")
        except OSError as error:
            raise InputError(f"cannot write to run_dir ({error}): choose another") from None
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(
                    f"another process is training in {self.path}: stop it, or choose another run_dir"
                ) from None
            self._read()  # Another process may have written until a moment ago.
            if self.checkpoint is None and (self.path / "adapter").exists():
                raise InputError(
                    f"{self.path} has an adapter but no checkpoint, and a new run would overwrite it: "
                    f"choose another run_dir, with model.warm_start={self.path / 'adapter'} to build on it"
                )
            self._replace("run.json", lambda draft: write_versioned(draft, FORMAT_VERSION, {"id": self.run_id}))
            (self.path / "episodes").mkdir(exist_ok=True)
            self._rewind()
            try:
                yield
            except InputError:
                if is_new and not self.rows:  # A run that was refused leaves nothing behind.
                    shutil.rmtree(self.path, ignore_errors=True)
                raise

    def recipe_changes(self) -> list[str]:
        """How the recipe differs from the one that the stored run was last trained with."""
        path = self.path / "recipe.yaml"
        if not (self.checkpoint and path.exists()):
            return []
        stored = yaml.safe_load(path.read_text())
        with suppress(ValidationError):  # An older nibble knew fewer keys, which then had their defaults.
            stored = Recipe.model_validate(stored).model_dump(mode="json")
        return list(_changes(stored, self._recipe.model_dump(mode="json")))

    def write_recipe(self) -> None:
        text = yaml.safe_dump(self._recipe.model_dump(mode="json"), sort_keys=False)
        self._replace("recipe.yaml", lambda draft: draft.write_text(text))

    def append(self, row: Row) -> None:
        self.rows.append(row)
        with (self.path / "metrics.jsonl").open("a") as file:
            file.write(json.dumps(row) + "\n")

    def save_checkpoint(self, stage: Stage, step: int, fill: Callable[[Path], None]) -> None:
        flush_to_disk(self.path / "metrics.jsonl")
        self.checkpoint = write_checkpoint(self.path / "checkpoints", stage, step, self._identity, fill)
        self._copy_adapter(self.checkpoint)
        prune_checkpoints(self.path / "checkpoints", self._recipe.checkpoint.keep)

    def write_episodes(self, name: str, episodes: Sequence[Episode]) -> None:
        with (self.path / "episodes" / f"{name}.jsonl").open("w") as file:
            for episode in episodes:
                turns = [{"observation": t.observation, "action": t.action, "reward": t.reward} for t in episode.turns]
                row = {"seed": episode.seeds.env, "reward": episode.reward, "info": episode.info, "turns": turns}
                file.write(json.dumps(row) + "\n")

    def video_path(self, stage: Stage) -> Path:
        return self.path / "episodes" / f"{stage}.gif"

    def _rewind(self) -> None:
        """Steps after the checkpoint will be taken again, so their lines go, as does a line that a kill cut short."""
        path = self.path / "metrics.jsonl"
        if self.checkpoint:
            self.checkpoint.check_whole()
            self._copy_adapter(self.checkpoint)
            last = progress_key(self.checkpoint.stage, self.checkpoint.step)
            lines = path.read_text().split("\n")[:-1] if path.exists() else []
            try:
                self.rows = [row for row in map(json.loads, lines) if progress_key(row["stage"], row["step"]) <= last]
            except (ValueError, KeyError, TypeError) as error:
                raise InputError(f"{path} has a damaged line ({error!r}): delete that line") from None
        self._replace(path.name, lambda draft: draft.write_text("".join(json.dumps(row) + "\n" for row in self.rows)))

    def _copy_adapter(self, checkpoint: Checkpoint) -> None:
        (self.path / "adapter").mkdir(exist_ok=True)
        for file in (checkpoint.folder / "adapter").glob("*"):
            self._replace(f"adapter/{file.name}", lambda draft, file=file: shutil.copyfile(file, draft))  # type: ignore[misc]

    def _replace(self, name: str, write: Callable[[Path], object]) -> None:
        draft = self.path / ".partial"
        write(draft)
        flush_to_disk(draft)
        draft.replace(self.path / name)


def _changes(old: Any, new: Any, key: str = "") -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            yield from _changes(old.get(name), new.get(name), f"{key}.{name}".lstrip("."))
    elif old != new:
        yield f"{key} was {old}, and is now {new}"
