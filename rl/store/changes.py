"""changes.jsonl: what each resume changed, in words."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from nibble.rl.recipe.masking import MASK, hidden, masked, names_a_secret
from nibble.rl.store.checkpoints import Checkpoint, progress_key

Entry = dict[str, Any]
"""A line of changes.jsonl."""

OF_THE_TEACHER = tuple(f"dapo.teacher.{key}" for key in ("adapter", "base", "weight", "reward_weight"))
OF_THE_TASK = (
    *OF_THE_TEACHER,
    *("env.id", "env.agent", "env.args", "env.failure_reward", "seed", "chat"),
    *("eval.args", "eval.sets", "eval.episodes", "eval.samples", "eval.temperature"),
    *("rollout.temperature", "rollout.max_tokens", "rollout.max_episode_tokens", "trainer.token_budget"),
    *("rollout.top_p", "rollout.top_k", "rollout.stop"),
)
TEMPLATE = "chat.template"
_OF_NUMBERS = re.compile("was {0}, and is now {0}".format(r"(-?\d[\d.e+-]*|True|False|None)"))
_QUOTED_PAIR = re.compile(r"""(?P<name>'[^']*'): ('[^']*'|"[^"]*")""")


def differences(old: Any, new: Any, key: str = "") -> Iterator[tuple[str, Any, Any]]:
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            yield from differences(old.get(name), new.get(name), f"{key}.{name}".lstrip("."))
    elif old != new:
        yield key, old, new


def changed_keys(old: Any, new: Any) -> Iterator[str]:
    for key, before, now in differences(old, new):
        if not (isinstance(before, str) and isinstance(now, str) and names_a_secret(*key.split("."))):
            yield f"{key} was {before}, and is now {now}"


def changed_files(old: dict[str, str], new: dict[str, str]) -> list[str]:
    """From their checksums. Those of environment variables are under `key:VARIABLE`."""

    def sentence(name: str) -> str:
        key, _, variable = name.partition(":")
        if variable:
            return f"{key} reads the variable {variable}, whose value has changed"
        if key == TEMPLATE:
            return f"{key}, which the base supplies with its end tokens, has changed"
        return f"{key} names a file whose content has changed"

    return [sentence(name) for name in new if old.get(name, new[name]) != new[name]]


def change_the_task(changes: Iterable[str]) -> bool:
    """For a checkpoint of an older nibble, which does not say what its task was."""
    return any(change.startswith(OF_THE_TASK) and not _is_of_a_secret(change) for change in changes)


def without_secrets(change: str) -> str:
    """An older nibble recorded every value."""
    if _is_of_a_secret(change) and " was " in change:
        return f"{change.partition(' ')[0]} has changed"
    change = _QUOTED_PAIR.sub(lambda pair: f"{pair[1]}: {MASK!r}" if names_a_secret(pair[1]) else pair[0], change)
    return hidden(masked(change))


def _is_of_a_secret(change: str) -> bool:
    key, _, rest = change.partition(" ")
    return names_a_secret(*key.split(".")) and not (rest.startswith("names a file") or _OF_NUMBERS.fullmatch(rest))


def read_entries(path: Path) -> list[Entry]:
    entries = []
    for line in path.read_text().splitlines() if path.exists() else []:
        with suppress(ValueError):  # A kill may have cut it short.
            entries.append(json.loads(line))
    return entries


def moved_back(entries: Sequence[Entry], checkpoint: Checkpoint) -> list[Entry]:
    """When a run goes back, a change that was made at a later step holds from there."""
    here = {"stage": checkpoint.stage, "step": checkpoint.step}
    return [entry | here if place_of(entry) > place_of(here) else entry for entry in entries]


def place_of(line: dict[str, Any]) -> tuple[int, int]:
    return progress_key(line["stage"], line["step"])
