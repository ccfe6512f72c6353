"""An episode's line to the policy: messages and tools in, a parsed reply out, and every id on record.

A question either extends the ids of an earlier turn, as they were sampled, or opens a branch from the template.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from nibble.core.errors import InputError
from nibble.core.messages import Ids
from nibble.core.seeds import derive_seed
from nibble.core.turns import Message, Tool, tool_result, with_system
from nibble.policy.chat.template import ChatTemplate
from nibble.rollout.engines.interface import Reply, Request
from nibble.rollout.play.calls import mistake_in
from nibble.rollout.play.episodes import Turn, lineage
from nibble.rollout.play.stop_strings import HasStopped
from nibble.rollout.settings import RolloutSettings

CORRECTIONS = 2
"""How many malformed calls in a row get a tool error. The next one is taken as plain text."""


class LimitReached(Exception):
    """There is no room for another reply."""

    def __init__(self, reason: Literal["token_budget", "episode_tokens"], text: str) -> None:
        super().__init__(text)
        self.reason = reason


@dataclass(frozen=True)
class Terms:
    """What the policy is offered, and how its reply is read."""

    tools: Sequence[Tool] = ()
    options: dict[str, Any] = field(default_factory=dict)
    """Variables for the chat template."""
    max_tokens: int | None = None
    """None is the recipe's."""
    may_call: bool = True
    may_be_parallel: bool = True


@dataclass(frozen=True)
class Question:
    """A prompt that fits the limits, and waits for its reply."""

    request: Request
    terms: Terms
    messages: tuple[Message, ...]
    parent: int | None
    known: int
    """How many of the prompt's tokens are its parent's."""


