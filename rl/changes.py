"""What a resume changed, and which of a run's rewards can still be compared."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from rl.checkpoints import Checkpoint, progress_key
from rl.signs import Row

Entry = dict[str, Any]
"""A line of changes.jsonl."""

_OF_THE_TASK = (
    *("env.id", "env.args", "eval.args", "eval.episodes", "seed", "chat."),
    *("rollout.temperature", "rollout.max_tokens", "rollout.max_episode_tokens", "trainer.token_budget"),
)


def changed_keys(old: Any, new: Any, key: str = "") -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            yield from changed_keys(old.get(name), new.get(name), f"{key}.{name}".lstrip("."))
    elif old != new:
        yield f"{key} was {old}, and is now {new}"


def changed_files(old: dict[str, str], new: dict[str, str]) -> list[str]:
    """From their checksums."""
    return [f"{key} names a file whose content has changed" for key in new if old.get(key, new[key]) != new[key]]


def change_the_task(changes: Iterable[str]) -> bool:
    """That is what is played, or how it is paid."""
    return any(change.startswith(_OF_THE_TASK) for change in changes)


def read_entries(path: Path) -> list[Entry]:
    entries = []
    for line in path.read_text().splitlines() if path.exists() else []:
        with suppress(ValueError):  # A kill may have cut it short.
            entries.append(json.loads(line))
    return entries


def moved_back(entries: Sequence[Entry], checkpoint: Checkpoint) -> list[Entry]:
    """When a run goes back, a change that was made at a later step holds from there."""
    here = {"stage": checkpoint.stage, "step": checkpoint.step}
    return [entry | here if _place(entry) > _place(here) else entry for entry in entries]


def histories(rows: Sequence[Row], entries: Sequence[Entry]) -> list[list[Row]]:
    """The metrics, cut wherever the task changed."""
    cuts = [_place(entry) for entry in entries if change_the_task(entry["changes"])]
    parts: list[list[Row]] = [[] for _ in range(len(cuts) + 1)]
    for row in rows:
        parts[sum(cut < _place(row) for cut in cuts)].append(row)
    return parts


def _place(line: dict[str, Any]) -> tuple[int, int]:
    return progress_key(line["stage"], line["step"])
