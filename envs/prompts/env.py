"""`nibble/Prompts-v0`: a prompt, any calls of tools, a reply, and its reward."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import gymnasium

from nibble.core.tables import Source
from nibble.core.transcripts import Score, Transcript
from nibble.core.turns import Message, assistant
from nibble.core.user.callers import Caller, InProcess
from nibble.core.user.failures import CallFailed, Failure
from nibble.envs.prompts.reward_forms import TrainerState
from nibble.envs.prompts.rewards import Rewards
from nibble.envs.prompts.task import open_tasks
from nibble.envs.prompts.tools import Tools, tool_names

MAX_TURNS = 8

Step = tuple[Any, float, bool, bool, dict[str, Any]]


class AnyText(gymnasium.Space[str]):
    """Gymnasium's `Text` needs a list of its characters."""

    def contains(self, x: Any) -> bool:
        return isinstance(x, str | list | dict | Transcript)


class PromptsEnv(gymnasium.Env[Any, str | Message | Transcript]):
    """An action is a reply, as text or as a message. A rollout actor gives the transcript, and scores groups later."""

    def __init__(
        self,
        data: Source,
        reward: Any,
        prompt: str = "prompt",
        answer: str = "answer",
        tools: Any = None,
        max_turns: int = MAX_TURNS,
    ) -> None:
        self.observation_space, self.action_space = AnyText(), AnyText()
        self._tasks, self._rewards = open_tasks(data, prompt), Rewards(reward, answer, prompt)
        self._tools = Tools(tool_names(tools), os.getcwd())
        self.task_count, self.max_turns = len(self._tasks), max_turns
        # A rollout actor loads the user's code in worker processes, and sends the calls there.
        self.load_user_code = partial(_load, self._tools, self._rewards.load.func, *self._rewards.load.args)
        self.caller: Caller = InProcess()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Consecutive seeds go through the rows in order, so an evaluation can play each once."""
        super().reset(seed=seed)
        index = int(self.np_random.integers(self.task_count)) if seed is None else seed % self.task_count
        self.task, self._so_far, self._tool_errors = self._tasks[index], list[Message](), 0
        observation, info = self.task.opening()
        return observation, info | ({"tools": self._tools.schemas(self.caller)} if self._tools.names else {})

    def step(self, action: str | Message | Transcript) -> Step:
        if isinstance(action, Transcript):
            return self._unscored_step(action)
        completion = [*self._so_far, reply := assistant(action) if isinstance(action, str) else action]
        is_cut = bool(reply.get("tool_calls")) and self._is_at_limit(completion)
        transcript = Transcript(self.task.messages, completion, is_cut=is_cut, has_tools=bool(self._tools.names))
        results, _, terminated, truncated, info = step = self._unscored_step(transcript)
        if not (terminated or truncated):
            self._so_far = completion + results
            return step
        (score,) = self._rewards.score(self.task.row, [transcript], self.caller)
        if isinstance(score, Failure):
            raise CallFailed(score)
        return "", score.reward, terminated, truncated, info | score.info

    def _unscored_step(self, transcript: Transcript) -> Step:
        if (calls := transcript.completion[-1].get("tool_calls")) and not transcript.is_cut:
            results, have_raised = zip(*(self._tools.answer(call, self.caller) for call in calls), strict=True)
            self._tool_errors += sum(have_raised)
            return list(results), 0.0, False, False, self._tool_info
        is_truncated = transcript.is_cut and bool(self._tools.names) and self._is_at_limit(transcript.completion)
        return "", 0.0, not is_truncated, is_truncated, self._tool_info

    @property
    def _tool_info(self) -> dict[str, Any]:
        return {"tool_errors": self._tool_errors} if self._tools.names else {}

    def _is_at_limit(self, completion: Sequence[Message]) -> bool:
        return sum(message["role"] == "assistant" for message in completion) == self.max_turns

    def scores_groups(self) -> bool:
        self._tools.schemas(self.caller)  # Here, once, and not in every episode of the first step.
        return self._rewards.scores_groups(self.caller)

    def score_transcripts(
        self, seed: int, transcripts: Sequence[Transcript], progress: tuple[int, int]
    ) -> list[Score | Failure]:
        """It uses nothing of the episode in progress, so any instance can score any task."""
        row = self._tasks[seed % self.task_count].row
        return self._rewards.score(row, transcripts, self.caller, TrainerState(*progress))


def _load(tools: Tools, load_rewards: Callable[..., str], *arguments: Any) -> str:
    tools.load()
    return load_rewards(*arguments)
