"""Everything that a run stores."""

import errno
import json
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from nibble.core.errors import CheckFailed, InputError
from nibble.core.files import flush_to_disk, read_json
from nibble.core.progress import log
from nibble.rl.data.sft_data import SftData
from nibble.rl.recipe.schema import Recipe, Stage
from nibble.rl.recipe.stored import comparable, dump_recipe, read_stored_recipe, shown_recipe
from nibble.rl.store import changes, retention, run_ids, stored_split
from nibble.rl.store.checkpoints import (
    Checkpoint,
    Fill,
    folder_name,
    list_checkpoints,
    model_identity,
    newest_checkpoint,
    write_checkpoint,
)
from nibble.rl.store.episode_lines import episode_line, step_lines, write_lines
from nibble.rl.store.history import History, read_history, task_of
from nibble.rl.store.pins import as_trained, with_pins_of
from nibble.rl.store.task_files import input_checksums
from nibble.rl.watch.signs import Row
from nibble.rollout.play.episodes import Episode
from nibble.rollout.play.epochs import TaskOrder
from nibble.rollout.play.groups import Collection
from nibble.trainer.interface import REFERENCE

_CONTENTS = ("recipe.yaml", "metrics.jsonl", "episodes", "checkpoints", "adapter")
_MADE = (*_CONTENTS, "files.json", stored_split.NAME, "engines", "wandb", ".partial", "run.json", ".lock")

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def best_checkpoint(run_dir: Path) -> Checkpoint | None:
    """Of those since the task last changed."""
    newest = newest_checkpoint(run_dir)
    if newest is None:
        return None
    checkpoints = list_checkpoints(run_dir / "checkpoints")
    named = (one for one in checkpoints if one.folder.name == newest.best_after_collapse)
    return next(named, None) or retention.best(checkpoints, read_history(newest, run_dir).by_task()[-1])


def nearest_folder(run_dir: str) -> Path:
    """For a command that must not make `run_dir`, a folder on the same storage."""
    return next(path for path in (Path(run_dir), *Path(run_dir).parents) if path.is_dir())


