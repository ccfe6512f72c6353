"""A run's history, which each checkpoint holds. It decides what is healthy, what is best, and when DAPO ends."""

import json
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

from nibble.core.errors import InputError
from nibble.core.files import read_json
from nibble.rl.recipe.masking import names_a_secret
from nibble.rl.store import changes
from nibble.rl.store.checkpoints import HISTORY, Checkpoint, progress_key
from nibble.rl.watch.signs import Row

Task = dict[str, Any]
"""What is played and how it is paid: the values of the recipe's keys that say so, and their files' checksums."""
_ONCE_FIXED: Task = {"rollout.top_p": 1.0, "rollout.top_k": None, "rollout.stop": []}
_ONCE_FIXED |= dict.fromkeys(changes.OF_THE_TEACHER)
"""How a run was trained whose checkpoint does not have these keys."""


@dataclass
class History:
    rows: list[Row] = field(default_factory=list)
    """The metrics of each step."""
    task_starts: list[int] = field(default_factory=list)
    """The rows at which the task changed. Rewards are compared only within one task."""
    task: Task = field(default_factory=dict)
    task_order: dict[str, int] = field(default_factory=dict)
    """The fields of a `TaskOrder`. It is empty before DAPO, and for an environment with no `task_count`."""

    def by_task(self) -> list[list[Row]]:
        return [self.rows[start:end] for start, end in pairwise([0, *self.task_starts, len(self.rows)])]

    def go_on_with(self, task: Task, is_new: bool = False) -> None:
        """A key that only one of them has was added by a later nibble. A new secret is no new task."""
        before = _ONCE_FIXED | self.task
        for name in before.keys() & task.keys():
            for key, *values in changes.differences(before[name], task[name], name):
                is_secret = name in changes.OF_THE_TASK and names_a_secret(*key.split("."))
                is_new |= not (is_secret and any(isinstance(value, str) for value in values))
        if is_new and len(self.rows) not in (0, *self.task_starts):
            self.task_starts.append(len(self.rows))
        self.task = task

    def as_json(self) -> str:
        return json.dumps(vars(self))


def task_of(shown_recipe: dict[str, Any], checksums: dict[str, str]) -> Task:
    task: Task = {
        f"checksum of {name}": value for name, value in checksums.items() if name.startswith(changes.OF_THE_TASK)
    }
    for key in changes.OF_THE_TASK:
        value: Any = shown_recipe
        for name in key.split("."):
            value = (value or {}).get(name)
        task[key] = value
    return task


def read_history(checkpoint: Checkpoint, run_dir: Path) -> History:
    if (checkpoint.folder / HISTORY).exists():
        return History(**read_json(checkpoint.folder / HISTORY))
    return _migrated(checkpoint, run_dir)


def _migrated(checkpoint: Checkpoint, run_dir: Path) -> History:
    """An older nibble left its history only in the logs, whose last line a kill may have cut short."""
    path, last = run_dir / "metrics.jsonl", progress_key(checkpoint.stage, checkpoint.step)
    try:
        lines = map(json.loads, path.read_text().split("\n")[:-1] if path.exists() else [])
        rows = [row for row in lines if changes.place_of(row) <= last]
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} has a damaged line ({error!r}): delete that line") from None
    entries = changes.read_entries(run_dir / "changes.jsonl")
    places = [changes.place_of(entry) for entry in entries if changes.change_the_task(entry["changes"])]
    return History(rows, sorted({sum(changes.place_of(row) <= place for row in rows) for place in places} - {0}))
