"""Calling a reward function in the form that its signature shows: nibble's, TRL's or verl's. It runs in a worker."""

import copy
import inspect
import math
import reprlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

from nibble.core.errors import InputError
from nibble.core.jsonl import BadRow
from nibble.core.scalars import as_number, plain_values
from nibble.core.transcripts import Score, Transcript, read_score
from nibble.core.turns import assistant
from nibble.core.user.functions import UserFunction, find_function

_VERL_BATCH = {name: f"{name}s" for name in ("data_source", "solution_str", "ground_truth", "extra_info")}


@dataclass(frozen=True)
class TrainerState:
    """What TRL's functions may read of `trainer_state`."""

    global_step: int
    max_steps: int


@dataclass(frozen=True)
class Question:
    """What one call of a function is asked."""

    row: Mapping[str, Any]
    transcripts: Sequence[Transcript]
    args: Mapping[str, Any]
    answer_column: str
    prompt_column: str
    state: TrainerState | None = None
    logged: dict[str, list[Any]] = field(default_factory=dict)
    """What the function gave to TRL's `log_extra` and `log_metric`, with a value for each transcript."""


def gold_of(row: Mapping[str, Any], column: str) -> Any:
    """verl's ground truth, unless the recipe names another column than `answer`. None if the row has neither."""
    layout = row.get("reward_model")
    truth = layout.get("ground_truth") if isinstance(layout, Mapping) and column == "answer" else None
    return row.get(column) if truth is None else truth


class NibbleForm:
    """`reward(reply, **fields)`. The other forms differ in their arguments, and in how their result is read."""

    takes_groups = False
    mend = "after the reply, name each parameter as thinking, messages, tokens, truncated or a field of the row"

    def __init__(self, function: UserFunction, signature: inspect.Signature) -> None:
        self.function, self._signature = function, signature
        self._takes_all = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())

    def check(self, question: Question) -> None:
        if not self._takes_all and (unknown := question.args.keys() - self._signature.parameters.keys()):
            raise InputError(f"{self.function.title} has no parameter {min(unknown)}: correct the reward's args")
        positional, keywords = self._arguments(question)
        try:
            self._signature.bind(*positional, **keywords | dict(question.args))
        except TypeError as error:
            raise BadRow(
                f"{self.function.title} cannot be called with it ({error}): {self.mend}, "
                f"which has {reprlib.repr(list(question.row))}"
            ) from None

    def score(self, question: Question) -> list[Score | None]:
        with _noted(question):
            result = self._call(self.function.run, question)
        return self._read(result, question)

    async def score_async(self, question: Question) -> list[Score | None]:
        with _noted(question):
            result = await self._call(self.function.call, question)
        return self._read(result, question)

    def _call(self, call: Callable[..., Any], question: Question) -> Any:
        positional, keywords = self._arguments(question)
        return call(*positional, **copy.deepcopy(keywords | dict(question.args)))  # They are shared.

    def _arguments(self, question: Question) -> tuple[list[str], dict[str, Any]]:
        (one,) = question.transcripts
        messages = [*one.prompt, *one.completion]
        offered = {"thinking": one.thinking, "messages": messages, "tokens": len(one.ids), "truncated": one.is_cut}
        named = {name: offered[name] for name in list(self._signature.parameters)[1:] if name in offered}
        return [one.reply], named | self._taken(question.row)

    def _read(self, result: Any, question: Question) -> list[Score | None]:
        return [self._score(result, question.transcripts[0])]

    def _score(self, result: Any, transcript: Transcript) -> Score:
        return read_score(result, f"for the reply {transcript.reply!r:.80}, {self.function.title}")

    def _taken(self, offered: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in offered.items() if self._takes_all or name in self._signature.parameters}

    def _one_each(self, result: Any, question: Question) -> list[Any]:
        count = len(question.transcripts)
        values = (
            result.tolist() if hasattr(result, "tolist") else list(result) if isinstance(result, Iterator) else result
        )
        if not (isinstance(values, list | tuple) and len(values) == count):
            raise InputError(
                f"{self.function.title} returned {result!r:.200} for {count} completions: "
                "return a list with one reward for each"
            )
        return list(values)


