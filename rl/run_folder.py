"""Everything that a run stores."""

import errno
import fcntl
import json
import logging
import secrets
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from policy.errors import CheckFailed, InputError
from policy.files import flush_to_disk, read_json, read_versioned, write_versioned
from rl import changes, retention
from rl.checkpoints import (
    Checkpoint,
    Fill,
    folder_name,
    list_checkpoints,
    model_identity,
    newest_checkpoint,
    progress_key,
    write_checkpoint,
)
from rl.recipe import dump_recipe, load_recipe
from rl.schema import Recipe, Stage
from rl.signs import Row
from rl.task_files import task_checksums
from rollout.episodes import Episode

FORMAT_VERSION = 1
_CONTENTS = ("recipe.yaml", "metrics.jsonl", "episodes", "checkpoints", "adapter")

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

log = logging.getLogger("nibble")


def newest_adapter(run_dir: Path) -> Path:
    if not (run_dir / "adapter").exists():
        raise InputError(f"{run_dir} has no adapter yet: run `nibble train` first, or correct run_dir")
    return run_dir / "adapter"


def has_trained_on_every_row(run_dir: str) -> bool:
    """Whether a stored run held out none of its SFT data, as none did that lacks the key."""
    if not list_checkpoints(Path(run_dir, "checkpoints")):
        return False
    try:
        sft = load_recipe(str(Path(run_dir, "recipe.yaml"))).sft
    except InputError:  # `recipe_changes` tells of that.
        return False
    return sft is not None and ("validation" not in sft.model_fields_set or sft.validation == 0)


def nearest_folder(run_dir: str) -> Path:
    """For a command that must not make `run_dir`, a folder on the same storage."""
    return next(path for path in (Path(run_dir), *Path(run_dir).parents) if path.is_dir())


