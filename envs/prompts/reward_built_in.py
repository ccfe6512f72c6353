"""The rewards `math` and `exact`, which compare a reply with the row's gold answer."""

import functools
import math
import re
import reprlib
import threading
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from nibble.core.errors import InputError
from nibble.core.jsonl import BadRow
from nibble.core.transcripts import Score
from nibble.envs.prompts.reward_forms import gold_of

_MOST_PARSED = 1000
"""Different gold answers in LaTeX that the check parses, at some milliseconds each."""
_NUMBER = r"-?(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?"
_PLAIN_NUMBER = re.compile(_NUMBER)
_MARKED = re.compile(rf"####[ \t]*(\$?{_NUMBER})\.?[ \t]*$|<answer>((?:(?!<answer>).)*?)</answer>", re.M | re.S)
_TEXT_COMMAND, _WORD = (
    re.compile(r"\\(?:text|mbox|math)\w*\s*\{[^{}]*\}|\\(?:begin|end)\{\w*\}|\\[a-zA-Z]+"),
    r"[^\W\d_]{2,}",
)
_ITEM = rf"(?:\\\(|[$*]{{0,3}}){_NUMBER}(?!\d)(?:\\\)|[$*]{{0,3}})"
_OR = r",?\s+(?:or|and)(?:\s+(?:maybe|perhaps|possibly))?\s+"
_SPACED_THOUSANDS = r"\d{1,3}(?: \d{3})+(?!\d)"
_CANDIDATES = re.compile(
    rf"(?<![\d.,])(?!{_SPACED_THOUSANDS}){_ITEM}"
    rf"(?:(?:[,;]?\s+{_ITEM}){{2,}}(?:{_OR}{_ITEM})*|(?:,\s+{_ITEM})?(?:{_OR}{_ITEM})+)"
)
"""As `17 or 18`, and `16, 17, 18`. math-verify would take the last for the answer."""


def score(name: str, reply: str, gold: Any) -> list[Score | None]:
    try:
        is_right = reply.strip() in _texts(gold) if name == "exact" else _is_equal(reply, _formula(gold))
    except BadRow as error:
        raise InputError(f"a row cannot be scored by the reward {name}, as {error}") from None
    return [Score(float(is_right), {"is_success": is_right})]


def warm_up() -> None:
    _is_equal("1", "x")


class GoldCheck:
    """Refuses a row whose gold answer no reply could match."""

    def __init__(self, name: str, column: str) -> None:
        self._name, self._column, self._parsed = name, column, set[str]()

    def __call__(self, row: Mapping[str, Any]) -> None:
        if (gold := gold_of(row, self._column)) is None:
            raise BadRow(
                f"the reward {self._name} finds no value under {self._column!r} among {reprlib.repr(list(row))}: "
                "add one, or set env.args.answer to the column of gold answers"
            )
        if self._name == "exact":
            _texts(gold)
        elif not _PLAIN_NUMBER.fullmatch(formula := _formula(gold)) and len(self._parsed) < _MOST_PARSED:
            if formula not in self._parsed and isinstance(_parse(formula), str | None):
                raise BadRow(f"math-verify cannot read its answer {formula!r:.80}: write a number, or valid LaTeX")
            self._parsed.add(formula)


def _texts(gold: Any) -> list[str]:
    """A list holds several right answers."""
    given = gold if isinstance(gold, list) else [gold]
    if not (given and all(isinstance(one, str | int | float) and one == one and str(one).strip() for one in given)):
        raise BadRow(f"its answer is {reprlib.repr(gold)}: write a text, a number, or a list of those")
    return [str(one).strip() for one in given]


def _formula(gold: Any) -> str:
    """The gold answer, without the working that may come before it."""
    if type(gold) is int or (type(gold) is float and math.isfinite(gold)):
        return format(Decimal(str(gold)), "f")
    if not isinstance(gold, str):
        raise BadRow(f"its answer is {reprlib.repr(gold)}: write a number, or LaTeX")
    if boxes := _boxes(gold):
        return ", ".join(boxes)
    if not (formula := gold.rpartition("####")[2].strip()) or _has_words(formula, 3):
        raise BadRow(f"its answer is {reprlib.repr(gold)}: write the result alone, after ####, or in \\boxed{{}}")
    return formula


def _is_equal(reply: str, formula: str) -> bool:
    """Several marked answers that differ make a set, which equals only a gold answer that is the same set."""
    from math_verify import verify

    if not (boxes := _boxes(reply)) and (marked := _MARKED.findall(reply)):
        reply = ", ".join(dict.fromkeys("".join(groups).strip() for groups in marked))
    bare, wants_number = reply.strip().rstrip(".").strip("*"), bool(_PLAIN_NUMBER.fullmatch(formula))
    is_prose = "\n" in bare or (_has_words(bare, 1) and " " in bare)
    if boxes:
        said = _parse(", ".join(boxes))
    elif is_prose or (wants_number and not re.search(r"\\|^[\d,]+(?:, [\d,]+)+$", bare)):
        said = _parse(_CANDIDATES.sub("?", reply) if wants_number else reply, is_prose=True)
    else:
        said = _parse(bare)
    return verify(_parse(formula), said)


def _boxes(text: str) -> list[str]:
    """The different things that it puts in `\\boxed{}`."""
    found = []
    for opened in re.finditer(r"\\boxed\s*\{", text):
        depth = 1
        for brace in re.compile(r"(?<!\\)[{}]").finditer(text, opened.end()):
            if not (depth := depth + (1 if brace[0] == "{" else -1)):
                found.append(text[opened.end() : brace.start()].strip())
                break
    return list(dict.fromkeys(filter(None, found)))


def _has_words(text: str, count: int) -> bool:
    """So many in a row, outside of LaTeX's commands."""
    return bool(re.search(r"\s+".join([_WORD] * count), _TEXT_COMMAND.sub("0", text)))


@functools.lru_cache(maxsize=256)
def _parse(text: str, is_prose: bool = False) -> Any:
    """One expression. LaTeX that cannot be read stays a string, which equals only the same string."""
    from math_verify import parse

    seconds = 5 if threading.current_thread() is threading.main_thread() else 0  # It keeps time with a signal.
    found = parse(text if is_prose else f"\\boxed{{{text.strip()}}}", parsing_timeout=seconds)
    return found[0] if found else None