class TrlForm(NibbleForm):
    """`reward(prompts, completions, completion_ids, **columns)`, with a list for each."""

    takes_groups = True
    mend = "name each parameter as prompts, completions, completion_ids or a column of the row"

    def _arguments(self, question: Question) -> tuple[list[str], dict[str, Any]]:
        transcripts, metrics = question.transcripts, defaultdict[str, list[float]](list)
        prompt = question.row.get(question.prompt_column, transcripts[0].prompt)

        def log_metric(name: str, value: float) -> None:
            metrics[name].append(float(value))
            question.logged[name] = [fmean(metrics[name])] * len(transcripts)

        def log_extra(column: str, values: Sequence[Any]) -> None:
            question.logged.setdefault(column, []).extend(values)

        def completion(one: Transcript) -> Any:
            if isinstance(prompt, str):
                return one.text
            # TRL takes a reply apart only where there are tools.
            return one.completion if one.has_tools or len(one.completion) > 1 else [assistant(one.text)]

        columns = {name: value for name, value in question.row.items() if name not in ("prompt", "completion")}
        lists = self._taken(columns | {"prompts": prompt})
        return [], {name: [copy.deepcopy(value) for _ in transcripts] for name, value in lists.items()} | self._taken(
            {
                "completions": list(map(completion, transcripts)),
                "completion_ids": [list(one.ids) for one in transcripts],
                "trainer_state": _ShownState(question.state, self.function.title),
                "log_metric": log_metric,
                "log_extra": log_extra,
            }
        )

    def _read(self, result: Any, question: Question) -> list[Score | None]:
        scores: list[Score | None] = []
        for at, (value, one) in enumerate(zip(self._one_each(result, question), question.transcripts, strict=True)):
            if value is None or math.isnan(as_number(value) or 0):  # TRL makes no difference between the two.
                scores.append(None)
                continue
            logged = plain_values({name: values[at] for name, values in question.logged.items() if at < len(values)})
            score = self._score(value, one)
            scores.append(replace(score, info=logged | score.info))
        return scores


class VerlForm(NibbleForm):
    """`compute_score(data_source, solution_str, ground_truth, extra_info)`."""

    mend = (
        "give a ground truth as reward_model.ground_truth or in the column that `answer` names, and name "
        "each other parameter as data_source, solution_str, extra_info or a column of the row"
    )

    def _arguments(self, question: Question) -> tuple[list[str], dict[str, Any]]:
        return [], self._taken({**question.row, **self._offered(question, question.transcripts[0])})

    def _offered(self, question: Question, one: Transcript) -> dict[str, Any]:
        row, extra = question.row, question.row.get("extra_info") or {}
        if isinstance(extra, Mapping):
            extra = {"num_turns": len(one.completion) + 1, **extra}
        offered = {"data_source": row.get("data_source", ""), "solution_str": one.text, "extra_info": extra}
        truth = row.get("ground_truth", gold_of(row, question.answer_column))
        has_place = "reward_model" in row or "ground_truth" in row or question.answer_column in row
        return offered | ({"ground_truth": truth} if has_place else {})

    def _score(self, result: Any, transcript: Transcript) -> Score:
        if isinstance(result, Mapping) and "score" in result:
            result = {name: value for name, value in result.items() if name != "score"} | {"reward": result["score"]}
        return super()._score(result, transcript)


class VerlBatchForm(VerlForm):
    """`compute_score(data_sources, solution_strs, ground_truths, extra_infos)`."""

    takes_groups = True

    def _arguments(self, question: Question) -> tuple[list[str], dict[str, Any]]:
        each = [copy.deepcopy(self._offered(question, one)) for one in question.transcripts]
        return [], self._taken({_VERL_BATCH[name]: [one[name] for one in each] for name in each[0]})

    def _read(self, result: Any, question: Question) -> list[Score | None]:
        return list(map(self._score, self._one_each(result, question), question.transcripts))


def find_form(name: str) -> NibbleForm:
    function = find_function(name, "reward function")
    try:
        signature = inspect.signature(function.call)
        names = list(signature.parameters)
        if names[:1] != ["reply"]:
            if "solution_str" in names or "solution_strs" in names:
                return (VerlForm if "solution_str" in names else VerlBatchForm)(function, signature)
            only_keywords = [each.kind for each in signature.parameters.values()] == [inspect.Parameter.VAR_KEYWORD]
            if only_keywords or names[:1] == ["prompts"] or {"completions", "completion_ids"} & {*names}:
                return TrlForm(function, signature)
        signature.bind_partial("")
    except (TypeError, ValueError):
        raise InputError(
            f"{function.title} cannot take the reply: make that its first parameter, "
            "or name one `completions` as in TRL, or `solution_str` as in verl"
        ) from None
    return NibbleForm(function, signature)


class _ShownState:
    def __init__(self, state: TrainerState | None, title: str) -> None:
        self._state, self._title = state, title

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if not hasattr(self._state, name):
            has = "has only global_step and max_steps" if self._state else "is not known here"
            raise InputError(f"{self._title} reads trainer_state.{name}, but trainer_state {has}: do without it")
        return getattr(self._state, name)


@contextmanager
def _noted(question: Question) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        first = question.transcripts[0]
        prompt = question.row.get(question.prompt_column, first.prompt)
        error.add_note(f"The prompt was {prompt!r:.200}, and the reply {first.reply!r:.200}.")
        raise