class Dialogue:
    """One thread at a time may use it. Several of its questions may be open at once."""

    def __init__(self, template: ChatTemplate, settings: RolloutSettings, token_budget: int | None, seed: int) -> None:
        self._template, self._settings, self._seed = template, settings, seed
        self._token_budget, self._tokens_left = token_budget or math.inf, settings.episode_tokens
        self._asked = 0
        self.turns: list[Turn] = []

    def open(self, messages: Sequence[Message], terms: Terms, is_task: bool = False) -> Question:
        """A branch. `is_task` is for a task's own prompt, which may have been through the template already."""
        return self._question(self._opening(messages, terms, is_task), terms, messages, None, 0)

    def extend(self, parent: int, messages: Sequence[Message], terms: Terms) -> Question:
        before = self._ids_through(parent)
        prompt = self._continued(before, self.turns[parent], messages, terms)
        if prompt[: len(before)] != before:
            return self._question(prompt, terms, messages, None, 0)
        return self._question(prompt, terms, messages, parent, len(before))

    def after_latest(self, count: int, system: str, messages: Sequence[Message], terms: Terms) -> Question:
        """A prompt that shows only the latest `count` turns, with their replies as they were sampled."""
        shown = self.turns[-count:] if count else []
        first, *later = *(turn.shown for turn in shown), messages
        prompt = self._opening(with_system(system, first), terms, is_task=len(shown) == len(self.turns))
        for turn, following in zip(shown, later, strict=True):
            prompt = self._continued(prompt + turn.reply.ids, turn, following, terms)
        before = self._ids_through(latest := len(self.turns) - 1) if self.turns else ()
        if before and prompt[: len(before)] == before:
            return self._question(prompt, terms, messages, latest, len(before))
        return self._question(prompt, terms, messages, None, 0)

    def stop_test(self, question: Question, stop: Sequence[str] = ()) -> HasStopped:
        """Whether the answer in a reply's first ids has one of `stop`, or of the recipe's."""
        template, texts = self.template_for(Terms(options=question.terms.options)), (*stop, *self._settings.stop)
        return lambda ids: any(map(template.read(question.request.prompt, ids).answer.__contains__, texts))

    @property
    def has_stops(self) -> bool:
        return bool(self._settings.stop)

    def record(self, question: Question, reply: Reply, stop: Sequence[str] = ()) -> int:
        """Returns the turn's place. The answer ends before the first of `stop`, or with the first of the recipe's."""
        terms, prompt = question.terms, question.request.prompt
        template = self.template_for(terms if terms.may_call else replace(terms, tools=()))
        is_stopped = bool(stop or self._settings.stop) and not (reply.truncated or reply.ids[-1] in template.stop_ids)
        said = template.read(prompt, reply.ids + template.end * is_stopped)
        kept = [*((text, 0) for text in stop), *((text, len(text)) for text in self._settings.stop)]
        answer = said.answer[: min((at + n for text, n in kept if (at := said.answer.find(text)) >= 0), default=None)]
        # Nine letters and digits, which is all that some templates take.
        ids = [f"c{derive_seed(question.request.seed, 'call', n) % 16**8:08x}" for n in range(len(said.calls))]
        calls = tuple(call | {"id": own} for call, own in zip(said.calls, ids, strict=True))
        mistake = said.mistake or (mistake_in(calls, terms.tools, terms.may_be_parallel) if calls else "")
        messages = question.messages
        is_plain = len(messages) == 1 and messages[0]["role"] == "user"
        observation = "\n\n".join(message["content"] for message in messages)
        self._tokens_left -= len(reply.ids)
        turn = Turn(observation, prompt[question.known :], reply, answer, 0.0, question.parent, said.thinking)
        self.turns.append(replace(turn, calls=calls, mistake=mistake, messages=() if is_plain else messages))
        return len(self.turns) - 1

    def correction(self, at: int, terms: Terms) -> Question | None:
        """If that turn's calls are malformed, the tool error that the policy gets for them, while there is room."""
        turn = self.turns[at]
        if not turn.mistake or turn.reply.truncated:
            return None
        earlier = lineage(self.turns, at)[-CORRECTIONS - 1 : -1]
        if sum(self.turns[before].is_corrected for before in earlier) == CORRECTIONS:
            return None
        error = f"Error: {turn.mistake}" + " None of the calls was run." * (len(turn.calls) > 1)
        errors = [tool_result(error, call["function"]["name"], call["id"]) for call in turn.calls]
        try:
            question = self.extend(at, errors or [tool_result(error)], terms)
        except LimitReached:
            return None
        self.turns[at] = replace(turn, is_corrected=True)
        return question

    def template_for(self, terms: Terms) -> ChatTemplate:
        template = self._template.for_replies([], terms.options) if terms.options else self._template
        return template.with_tools(terms.tools) if terms.tools else template

    def _opening(self, messages: Sequence[Message], terms: Terms, is_task: bool) -> Ids:
        if not (prompt := self.template_for(terms).opening(messages, may_be_templated=is_task)):
            raise InputError("the environment gave an empty observation: the model needs at least one token to go on")
        return prompt

    def _continued(self, ids: Ids, turn: Turn, messages: Sequence[Message], terms: Terms) -> Ids:
        answered = turn.calls if messages[0]["role"] == "tool" else ()
        return self.template_for(terms).continued(ids, turn.reply.ids, messages, answered)

    def _ids_through(self, last: int) -> Ids:
        ids: list[int] = []
        for at in lineage(self.turns, last):
            ids += self.turns[at].prompt + self.turns[at].reply.ids
        return tuple(ids)

    def _question(
        self, prompt: Ids, terms: Terms, messages: Sequence[Message], parent: int | None, known: int
    ) -> Question:
        settings = self._settings
        most = min(terms.max_tokens or settings.max_tokens, settings.max_tokens)
        if most > self._tokens_left:
            limit = settings.episode_tokens
            raise LimitReached("episode_tokens", f"another reply could pass rollout.max_episode_tokens={limit}")
        if (over := len(prompt) + most - self._token_budget) > 0:
            raise LimitReached(
                "token_budget",
                f"prompt has {len(prompt)} tokens, and with a reply of {most} it passes trainer.token_budget by {over}",
            )
        # Of the parent, only the last token has not yet been through the model.
        routes_from = max(known - 1, 0) if settings.routing_replay else None
        request = Request(prompt, derive_seed(self._seed, self._asked), routes_from, most)
        self._asked += 1
        return Question(request, terms, tuple(messages), parent, known)
