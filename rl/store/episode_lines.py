"""The files in episodes/: what a line holds, and which of a step's groups are stored."""

import json
import math
from collections.abc import Iterable, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

from nibble.rl.recipe.masking import hidden
from nibble.rollout.play.episodes import Episode, Turn
from nibble.rollout.play.groups import Collection, Group

Line = dict[str, Any]

_COLUMN_CHARACTERS = 10_000
_ALWAYS_STORED = 2  # The first group, and the best-paid one.


def write_lines(path: Path, lines: Iterable[Line]) -> None:
    with path.open("w") as file:
        file.writelines(json.dumps(line) + "\n" for line in lines)


def step_lines(groups: Collection, megabytes: float | None) -> list[Line]:
    """Whole groups, by turns the next that was drawn and the next best paid, until one does not fit.

    Groups are drawn independently, so the first few are a fair sample. Passing over a large group would make it unfair.
    """
    drawn, kept = groups.drawn, set(map(id, groups.kept))
    numbers = range(len(drawn))
    # Of equal rewards, one that was trained on says more of what the policy is learning.
    best_first = sorted(numbers, key=lambda n: (-max(drawn[n].rewards, default=-math.inf), id(drawn[n]) not in kept))
    room = math.inf if megabytes is None else megabytes * 1e6
    stored: dict[int, list[Line]] = {}
    sample = set()
    for place, number in enumerate(chain(*zip(numbers, best_first, strict=True))):
        if number not in stored:
            lines = _group_lines(drawn[number], number, id(drawn[number]) in kept)
            room -= sum(len(json.dumps(line)) + 1 for line in lines)
            if room < 0 and place >= _ALWAYS_STORED:
                break
            stored[number] = lines
        if place % 2 == 0:
            sample.add(number)
    return [line | {"in_sample": number in sample} for number in sorted(stored) for line in stored[number]]


def episode_line(episode: Episode) -> Line:
    turns = [_turn(turn) for turn in episode.turns]
    line = {"seed": episode.seeds.env, "reward": episode.reward, "info": episode.info, "turns": turns}
    if episode.failure:
        line |= {"reward": episode.reward if episode.turns else None, "failure": episode.failure.cause}
    line |= {"stop_reason": episode.stop_reason, "labels": episode.labels, "system": episode.system or None}
    task = {name: _bounded(value) for name, value in _plain(episode.task).items()}
    # An environment's error may quote its key.
    return hidden(line) | _present(task=task, penalty=episode.penalty, set=episode.seeds.eval_set)


def _group_lines(group: Group, number: int, is_kept: bool) -> list[Line]:
    return [
        episode_line(episode) | {"group": number, "trained": is_kept and bool(episode.turns), "in_sample": False}
        for episode in group.episodes + group.dropped
    ]


def _turn(turn: Turn) -> Line:
    return {
        "observation": turn.observation,
        "action": turn.action,
        "reward": turn.reward,
        "tokens": len(turn.reply.ids),
        "cut": turn.reply.truncated,
        "parent": turn.parent,
        **_present(
            thinking=turn.thinking, calls=_plain(turn.calls), mistake=turn.mistake, messages=_plain(turn.messages)
        ),
    }


def _present(**fields: Any) -> Line:
    return {name: value for name, value in fields.items() if value}


def _plain(value: Any) -> Any:
    """What JSON lacks, such as a date, bytes or NaN, becomes text. Secrets are hidden in the keys too."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {hidden(str(name)): _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return hidden(str(value))


def _bounded(value: Any) -> Any:
    """A column may hold megabytes of test cases, and every episode of a group repeats it."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return value if len(text) <= _COLUMN_CHARACTERS else shortened(text, _COLUMN_CHARACTERS)


def shortened(text: str, characters: int) -> str:
    """Keeps both ends. Hide the secrets first, as half of one is not recognized."""
    half = characters // 2
    left_out = len(text) - 2 * half
    return text if left_out <= 0 else f"{text[:half]}\n[{left_out:,} characters left out]\n{text[-half:]}"
