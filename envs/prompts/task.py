"""The tasks in a table of prompts."""

import difflib
import reprlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from nibble.core.errors import InputError
from nibble.core.jsonl import BadRow, refuse_media
from nibble.core.tables import Source, open_table
from nibble.core.turns import SURROGATE, BadMessage, Message, read_messages, system_turn, user


@dataclass(frozen=True)
class Task:
    messages: list[Message]
    row: dict[str, Any]

    def opening(self) -> tuple[str | list[Message], dict[str, Any]]:
        """As `reset` returns it. A lone turn of the user's is text, and any other conversation is its messages."""
        match self.messages:
            case [{"role": "user", "content": text}]:
                return text, {}
            case [{"role": "system", "content": system}, {"role": "user", "content": text}]:
                return text, {"system_prompt": system}
        return self.messages, {}


class PromptTasks:
    """Each is read when it is asked for."""

    def __init__(self, data: Source, prompt: str) -> None:
        if not (isinstance(prompt, str) and prompt):
            raise InputError(f"the prompts' column is {prompt!r}: give its name, such as prompt")
        self.table, self._column = open_table(data), prompt

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, index: int) -> Task:
        return self.table.read(index, self._task)

    def __iter__(self) -> Iterator[Task]:
        return self.table.each(self._task)

    def check(self, check_row: Callable[[dict[str, Any]], object]) -> None:
        """Of every row. `check_row` may raise `BadRow`."""

        def check(row: dict[str, Any]) -> None:
            refuse_media(row)
            check_row(self._task(row).row)

        for index in range(len(self)):
            self.table.read(index, check)

    def _task(self, row: dict[str, Any]) -> Task:
        column = self._column
        if column not in row:
            raise BadRow(f"its keys are {list(row)!r:.200}: {_how_to_name(column, row)}")
        if not ((system := row.get("system")) is None or _is_text(system)):
            raise BadRow(f"its system is {reprlib.repr(system)}: write one string of text, or leave it out")
        if not (isinstance(prompt := row[column], list) or (_is_text(prompt) and prompt)):
            raise BadRow(
                f"its {column} is {reprlib.repr(prompt)}: write the user's turn as text, or a list of messages"
            )
        try:
            messages = read_messages(prompt) if isinstance(prompt, list) else [user(prompt)]
        except BadMessage as error:
            raise BadRow(f"in its {column}, {error}") from None
        if (last := messages[-1]["role"]) not in ("user", "tool"):
            raise BadRow(f"its {column} ends with the {last}'s turn: end it with the turn that the model is to answer")
        if messages[0]["role"] != "system":
            return Task([*system_turn(system or ""), *messages], row)
        if system and system != messages[0]["content"]:
            raise BadRow(f"its system differs from the system turn in its {column}: keep one of them")
        return Task(messages, row)


def open_tasks(data: Source, prompt: str = "prompt") -> PromptTasks:
    """`prompt` names the column."""
    return PromptTasks(data, prompt)


def _how_to_name(column: str, row: dict[str, Any]) -> str:
    names = {name.lower(): name for name in row}
    usual = [name for name in ("prompt", "question", "problem", "messages", "instruction", "query") if name in names]
    if near := difflib.get_close_matches(column.lower(), names, n=1, cutoff=0.7) or usual:
        return f"add a {column}, or set env.args.prompt={names[near[0]]}"
    return f"add a {column}, or name the prompts' column in env.args.prompt"


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and (value.isascii() or not SURROGATE.search(value))
