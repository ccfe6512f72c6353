"""Playing many episodes at once, a turn at a time."""

import math
import numbers
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

import numpy as np

from policy.errors import InputError
from policy.messages import Ids
from rollout.dialogue import Dialogue, user
from rollout.engine import Reply
from rollout.environments import TextEnv
from rollout.episodes import Episode, EpisodeSeeds, Turn


class Game:
    """An episode in progress."""

    def __init__(self, env: TextEnv, seeds: EpisodeSeeds, dialogue: Dialogue, history: int | Literal["all"]) -> None:
        self.env, self.seeds = env, seeds
        self._dialogue, self._history = dialogue, history
        self.turns: list[Turn] = []
        self._last_prompt: Ids = ()
        self.is_over = self._is_over_budget = False
        self._observation, self._info = _checked(env.reset(seed=seeds.env), "reset", "observation", "info")

    def next_prompt(self, longest: float) -> Ids | None:
        """None once the episode is over. A prompt that is too long to train on truncates it."""
        if self.is_over:
            return None
        prompt = self._prompt()
        self.is_over = self._is_over_budget = len(prompt) > longest
        if self.is_over and not self.turns:
            raise InputError(
                f"the first prompt has {len(prompt)} tokens, and with rollout.max_tokens it passes "
                f"trainer.token_budget by {len(prompt) - longest}: raise the budget, or lower rollout.max_tokens"
            )
        return None if self.is_over else prompt

    def _prompt(self) -> Ids:
        if not isinstance(self._observation, str):
            raise InputError(f"the environment gave a {type(self._observation).__name__}: observations must be text")
        if self._history == "all" and self.turns:
            return self._continued(self._last_prompt, self.turns[-1], self._observation)
        shown = self.turns[-self._history :] if isinstance(self._history, int) and self._history else []
        observations = [*(turn.observation for turn in shown), self._observation]
        prompt = self._dialogue.opening([user(observations[0])])
        for turn, observation in zip(shown, observations[1:], strict=True):
            prompt = self._continued(prompt, turn, observation)
        if not prompt:
            raise InputError("the environment gave an empty observation: the model needs at least one token to go on")
        return prompt

    def _continued(self, prompt: Ids, turn: Turn, observation: str) -> Ids:
        return prompt + turn.reply.ids + self._dialogue.follow_up(turn.reply.ids, [user(observation)])

    def continued_tokens(self, prompt: Ids) -> int:
        """The length of the whole turn before, if `prompt` begins with it, and otherwise 0."""
        before = self._last_prompt + self.turns[-1].reply.ids if self.turns else ()
        return len(before) if prompt[: len(before)] == before else 0

    def take_turn(self, prompt: Ids, reply: Reply, action: str) -> None:
        step = _checked(self.env.step(action), "step", "observation", "reward", "terminated", "truncated", "info")
        observation, reward, terminated, truncated, self._info = step
        if not isinstance(reward, numbers.Real | np.bool_) or not math.isfinite(reward):
            raise InputError(f"the environment's reward for {action!r} is {reward!r}: return a finite number")
        known = self.continued_tokens(prompt)
        self.turns.append(Turn(self._observation, prompt[known:], reply, action, float(reward), known > 0))
        self._last_prompt = prompt
        self._observation, self.is_over = observation, bool(terminated or truncated)

    def episode(self) -> Episode:
        info = {name: _plain(value) for name, value in self._info.items() if _is_number(value)}
        return Episode(self.seeds, tuple(self.turns), info, self._is_over_budget)


Player = Callable[[Sequence[Game], Sequence[Ids]], Sequence[Reply]]
"""Replies to each game's prompt."""


def play_out(games: Sequence[Game], player: Player, dialogue: Dialogue, longest_prompt: float) -> list[Episode]:
    """Every live game takes its turn together, so the engine's batches never depend on timing."""
    with ThreadPoolExecutor(os.process_cpu_count()) as pool:  # Emulators and tools release the GIL.
        while waiting := {game: prompt for game in games if (prompt := game.next_prompt(longest_prompt))}:
            live, prompts = list(waiting), list(waiting.values())
            replies = player(live, prompts)
            actions = [dialogue.decode(reply.ids) for reply in replies]
            list((pool.map if len(games) > 1 else map)(Game.take_turn, live, prompts, replies, actions))
    return [game.episode() for game in games]


def _checked(result: Any, method: str, *parts: str) -> tuple[Any, ...]:
    if not (isinstance(result, tuple) and len(result) == len(parts) and isinstance(result[-1], dict)):
        raise InputError(
            f"the environment's {method}() returned {result!r:.80}: return ({', '.join(parts)}), with a dict for info"
        )
    return result


def _plain(number: Any) -> float:
    return bool(number) if isinstance(number, bool | np.bool_) else float(number)


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real | np.bool_) and math.isfinite(value)
