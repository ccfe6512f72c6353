"""The GIFs that the page embeds."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from nibble.core.errors import InputError
from nibble.rl.report.stored_episodes import episode_files
from nibble.rl.report.stored_run import StoredRun

MAX_BYTES = 8_000_000
"""Of all the page's GIFs together."""


@dataclass(frozen=True)
class Replay:
    run: int
    title: str
    file: str
    gif: str = ""
    """In base64."""
    problem: str = ""
    """Why there is no `gif`."""


def replays(runs: Sequence[StoredRun]) -> list[Replay]:
    """Of each run's newest evaluation, and of the one that DAPO began with. The newest get the room first."""
    wanted = [(index, order, *one) for index, run in enumerate(runs) for order, one in enumerate(_newest_first(run))]
    made, room = {}, MAX_BYTES
    for index, order, title, path in sorted(wanted, key=lambda one: one[1]):
        content, file = _read(path, room + 1), f"episodes/{path.name}"
        if len(content) > room:
            made[index, -order] = Replay(index, title, file, problem="is left out, to keep this page small")
        elif not (content.startswith(b"GIF8") and content.endswith(b";")):
            made[index, -order] = Replay(index, title, file, problem="is not a whole GIF")
        else:
            made[index, -order] = Replay(index, title, file, base64.b64encode(content).decode())
            room -= len(content)
    return [made[key] for key in sorted(made)]


def _newest_first(run: StoredRun) -> list[tuple[str, Path]]:
    filmed = [(file, file.replay) for file in episode_files(run) if file.replay and file.replay.is_file()]
    before = [(file, gif) for file, gif in filmed[:-1] if file.stage == "sft" or file.step == 0]
    return [(file.title, gif) for file, gif in filmed[-1:] + before[-1:]]


def _read(path: Path, limit: int) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(limit)
    except FileNotFoundError:  # The run is filming it again.
        return b""
    except OSError as error:
        raise InputError(f"cannot read {path} ({error.strerror}): make it a file that you may read") from None