class RunFolder:
    def __init__(self, recipe: Recipe) -> None:
        """Only reads. A recipe whose model differs from the stored run's is refused."""
        self._recipe, self._identity = recipe, model_identity(recipe.model)
        self.path = Path(recipe.run_dir)
        self._checkpoints = self.path / "checkpoints"
        self._start = Checkpoint(self._checkpoints / ".start", "dapo", 0)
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
        with lock, self._full_disk_explained():
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(
                    f"another process is training in {self.path}: stop it, or choose another run_dir"
                ) from None
            self._pass_over_damaged()
            self._read()  # Another process may have written until a moment ago.
            if self.checkpoint is None and (self.path / "adapter").exists():
                raise InputError(
                    f"{self.path} has an adapter but no checkpoint, and a new run would overwrite it: "
                    f"choose another run_dir, with model.warm_start={self.path / 'adapter'} to build on it"
                )
            self._replace("run.json", lambda draft: write_versioned(draft, FORMAT_VERSION, {"id": self.run_id}))
            (self.path / "episodes").mkdir(exist_ok=True)
            for meeting in self.path.glob(".ranks-*"):  # Left by a kill.
                shutil.rmtree(meeting, ignore_errors=True)
            if self.checkpoint is None and self._start.folder.exists():  # This launch may begin elsewhere.
                self._start.delete()
            self.rewind()
            try:
                yield
            except InputError:
                if is_new and not self.rows:  # A run that was refused leaves nothing behind.
                    shutil.rmtree(self.path, ignore_errors=True)
                raise

    def recipe_changes(self) -> list[str]:
        """How the recipe differs from the one that the stored run was last trained with."""
        path, files = self.path / "recipe.yaml", self.path / "files.json"
        if not (self.checkpoint and path.exists()):
            return []
        try:  # An older nibble knew fewer keys, which then had their defaults.
            stored = load_recipe(str(path)).model_dump(mode="json")
        except InputError as error:
            return [f"its recipe.yaml cannot be compared, and is replaced ({error})"]
        return [
            *changes.changed_keys(stored, self._recipe.model_dump(mode="json")),
            *self.checkpoint.config_changes(self._identity),
            *changes.changed_files(read_json(files) if files.exists() else {}, self._task_checksums),
        ]

    @cached_property
    def _task_checksums(self) -> dict[str, str]:
        return task_checksums(self._recipe)

    def comparable_rows(self) -> list[Row]:
        """The lines since the last resume that changed what is played, or how it is paid."""
        return self.histories()[-1]

    def has_a_new_task(self) -> bool:
        """Whether no line yet is of what this launch plays."""
        return not self.comparable_rows() or changes.change_the_task(self.recipe_changes())

    def write_recipe(self) -> None:
        if self.checkpoint and (found := self.recipe_changes()):
            with (self.path / "changes.jsonl").open("a") as file:
                after = {"stage": self.checkpoint.stage, "step": self.checkpoint.step}
                file.write(json.dumps(after | {"changes": found}) + "\n")
        text = dump_recipe(self._recipe)
        self._replace("recipe.yaml", lambda draft: draft.write_text(text, encoding="utf-8"))
        self._replace("files.json", lambda draft: draft.write_text(json.dumps(self._task_checksums)))

    def append(self, row: Row) -> None:
        self.rows.append(row)
        with (self.path / "metrics.jsonl").open("a") as file:
            file.write(json.dumps(row) + "\n")

    def save_checkpoint(self, stage: Stage, step: int, fill: Fill) -> None:
        flush_to_disk(self.path / "metrics.jsonl")
        checkpoint = Checkpoint(self._checkpoints / folder_name(stage, step), stage, step)
        write_checkpoint(checkpoint, self._identity, fill)
        self.checkpoint = checkpoint
        self._copy_adapter(checkpoint)

    def save_start(self, fill: Fill) -> None:
        """Where DAPO begins with no SFT. It stays hidden, and binds no resume, unless the guard goes back to it."""
        if self._start.folder.exists():
            self._start.delete()
        write_checkpoint(self._start, self._identity, fill)

    def prune(self, is_final: bool) -> None:
        checkpoints = list_checkpoints(self._checkpoints)
        if healthy := retention.last_healthy(checkpoints, self.rows, is_final):
            healthy.mark_healthy()
        for checkpoint in retention.dispensable(checkpoints, self.histories(), self._recipe.checkpoint.keep, is_final):
            checkpoint.delete()
        if healthy and self._start.folder.exists():
            spare = retention.dispensable([self._start, *checkpoints], self.histories(), 1, is_final)
            if is_final or self._start in spare:
                self._start.delete()

    def best_checkpoint(self) -> Checkpoint | None:
        return retention.best_evaluated(list_checkpoints(self._checkpoints), self.comparable_rows())

    def histories(self) -> list[list[Row]]:
        return changes.histories(self.rows, changes.read_entries(self.path / "changes.jsonl"))

    def go_back_to_healthy(self, to_best: bool = False) -> Checkpoint | None:
        """Never to before the best. Later checkpoints are set aside, and their lines stay until the next launch."""
        if self._start.folder.exists():
            self._start.folder.rename(self._checkpoints / folder_name("dapo", 0))
        checkpoints = list_checkpoints(self._checkpoints)
        healthy = retention.last_healthy(checkpoints, self.rows)
        best = retention.best(checkpoints, self.comparable_rows())
        if best and (to_best or not healthy or checkpoints.index(best) > checkpoints.index(healthy)):
            healthy = best
        if healthy:
            for checkpoint in reversed(checkpoints[checkpoints.index(healthy) + 1 :]):
                checkpoint.set_aside("collapsed")
            self.checkpoint = healthy
            healthy.mark_healthy()
            self._copy_adapter(healthy)
        return healthy

    def write_episodes(self, name: str, episodes: Sequence[Episode]) -> None:
        with (self.path / "episodes" / f"{name}.jsonl").open("w") as file:
            for episode in episodes:
                turns = [{"observation": t.observation, "action": t.action, "reward": t.reward} for t in episode.turns]
                row = {"seed": episode.seeds.env, "reward": episode.reward, "info": episode.info, "turns": turns}
                dropped = {"reward": None, "failure": episode.failure.cause} if episode.failure else {}
                row |= {"stop_reason": episode.stop_reason, "labels": episode.labels, "system": episode.system or None}
                file.write(json.dumps(row | dropped) + "\n")

    def video_path(self, name: str) -> Path:
        return self.path / "episodes" / f"{name}.gif"

    def rewind(self) -> None:
        """Steps after the checkpoint will be taken again, so their lines go, as does a line that a kill cut short."""
        path = self.path / "metrics.jsonl"
        self.rows = []
        if self.checkpoint:
            self._copy_adapter(self.checkpoint)
            last = progress_key(self.checkpoint.stage, self.checkpoint.step)
            lines = path.read_text().split("\n")[:-1] if path.exists() else []
            try:
                self.rows = [row for row in map(json.loads, lines) if progress_key(row["stage"], row["step"]) <= last]
            except (ValueError, KeyError, TypeError) as error:
                raise InputError(f"{path} has a damaged line ({error!r}): delete that line") from None
            stored = changes.read_entries(self.path / "changes.jsonl")
            if (moved := changes.moved_back(stored, self.checkpoint)) != stored:
                self._replace_lines("changes.jsonl", moved)
        self._replace_lines(path.name, self.rows)

    def _replace_lines(self, name: str, lines: Sequence[dict[str, Any]]) -> None:
        self._replace(name, lambda draft: draft.write_text("".join(json.dumps(line) + "\n" for line in lines)))

    def _pass_over_damaged(self) -> None:
        """Nothing is moved unless there is a whole checkpoint to go on from."""
        damaged: dict[Checkpoint, str] = {}
        for checkpoint in reversed(list_checkpoints(self._checkpoints)):
            if damage := checkpoint.damage():
                damaged[checkpoint] = damage
                continue
            for newer, damage in damaged.items():
                aside = newer.set_aside("damaged")
                log.warning(
                    f"{newer.folder} is damaged ({damage}). It is now {aside.name}, and {checkpoint.folder} is used"
                )
            return
        if damaged:
            found = "; ".join(f"{checkpoint.folder} is damaged ({damage})" for checkpoint, damage in damaged.items())
            raise InputError(
                f"{found}. There is no other checkpoint: restore one from a copy, or choose a new run_dir, "
                f"with model.warm_start={self.path / 'adapter'}"
            )

    @contextmanager
    def _full_disk_explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = getattr(error, "cause", error)  # Ray wraps an actor's error.
            if cause.errno not in _NO_ROOM:
                raise
            kept = f"checkpoint {self.checkpoint.folder}, which is whole" if self.checkpoint else "the start"
            raise CheckFailed(
                f"cannot write to {self.path} ({cause.strerror}): "
                f"free some space, and the same command goes on from {kept}"
            ) from None

    def _copy_adapter(self, checkpoint: Checkpoint) -> None:
        (self.path / "adapter").mkdir(exist_ok=True)
        for file in (checkpoint.folder / "adapter").glob("*"):
            self._replace(f"adapter/{file.name}", lambda draft, file=file: shutil.copyfile(file, draft))  # type: ignore[misc]

    def _replace(self, name: str, write: Callable[[Path], object]) -> None:
        draft = self.path / ".partial"
        write(draft)
        flush_to_disk(draft)
        draft.replace(self.path / name)
