"""Playing episodes in which the user's agent leads, and asks the policy through the endpoint."""

import math
import os
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from nibble.core.errors import InputError
from nibble.core.tables import open_table
from nibble.core.transcripts import Score
from nibble.core.user.failures import CallFailed, Failure
from nibble.policy.chat.template import ChatTemplate
from nibble.rollout.engines.interface import Generate, Reply, Request
from nibble.rollout.engines.request_queue import RequestQueue
from nibble.rollout.play.agents.agent import Agent
from nibble.rollout.play.agents.conversation import Answer, Conversation
from nibble.rollout.play.agents.endpoint import Endpoint, IgnoredKeys
from nibble.rollout.play.agents.openai_forms import ChatRequest
from nibble.rollout.play.dialogue import Dialogue
from nibble.rollout.play.env_pool import WorkerPools
from nibble.rollout.play.episodes import Episode, EpisodeSeeds
from nibble.rollout.play.plain_env import EnvTraits
from nibble.rollout.play.retries import until_not_lost
from nibble.rollout.play.workers.pool import WorkerPool
from nibble.rollout.settings import EnvSettings, RolloutSettings

_MOST_AT_ONCE, _IGNORED = 1024, IgnoredKeys()
_GRACE_SECONDS = 2.0
"""For an agent to end by itself, once the policy has stopped answering."""
_OWN_KEY = (
    "give each episode's api_key to a client of its own, with no cache of replies. "
    "Async agents share a process, so a global or an environment variable cannot hold it"
)


class _Clock:
    """When an agent counts as hung. It stands still while the agent waits for the policy."""

    def __init__(self, timeout: float, queue: RequestQueue) -> None:
        self._timeout, self._queue, self._lock = timeout, queue, threading.Lock()
        self._waits = 0
        self._since: float | None = None  # The first look starts it, as the agent may have had to wait for a worker.

    def stopped_for(self, wait: Callable[[], Reply]) -> Reply:
        with self._lock:
            self._waits += 1
        try:
            return wait()
        finally:
            with self._lock:
                self._waits, self._since = self._waits - 1, time.monotonic()

    def deadline(self) -> float:
        with self._lock:
            self._since = self._since or time.monotonic()
            if self._queue.failed_at:
                return self._queue.failed_at + _GRACE_SECONDS
            return math.inf if self._waits else self._since + self._timeout


class AgentRunner:
    """What `EpisodeRunner` is for an environment. Any thread may use it."""

    def __init__(
        self,
        env: EnvSettings,
        template: ChatTemplate,
        settings: RolloutSettings,
        token_budget: int | None,
        pools: WorkerPools,
    ) -> None:
        assert env.agent
        self._agent, self._timeout = Agent(env.agent, os.getcwd()), env.timeout
        self._tasks = open_table(env.args["data"])
        self._extras = {name: value for name, value in env.args.items() if name != "data"}
        self._dialogue = partial(Dialogue, template, settings, token_budget)
        self._system, self._settings = template.system, settings
        if self._agent not in pools:
            pools[self._agent] = WorkerPool(self._agent.load, env.timeout, env.workers)
        self._pool = pools[self._agent]
        self._is_async = self._pool.call(self._agent.is_async)
        self._endpoint, self._live = Endpoint(), set[Conversation]()
        self.traits = EnvTraits(task_count=len(self._tasks))

    def play(self, seeds: Sequence[EpisodeSeeds], generate: Generate) -> list[Episode]:
        return until_not_lost(seeds, partial(self._try, generate), lambda episode: episode.failure)

    def demonstrate(self, seeds: Sequence[EpisodeSeeds]) -> list[Episode]:
        raise InputError("an agent has no teacher to record: set sft.data, or sft.steps=0")

    def film(self, episode: Episode) -> bytes:
        raise InputError("an agent cannot be filmed: leave out --video")

    def close(self) -> None:
        self._pool.close()
        self._endpoint.close()

    def _try(self, generate: Generate, seeds: Sequence[EpisodeSeeds]) -> list[Episode]:
        """Each agent has a thread that waits for it, and this one serves the engine."""
        queue = RequestQueue(self._settings.kind.batches_continuously, askers=len(seeds))
        with ThreadPoolExecutor(_MOST_AT_ONCE, "agent") as threads:
            episodes = [threads.submit(self._play_one, own, queue, generate) for own in seeds]
            queue.serve()
        return [episode.result() for episode in episodes]

    def _play_one(self, seeds: EpisodeSeeds, queue: RequestQueue, generate: Generate) -> Episode:
        with queue.asker():
            clock, task = _Clock(self._timeout, queue), self._tasks[seeds.env % len(self._tasks)]

            def ask(request: Request) -> Reply:
                return clock.stopped_for(partial(queue.ask, request, generate))

            conversation = Conversation(self._dialogue(seeds.sampling), self._system, ask)

            def accept(request: ChatRequest) -> Answer:
                _IGNORED.note(request)
                if self._is_of_another(request, conversation):
                    queue.fail(InputError(f"the agent went on with one episode under another's key: {_OWN_KEY}"))
                return conversation.accept(request)

            self._live.add(conversation)
            try:
                with self._endpoint.admitting(key := f"nibble-{secrets.token_urlsafe(24)}", accept):
                    score = self._solve(clock, task, self._endpoint.url, key)
            finally:
                self._live.remove(conversation)
            return replace(self._episode(seeds, conversation, score), task=task, tools=tuple(conversation.tools))

    def _is_of_another(self, request: ChatRequest, own: Conversation) -> bool:
        """Its replies would be paid by the wrong episode. Only a call's id proves that, as texts can be equal."""
        ids = {call.get("id") for message in request.messages for call in message.get("tool_calls", ())}
        foreign = {one for one in ids if one not in own.call_ids}
        return bool(foreign) and any(not other.call_ids.isdisjoint(foreign) for other in self._live.copy())

    def _solve(self, clock: _Clock, *arguments: object) -> Score | Failure:
        try:
            if self._is_async:
                return self._pool.call_async(
                    partial(self._agent.solve_async, *arguments, **self._extras), clock.deadline
                )
            return self._pool.call(partial(self._agent.solve, *arguments, **self._extras), clock.deadline)
        except CallFailed as error:
            return error.failure

    def _episode(self, seeds: EpisodeSeeds, conversation: Conversation, score: Score | Failure) -> Episode:
        if not (turns := conversation.end()):
            silent = Failure("raised", f"the agent returned with no reply to its base_url and api_key: {_OWN_KEY}")
            return Episode.dropped(seeds, score if isinstance(score, Failure) else silent)
        # An agent that gives up at one of nibble's limits has not failed. It was cut off.
        if conversation.limit and isinstance(score, Failure) and score.kind == "raised" and not score.is_collateral:
            return Episode.of(seeds, turns, conversation.limit.reason, self._settings)
        return Episode.of(seeds, turns, "terminated", self._settings).scored(score)