class RunFolder:
    def __init__(self, recipe: Recipe) -> None:
        """Only reads. A recipe whose model differs from the stored run's is refused."""
        self._recipe, self._identity = recipe, model_identity(as_trained(recipe.model, Path(recipe.run_dir)))
        self.path = Path(recipe.run_dir)
        self._checkpoints = self.path / "checkpoints"
        self._start = Checkpoint(self._checkpoints / ".start", "dapo", 0)
        self._history = History()
        self.run_id = run_ids.new_id()
        self.checkpoint: Checkpoint | None = None
        self._read()

    @property
    def rows(self) -> list[Row]:
        """The metrics of each step."""
        return self._history.rows

    @property
    def task_order(self) -> TaskOrder | None:
        """As the checkpoint has it."""
        return TaskOrder(**self._history.task_order) if self._history.task_order else None

    def _read(self) -> None:
        if (self.path / "run.json").exists():
            self.run_id = run_ids.stored_id(self.path)
        elif taken := [name for name in _CONTENTS if (self.path / name).exists()]:
            raise InputError(f"{self.path} is not a nibble run, yet holds {taken[0]}: choose another run_dir")
        self.checkpoint = newest_checkpoint(self.path)
        if self.checkpoint:
            self.checkpoint.check_identity(self._identity)

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Hold the folder for training, with its contents taken back to the last checkpoint."""
        absent = [self.path / name for name in _MADE if not os.path.lexists(self.path / name)]
        absent_folders = [folder for folder in (self.path, *self.path.parents) if not os.path.lexists(folder)]
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.path / ".lock", blocking=False).acquire()
        except Timeout:
            raise InputError(
                f"another process is training in {self.path}: stop it, or choose another run_dir"
            ) from None
        except OSError as error:
            raise InputError(f"cannot write to run_dir ({error}): choose another") from None
        with lock, self._full_disk_explained():
            self._pass_over_damaged()
            self._read()  # Another process may have written until a moment ago.
            if self.checkpoint is None and (self.path / "adapter").exists():
                raise InputError(
                    f"{self.path} has an adapter but no checkpoint, and a new run would overwrite it: "
                    f"choose another run_dir, with model.warm_start={self.path / 'adapter'} to build on it"
                )
            is_new = not (self.path / "run.json").exists()
            if not is_new and run_ids.is_a_copy(self.path):
                log.info(f"{self.path} is a copy of a run, so it gets a wandb id of its own")
                self.run_id = run_ids.new_id()
                (self.path / "wandb" / "delivered").unlink(missing_ok=True)  # The new wandb run has no step yet.
            self._replace("run.json", lambda draft: run_ids.write_id(draft, self.run_id, self.path))
            (self.path / "episodes").mkdir(exist_ok=True)
            for meeting in self.path.glob(".ranks-*"):  # Left by a kill.
                shutil.rmtree(meeting, ignore_errors=True)
            if self.checkpoint is None and self._start.folder.exists():  # This launch may begin elsewhere.
                self._start.delete()
            self.rewind()
            try:
                yield
            except InputError:
                if is_new and not self.rows:  # A run that was refused leaves nothing of its own behind.
                    _remove(absent, absent_folders)
                raise

    def recipe_changes(self) -> list[str]:
        """How the recipe differs from the one that the stored run was last trained with."""
        path, files = self.path / "recipe.yaml", self.path / "files.json"
        if not (self.checkpoint and path.exists()):
            return []
        try:  # An older nibble knew fewer keys, which then had their defaults.
            stored = read_stored_recipe(self.path)
        except InputError as error:
            return [f"its recipe.yaml cannot be compared, and is replaced ({error})"]
        return [
            *changes.changed_keys(*comparable(with_pins_of(self._recipe, stored), self._recipe)),
            *self.checkpoint.config_changes(self._identity),
            *changes.changed_files(read_json(files) if files.exists() else {}, self._checksums),
        ]

    @cached_property
    def _checksums(self) -> dict[str, str]:
        return input_checksums(self._recipe)

    def comparable_rows(self) -> list[Row]:
        """The lines since the last resume that changed what is played, or how it is paid."""
        return self.histories()[-1]

    def write_recipe(self) -> None:
        if self.checkpoint and (found := self.recipe_changes()):
            with (self.path / "changes.jsonl").open("a") as file:
                after = {"stage": self.checkpoint.stage, "step": self.checkpoint.step}
                file.write(json.dumps(after | {"changes": found}) + "\n")
        text = dump_recipe(self._recipe)
        self._replace("recipe.yaml", lambda draft: draft.write_text(text, encoding="utf-8"))
        self._replace("files.json", lambda draft: draft.write_text(json.dumps(self._checksums)))

    def write_split(self, validation: float | None, data: SftData) -> None:
        self._replace(stored_split.NAME, lambda draft: stored_split.write_split(draft, validation, data))

    def append(self, row: Row) -> None:
        self.rows.append(row)
        with (self.path / "metrics.jsonl").open("a") as file:
            file.write(json.dumps(row) + "\n")

    def save_checkpoint(self, stage: Stage, step: int, fill: Fill, order: TaskOrder | None = None) -> None:
        self._history.task_order = asdict(order) if order else {}
        checkpoint = Checkpoint(self._checkpoints / folder_name(stage, step), stage, step)
        write_checkpoint(checkpoint, self._identity, self._history.as_json(), fill)
        self.checkpoint = checkpoint
        self._copy_adapter(checkpoint)

    def save_start(self, fill: Fill) -> None:
        """Where DAPO begins with no SFT. It stays hidden, and binds no resume, unless the guard goes back to it."""
        if self._start.folder.exists():
            self._start.delete()
        write_checkpoint(self._start, self._identity, self._history.as_json(), fill)

    def reference_adapter(self) -> Path:
        """The adapter as DAPO began. A checkpoint holds it if it was trained with a KL term."""
        checkpoints = list_checkpoints(self._checkpoints)
        cloned = [row["step"] for row in self.rows if row["stage"] == "sft"]
        start = ("sft", cloned[-1]) if cloned else ("dapo", 0)
        folders = [one.folder / REFERENCE for one in reversed(checkpoints)]
        folders += [one.folder / "adapter" for one in (*checkpoints, self._start) if (one.stage, one.step) == start]
        if found := next(filter(Path.exists, folders), None):
            return found
        raise InputError(
            f"dapo.kl holds the policy near the one that DAPO began with, which {self.path} no longer has, as it was "
            f"trained without that term: set dapo.kl=0, or set model.warm_start={self.path / 'adapter'} with sft=null "
            "and a new run_dir, to hold it near the present one"
        )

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
        return retention.best(list_checkpoints(self._checkpoints), self.comparable_rows())

    def histories(self) -> list[list[Row]]:
        return self._history.by_task()

    def go_back_to_healthy(self, to_best: bool = False) -> Checkpoint | None:
        """Never to before the best. Later checkpoints are set aside, and their lines stay until the next launch."""
        if self._start.folder.exists():
            self._start.folder.rename(self._checkpoints / folder_name("dapo", 0))
        checkpoints = list_checkpoints(self._checkpoints)
        healthy = retention.last_healthy(checkpoints, self.rows)
        best = self.best_checkpoint()
        if best and (to_best or not healthy or checkpoints.index(best) > checkpoints.index(healthy)):
            healthy = best
        if healthy:
            for checkpoint in reversed(checkpoints[checkpoints.index(healthy) + 1 :]):
                checkpoint.set_aside("collapsed")
            self.checkpoint = healthy
            healthy.mark_gone_back_to(best or healthy)
            self._copy_adapter(healthy)
        return healthy

    def write_episodes(self, name: str, episodes: Sequence[Episode]) -> None:
        write_lines(self.path / "episodes" / f"{name}.jsonl", map(episode_line, episodes))

    def write_groups(self, step: int, groups: Collection) -> None:
        megabytes = self._recipe.dapo.stored_mb if self._recipe.dapo else None
        write_lines(self.path / "episodes" / f"dapo-{step:06d}.jsonl", step_lines(groups, megabytes))

    def video_path(self, name: str) -> Path:
        return self.path / "episodes" / f"{name}.gif"

    def rewind(self) -> None:
        """Steps after the checkpoint will be taken again, so metrics.jsonl is written anew from its history."""
        self._history = read_history(self.checkpoint, self.path) if self.checkpoint else History()
        is_new = not self._history.task and changes.change_the_task(self.recipe_changes())
        self._history.go_on_with(task_of(shown_recipe(self._recipe), self._checksums), is_new)
        if self.checkpoint:
            self._copy_adapter(self.checkpoint)
            stored = changes.read_entries(self.path / "changes.jsonl")
            shown = [entry | {"changes": list(map(changes.without_secrets, entry["changes"]))} for entry in stored]
            if (moved := changes.moved_back(shown, self.checkpoint)) != stored:
                self._replace_lines("changes.jsonl", moved)
        self._replace_lines("metrics.jsonl", self.rows)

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
            self._replace(f"adapter/{file.name}", partial(shutil.copyfile, file))

    def _replace(self, name: str, write: Callable[[Path], object]) -> None:
        draft = self.path / ".partial"
        write(draft)
        flush_to_disk(draft)
        draft.replace(self.path / name)


def _remove(paths: Sequence[Path], folders_if_empty: Sequence[Path]) -> None:
    with suppress(OSError):
        for path in paths:
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
        for folder in folders_if_empty:
            folder.rmdir()
