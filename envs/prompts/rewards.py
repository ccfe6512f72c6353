"""The reward of a task's episodes: a weighted sum of functions, whose code runs wherever a `Caller` sends it."""

import functools
import logging
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from nibble.core.transcripts import Score, Transcript
from nibble.core.turns import assistant, user
from nibble.core.user.callers import Caller, InProcess
from nibble.core.user.failures import CallFailed, Failure
from nibble.envs.prompts import reward_built_in as built_in
from nibble.envs.prompts.reward_forms import NibbleForm, Question, TrainerState, find_form, gold_of
from nibble.envs.prompts.reward_groups import Part, scored_without_culprits
from nibble.envs.prompts.reward_spec import BUILT_IN, Term, located, read_terms

__all__ = ["Rewards", "TrainerState", "located"]

_TRIES, _MOST_THREADS = 4, 1024
_ANY_TRANSCRIPT = Transcript([user("")], [assistant("")])

log = logging.getLogger("nibble")


@dataclass(frozen=True)
class _Traits:
    """All that a rollout actor knows of a function, since it never imports one."""

    takes_groups: bool = False
    is_async: bool = False


_known: WeakKeyDictionary[Caller, dict[tuple[str, str], _Traits]] = WeakKeyDictionary()
_asking = threading.Lock()


class Rewards:
    """The recipe's `reward`. `answer` and `prompt` name columns. Making one imports no code of the user's."""

    def __init__(self, spec: Any, answer: str = "answer", prompt: str = "prompt") -> None:
        self._terms, self._answer, self._prompt, self._folder = read_terms(spec), answer, prompt, os.getcwd()
        self.load = partial(_load, tuple(term.function for term in self._terms), self._folder)
        """Imports the functions, and returns the name of the first one's module. Equal `args` mean equal code."""
        self._checked_columns: set[tuple[str, ...]] = set()
        self._gold_checks = [
            built_in.GoldCheck(term.function, answer) for term in self._terms if term.function in BUILT_IN
        ]

    def check(self) -> None:
        """Imports the functions as their files now are, and refuses one that no row could be given to."""
        for term in self._terms:
            if term.function not in BUILT_IN:
                find_form(term.function)

    def check_row(self, row: Mapping[str, Any]) -> None:
        """Raises `BadRow`, or `InputError` for a fault of the function's own. It imports the functions."""
        for check in self._gold_checks:
            check(row)
        if (columns := tuple(row)) not in self._checked_columns:
            for term in self._terms:
                if term.function not in BUILT_IN:
                    find_form(term.function).check(self._question(term, row, [_ANY_TRANSCRIPT]))
            self._checked_columns.add(columns)

    def scores_groups(self, caller: Caller) -> bool:
        """Whether a function may compare replies, so that `score` must be given whole groups."""
        return any(self._traits(term, caller).takes_groups for term in self._terms)

    def score(
        self,
        row: Mapping[str, Any],
        transcripts: Sequence[Transcript],
        caller: Caller,
        state: TrainerState | None = None,
    ) -> list[Score | Failure]:
        """For episodes of the task in `row`. `state` is the `trainer_state` of functions in TRL's form."""

        def parts_of(term: Term) -> list[Part]:
            traits = self._traits(term, caller)

            def ask(some: Sequence[int]) -> list[Score | None] | Failure:
                question = self._question(term, row, [transcripts[at] for at in some], state)
                if term.function in BUILT_IN:
                    gold, reply = gold_of(row, self._answer), question.transcripts[0].reply
                    return _attempt(caller.call, partial(built_in.score, term.function, reply, gold))
                call: Any = partial(_score_async if traits.is_async else _score, term.function, self._folder, question)
                return _attempt(caller.call_async if traits.is_async else caller.call, call)

            def ask_all(subsets: Sequence[Sequence[int]]) -> list[list[Score | None] | Failure]:
                return _at_once(ask, subsets, caller)

            if traits.takes_groups:
                return scored_without_culprits(range(len(transcripts)), ask_all)
            alone = ask_all([[at] for at in range(len(transcripts))])
            return [one if isinstance(one, Failure) else one[0] for one in alone]

        if not (transcripts and self._terms):
            return [Score(0.0) for _ in transcripts]
        try:
            totals = [self._total(parts) for parts in zip(*_at_once(parts_of, self._terms, caller), strict=True)]
        except CallFailed as error:  # No worker could say what the functions are.
            return [error.failure] * len(transcripts)
        if None in totals:
            _warn_of_unscored()
        lowest = min([0.0, *(total.reward for total in totals if isinstance(total, Score))])
        return [total or Score(lowest) for total in totals]

    def _total(self, parts: Sequence[Part]) -> Score | Failure | None:
        if failures := [part for part in parts if isinstance(part, Failure)]:
            return min(failures, key=lambda failure: failure.is_collateral)
        if not (
            scored := [(term, part) for term, part in zip(self._terms, parts, strict=True) if isinstance(part, Score)]
        ):
            return None
        reward = sum(term.weight * part.reward for term, part in scored)
        if len(self._terms) == 1:
            return Score(reward, scored[0][1].info)
        info: dict[str, float | str] = {}
        for term, part in scored:
            info[f"reward/{term.name}"] = part.reward
            info |= {f"reward/{term.name}/{name}": value for name, value in part.info.items()}
            if "is_success" in part.info:
                info.setdefault("is_success", part.info["is_success"])
        return Score(reward, info)

    def _question(
        self, term: Term, row: Mapping[str, Any], transcripts: list[Transcript], state: TrainerState | None = None
    ) -> Question:
        return Question(row, transcripts, term.args, self._answer, self._prompt, state)

    def _traits(self, term: Term, caller: Caller) -> _Traits:
        if term.function in BUILT_IN:
            return _Traits()
        with _asking:  # Or the first 256 episodes would each start a worker to ask.
            known, key = _known.setdefault(caller, {}), (term.function, self._folder)
            if key not in known:
                if isinstance(traits := _attempt(caller.call, partial(_traits_of, *key)), Failure):
                    raise CallFailed(traits)
                known[key] = traits
            return known[key]


