"""What the driver is told of an agent and its tasks, so that a bad one shows before any model loads."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from nibble.core.errors import InputError
from nibble.core.jsonl import refuse_media
from nibble.core.messages import Tasks
from nibble.core.tables import located_source, open_table
from nibble.rollout.play.agents.agent import Agent


@dataclass(frozen=True)
class AgentChecks:
    agent: str

    def located(self, args: Mapping[str, Any], locate: Callable[[str], str]) -> dict[str, Any]:
        return {name: located_source(value, locate) if name == "data" else value for name, value in args.items()}

    def tasks(self, args: Mapping[str, Any], key: str) -> Tasks:
        """The agent writes its own prompts, so none is known."""
        if "data" not in args:
            raise InputError(f"an agent needs tasks: set {key}.data to a file of rows")
        Agent(self.agent, os.getcwd()).check({name: value for name, value in args.items() if name != "data"})
        for _ in (table := open_table(args["data"])).each(refuse_media):
            pass
        return Tasks(table.name, len(table), lambda index: [], table.where)
