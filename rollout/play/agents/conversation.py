"""A client's requests as the driver of a dialogue. Each holds a whole history, which may continue an earlier turn."""

import hashlib
import json
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from nibble.core.errors import InputError
from nibble.core.turns import Message, Tool, with_system
from nibble.rollout.engines.interface import Aborted, Reply, Request
from nibble.rollout.play.agents.openai_forms import ApiError, ChatRequest, Choice
from nibble.rollout.play.dialogue import Dialogue, LimitReached, Question, Terms
from nibble.rollout.play.episodes import Turn
from nibble.rollout.play.stop_strings import sample_until

Answer = Callable[[Callable[[], bool]], list[Choice]]
"""Waits for the policy. Its argument says whether the client is still there: a reply that it never got is not kept."""


class Conversation:
    """All that one client asks. Any thread may use it."""

    def __init__(self, dialogue: Dialogue, system: str, ask: Callable[[Request], Reply]) -> None:
        self._dialogue, self._system, self._ask = dialogue, system, ask
        self._ends: dict[bytes, list[int]] = defaultdict(list)  # The turns that end each history, by its key.
        self._lock, self._is_over = threading.Lock(), False
        self.limit: LimitReached | None = None
        """Why its latest request was refused, if for lack of room."""
        self.call_ids: set[str] = set()
        """Of the tool calls that it was given."""
        self.tools: Sequence[Tool] = ()
        """The latest that it offered."""

    def accept(self, request: ChatRequest) -> Answer:
        """Raises `ApiError` at once for a request that cannot be answered."""
        messages = _joined(request.messages)
        keys = _keys(request.terms, messages)
        try:
            with self._lock:
                questions = [self._question(messages, keys, request.terms) for _ in range(request.choices)]
        except LimitReached as limit:
            self.limit = limit
            if limit.reason == "episode_tokens":
                raise ApiError(429, f"the episode has used up its tokens: {limit}", "insufficient_quota") from None
            text = f"This model's maximum context length is exceeded: the {limit}"  # Clients look for its first words.
            raise ApiError(400, text, "context_length_exceeded", "messages") from None
        except InputError as error:
            raise ApiError(400, str(error), param="messages") from None
        self.limit, self.tools = None, request.terms.tools or self.tools
        return partial(self._answer_all, questions, keys[-1], request.stop)

    def end(self) -> tuple[Turn, ...]:
        with self._lock:
            self._is_over = True
            return tuple(self._dialogue.turns)

    def _question(self, messages: list[Message], keys: list[bytes], terms: Terms) -> Question:
        last = max((at for at, message in enumerate(messages) if message["role"] == "assistant"), default=-1)
        if 0 <= last < len(messages) - 1 and (parent := self._turn_of(messages[last], keys[last + 1])) is not None:
            return self._dialogue.extend(parent, messages[last + 1 :], terms)
        return self._dialogue.open(with_system(self._system, messages), terms)

    def _turn_of(self, reply: Message, key: bytes) -> int | None:
        """Of equal replies, the one with the thinking and the call ids that came back, or else the latest."""
        turns, thinking = self._dialogue.turns, reply.get("reasoning_content", "").strip()
        ids = {call.get("id") for call in reply.get("tool_calls", ())}
        equal = [at for at in self._ends.get(key, ()) if thinking in ("", turns[at].thinking.strip())]
        return max(equal, key=lambda at: (any(call["id"] in ids for call in turns[at].calls), at), default=None)

    def _answer_all(
        self, questions: list[Question], key: bytes, stop: Sequence[str], is_heard: Callable[[], bool]
    ) -> list[Choice]:
        answer = partial(self._answer, key, stop, is_heard)
        with ThreadPoolExecutor(len(questions)) as threads:
            return list((threads.map if len(questions) > 1 else map)(answer, questions))

    def _answer(self, key: bytes, stop: Sequence[str], is_heard: Callable[[], bool], question: Question) -> Choice:
        dialogue = self._dialogue
        while True:
            reply = self._sample(question, stop)
            with self._lock:
                if self._is_over or not is_heard():
                    raise Aborted
                at = dialogue.record(question, reply, stop)
                if correction := dialogue.correction(at, question.terms):
                    question = correction
                    continue
                said = dialogue.turns[at].said
                self._ends[_key_after(key, said)].append(at)
                self.call_ids.update(call["id"] for call in said.get("tool_calls", ()))
            sizes = len(question.request.prompt), len(reply.ids)
            return Choice(
                said, "length" if reply.truncated else "tool_calls" if "tool_calls" in said else "stop", *sizes
            )

    def _sample(self, question: Question, stop: Sequence[str]) -> Reply:
        if not (stop or self._dialogue.has_stops):
            return self._ask(question.request)
        tests = [self._dialogue.stop_test(question, stop)]
        return sample_until(lambda pieces: list(map(self._ask, pieces)), [question.request], tests)[0]


def _joined(messages: list[Message]) -> list[Message]:
    """Some clients give a reply back as one message for its text, and one for each of its calls."""
    joined: list[Message] = []
    for message in messages:
        if joined and joined[-1]["role"] == "assistant" and "tool_calls" in message and not message["content"]:
            calls = [*joined[-1].get("tool_calls", ()), *message["tool_calls"]]
            joined[-1] = message | joined[-1] | {"tool_calls": calls}
        else:
            joined.append(message)
    return joined


def _keys(terms: Terms, messages: Sequence[Message]) -> list[bytes]:
    """Of the history after none of the messages, after one, and so on. Other tools make another history."""
    keys = [_digest(b"", [list(terms.tools), terms.options])]
    for message in messages:
        keys.append(_key_after(keys[-1], message))
    return keys


def _key_after(key: bytes, message: Message) -> bytes:
    """It leaves out what clients change without meaning to: thinking, call ids, and a reply's spacing."""
    content = message["content"].strip() if message["role"] == "assistant" else message["content"]
    return _digest(key, [message["role"], content, [call["function"] for call in message.get("tool_calls", ())]])


def _digest(key: bytes, value: object) -> bytes:
    return hashlib.blake2b(key + json.dumps(value, sort_keys=True).encode(), digest_size=16).digest()