def _attempt(send: Callable[[Any], Any], call: Callable[[], Any]) -> Any:
    """The result, or a `Failure`. A call that another one took down is made again, which spares sampling anew."""
    for _ in range(_TRIES):
        try:
            return send(call)
        except CallFailed as error:
            if not (failure := error.failure).is_collateral:
                break
    return failure


def _at_once[Item, Result](work: Callable[[Item], Result], items: Sequence[Item], caller: Caller) -> list[Result]:
    if len(items) < 2 or isinstance(caller, InProcess):  # There the code needs this thread, for its signals.
        return list(map(work, items))
    with ThreadPoolExecutor(min(len(items), _MOST_THREADS), "reward") as threads:
        return list(threads.map(work, items))


@functools.cache
def _warn_of_unscored() -> None:
    log.warning("every reward function returned None for a reply: such replies get 0, or their group's lowest reward")


# What follows runs in a worker.


@functools.cache
def _form(function: str, working_folder: str) -> NibbleForm:
    """`working_folder` keeps apart the files that one relative path can mean."""
    return find_form(function)


def _load(functions: Sequence[str], folder: str) -> str:
    if "math" in functions:
        built_in.warm_up()
    modules = [_form(function, folder).function.module for function in functions if function not in BUILT_IN]
    return modules[0] if modules else built_in.__name__


def _traits_of(function: str, folder: str) -> _Traits:
    form = _form(function, folder)
    return _Traits(form.takes_groups, form.function.is_async)


def _score(function: str, folder: str, question: Question) -> list[Score | None]:
    return _form(function, folder).score(question)


async def _score_async(function: str, folder: str, question: Question) -> list[Score | None]:
    return await _form(function, folder).score_async(question)
