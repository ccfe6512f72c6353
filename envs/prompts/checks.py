"""What the driver is told of a table of prompts, so that a bad one shows before any model loads."""

import os
from collections.abc import Callable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

from nibble.core.errors import InputError
from nibble.core.messages import Tasks
from nibble.core.tables import Table, located_source
from nibble.core.user.callers import InProcess
from nibble.envs.prompts.rewards import Rewards
from nibble.envs.prompts.rewards import located as located_reward
from nibble.envs.prompts.task import open_tasks
from nibble.envs.prompts.tools import Tools, tool_names
from nibble.envs.prompts.tools import located as located_tools

UNSCORED = {"reward": None}
_ARGS = ("data", "prompt", "reward", "answer", "tools", "max_turns")
_passed: WeakKeyDictionary[Table, set[str]] = WeakKeyDictionary()
"""The arguments with which each table's rows have been checked. A command asks for its tasks several times."""


def located(args: Mapping[str, Any], locate: Callable[[str], str]) -> dict[str, Any]:
    """What is no path is left for `tasks` to judge."""
    locators = {"data": located_source, "reward": located_reward, "tools": located_tools}
    return {name: locators[name](value, locate) if name in locators else value for name, value in args.items()}


def tasks(args: Mapping[str, Any], key: str) -> Tasks:
    if unknown := sorted(args.keys() - {*_ARGS}):
        raise InputError(f"{key}.{unknown[0]} means nothing to nibble/Prompts-v0: give only {', '.join(_ARGS)}")
    if missing := sorted({"data", "reward"} - args.keys()):
        raise InputError(
            f"nibble/Prompts-v0 needs {key}.{missing[0]}: set data to a file, and reward to path/to/file.py:name"
            + ". Only a recipe with dapo.teacher needs no reward" * (missing[0] == "reward")
        )
    rewards = Rewards(args["reward"], args.get("answer", "answer"), args.get("prompt", "prompt"))
    rewards.check()
    if type(turns := args.get("max_turns", 1)) is not int or turns < 1:
        raise InputError(f"{key}.max_turns is {turns!r}: write the most replies in an episode, as a whole number")
    tools = Tools(tool_names(args.get("tools")), os.getcwd()).schemas(InProcess())
    found = open_tasks(args["data"], args.get("prompt", "prompt"))
    table = found.table
    if repr(args) not in _passed.setdefault(table, set()):
        found.check(rewards.check_row)
        _passed[table].add(repr(args))
    return Tasks(table.name, len(table), lambda index: found[index].messages, table.where, tools)
