"""A file of prompts with its reward function, read and checked once in a process."""

import functools
import os
import reprlib
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

from envs.prompts.reward import Reward
from policy.errors import InputError
from policy.jsonl import SURROGATE, BadRow, read_rows

IN_PACKAGE = "pkg://"


@dataclass(frozen=True)
class Task:
    rows: list[dict[str, Any]]
    reward: Reward


def load_task(data: str | os.PathLike[str], reward: str) -> Task:
    if not (isinstance(data, str | os.PathLike) and data):
        raise InputError(f"the prompts' data is {data!r}: name a JSONL file")
    if not isinstance(reward, str):
        raise InputError(f"the reward is {reward!r}: write path/to/file.py:function, or module:function")
    return _load(os.fspath(data), reward, os.getcwd())


@functools.cache
def _load(data: str, reward_name: str, working_folder: str) -> Task:
    """`working_folder` keeps apart the files that one relative path can mean."""
    path = _locate(data)
    if os.path.exists(path) and path.is_fifo():
        raise InputError(f"{data} is a pipe, and every rollout actor reads the prompts itself: save them to a file")
    reward = Reward(reward_name)

    def checked(row: dict[str, Any]) -> dict[str, Any]:
        if "prompt" not in row:
            raise BadRow(f"its keys are {reprlib.repr(list(row))}: add a prompt")
        if not (_is_text(row["prompt"]) and row["prompt"]):
            raise BadRow(f"its prompt is {reprlib.repr(row['prompt'])}: write the user's turn as one string of text")
        if not (row.get("system") is None or _is_text(row["system"])):
            raise BadRow(f"its system is {reprlib.repr(row['system'])}: write one string of text, or leave it out")
        reward.check_row(row)
        return row

    return Task(read_rows(path, checked), reward)


def _locate(data: str) -> Path:
    if not data.startswith(IN_PACKAGE):
        return Path(os.path.expanduser(data))
    package, _, inside = data.removeprefix(IN_PACKAGE).partition("/")
    try:
        return Path(str(resources.files(package) / inside))
    except (ImportError, TypeError, ValueError) as error:
        raise InputError(f"cannot find {data} ({error}): write {IN_PACKAGE}installed.package/file.jsonl") from None


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and not SURROGATE.search(value)
