"""Between replies and presses."""

import re
from collections.abc import Sequence
from itertools import groupby

from nibble.envs.mario.console import DOWN, LEFT, RIGHT, A, B

ACTIONS = {"run": RIGHT | B, "jump": RIGHT | B | A, "walk": RIGHT, "wait": 0, "left": LEFT}
"""Those of the ten-word view."""
PRESSES = ACTIONS | {"hop": A, "back": LEFT | A, "down": DOWN}
MAX_PRESSES = 8

_NAMES = {buttons: name for name, buttons in PRESSES.items()}
_READ_CHARACTERS = 2000
_NAME = rf"(?<![a-wyz])({'|'.join(PRESSES)})(?![a-wyz]|x[a-z])"  # An x may touch it: "runx3", "3xrun".
_COUNT_AFTER = re.compile(rf"{_NAME}(?: right)?(?:[ :=(x]*(?:for )?(\d+))?")
_COUNT_BEFORE = re.compile(rf"(?:(\d+)(?:[ x]|times)*)?{_NAME}")
_FILLERS = {"x", "times", "for", "then", "and", "press", "right"}


def read_word(reply: object) -> bytes:
    """The press of a reply that is one of `ACTIONS`, and otherwise none."""
    word = reply.strip().lower() if isinstance(reply, str) else ""
    return bytes([ACTIONS[word]]) if word in ACTIONS else b""


def read_presses(reply: object) -> bytes:
    """The first `MAX_PRESSES` of a reply's answer, with a byte of buttons for each."""
    presses = b""
    for item in re.split(r"[,;\n]", _answer(reply) if isinstance(reply, str) else ""):
        if re.match(r"(?:\W|then|and|press)*\d", item):
            counted = [(name, count) for count, name in _COUNT_BEFORE.findall(item)]
        else:
            counted = _COUNT_AFTER.findall(item)
        for name, count in counted:
            presses += bytes([PRESSES[name]]) * min(int(count or 1), MAX_PRESSES)
    return presses[:MAX_PRESSES]


def write_presses(presses: Sequence[int]) -> str:
    runs = ((_NAMES[buttons], len(list(run))) for buttons, run in groupby(presses))
    return ", ".join(name if count == 1 else f"{name} x{count}" for name, count in runs)


def _answer(reply: str) -> str:
    """The last stretch of sentences that hold only presses, or failing that the last sentence that names one."""
    text = reply.lower().rpartition("</think>")[2].partition("<think>")[0][-_READ_CHARACTERS:]
    text = re.sub(r"(?m)^[ \t]*\d+[.)](?!\d)", "", text)  # A list's numbers are not counts.
    text = re.sub(r"\(([^()]*)\)", lambda aside: aside[0] if _is_bare(aside[1]) else " ", text)
    text = re.sub(r"\b(?:run|walk) left\b", "left", text).replace("jump left", "back")
    text = re.sub(r"</?\w+>|[*_`\"'\N{MULTIPLICATION SIGN}]", " ", text)
    sentences = [part for part in re.split(r"[.!?\n]|:(?![ x]*\d+ *(?:\W|$))", text) if re.search(r"\w", part)]
    stretches = ["\n".join(stretch) for is_bare, stretch in groupby(sentences, _is_bare) if is_bare]
    return next((part for part in reversed(sentences + stretches) if re.search(_NAME, part)), "")


def _is_bare(sentence: str) -> bool:
    return set(re.findall(r"[^\W\d]+", re.sub(_NAME, " ", sentence))) <= _FILLERS
