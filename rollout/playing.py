"""Playing many episodes at once, a turn at a time."""

import math
import numbers
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from policy.errors import InputError
from policy.messages import Ids
from rollout.crew import Crew
from rollout.dialogue import Dialogue, system_turn, user
from rollout.engine import Reply
from rollout.environments import TextEnv
from rollout.episodes import Episode, EpisodeSeeds, Failure, Turn
from rollout.settings import RolloutSettings

_SYSTEM, _LABEL_CHARACTERS = "system_prompt", 100


class Game:
    """An episode in progress. It is told what its environment returned, and never calls it."""

    def __init__(self, env: TextEnv, seeds: EpisodeSeeds, dialogue: Dialogue, settings: RolloutSettings) -> None:
        self.env, self.seeds = env, seeds
        self._dialogue, self._settings, self._history = dialogue, settings, settings.history
        self.turns: list[Turn] = []
        self.failure: Failure | None = None
        self._last_prompt: Ids = ()
        self._tokens_left = settings.episode_tokens
        self._stop_reason = ""

    def begin(self, reset: Any) -> None:
        if isinstance(reset, Failure):
            self.failure = reset
            return
        self._observation, self._info = _checked(reset, "reset", "observation", "info")
        if not isinstance(own := self._info.get(_SYSTEM), str | None):
            raise InputError(f"the environment's {_SYSTEM} is a {type(own).__name__}: give it as text")
        self._system = self._dialogue.system_with(own)

    def next_prompt(self, longest: float) -> Ids | None:
        """None once the episode is over. A prompt that is too long to train on truncates it."""
        if self._stop_reason or self.failure:
            return None
        if len(prompt := self._prompt()) <= longest:
            return prompt
        if not self.turns:
            raise InputError(
                f"the first prompt has {len(prompt)} tokens, and with rollout.max_tokens it passes "
                f"trainer.token_budget by {len(prompt) - longest}: raise the budget, or lower rollout.max_tokens"
            )
        self._stop_reason = "token_budget"
        return None

    def _prompt(self) -> Ids:
        if not isinstance(self._observation, str):
            raise InputError(f"the environment gave a {type(self._observation).__name__}: observations must be text")
        if self._history == "all" and self.turns:
            return self._continued(self._last_prompt, self.turns[-1], self._observation)
        shown = self.turns[-self._history :] if isinstance(self._history, int) and self._history else []
        observations = [*(turn.observation for turn in shown), self._observation]
        prompt = self._dialogue.opening([*system_turn(self._system), user(observations[0])])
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

    def take_turn(self, prompt: Ids, reply: Reply, action: str, step: Any) -> None:
        if isinstance(step, Failure):
            self.failure = step
            return
        step = _checked(step, "step", "observation", "reward", "terminated", "truncated", "info")
        observation, reward, terminated, truncated, self._info = step
        if not isinstance(reward, numbers.Real | np.bool_):
            raise InputError(f"the environment's reward for {action!r} is {reward!r}: return a finite number")
        if not math.isfinite(reward := _float(reward)):
            self.failure = Failure("non_finite_reward", f"its reward for {action!r:.80} is {reward}")
            return
        known = self.continued_tokens(prompt)
        self.turns.append(Turn(self._observation, prompt[known:], reply, action, reward, known > 0))
        self._last_prompt, self._observation = prompt, observation
        self._tokens_left -= len(reply.ids)
        if terminated or truncated:
            self._stop_reason = "terminated" if terminated else "truncated"
        elif self._tokens_left < self._settings.max_tokens:
            self._stop_reason = "episode_tokens"

    def finish(self) -> Episode:
        try:
            math.fsum(turn.reward for turn in self.turns)
        except OverflowError:
            self.failure = self.failure or Failure("non_finite_reward", "the sum of its rewards overflows")
        if self.failure:
            return dropped(self.seeds, self.failure)
        info = {name: _plain(value) for name, value in self._info.items() if _is_number(value)}
        penalty = self._settings.overlong_penalty(max(len(turn.reply.ids) for turn in self.turns))
        texts = {str(name): value for name, value in self._info.items() if isinstance(value, str) and name != _SYSTEM}
        labels = {name: text for name, text in texts.items() if len(text) <= _LABEL_CHARACTERS}
        return Episode(self.seeds, tuple(self.turns), info, self._stop_reason, penalty, None, self._system, labels)


Player = Callable[[Sequence[Game], Sequence[Ids], Crew], Sequence[Reply | Failure]]
"""Replies to each game's prompt. Only a teacher, which is part of the environment, can give a `Failure`."""


def play_out(
    games: Sequence[Game], player: Player, dialogue: Dialogue, longest_prompt: float, crew: Crew
) -> list[Episode]:
    """Every live game takes its turn together, so the engine's batches never depend on timing."""
    resets = crew.run([partial(game.env.reset, seed=game.seeds.env) for game in games])  # One may seed a global.
    for game, reset in zip(games, resets, strict=True):
        game.begin(reset)
    cores = os.process_cpu_count() or 1  # Emulators and tools release the GIL.
    while waiting := {game: prompt for game in games if (prompt := game.next_prompt(longest_prompt))}:
        moves = {}
        for game, reply in zip(waiting, player(list(waiting), list(waiting.values()), crew), strict=True):
            if isinstance(reply, Failure):
                game.failure = reply
            else:
                moves[game] = reply, dialogue.decode(reply.ids)
        steps = crew.run([partial(game.env.step, action) for game, (_, action) in moves.items()], cores)
        for game, step in zip(moves, steps, strict=True):
            game.take_turn(waiting[game], *moves[game], step)
    return [game.finish() for game in games]


def dropped(seeds: EpisodeSeeds, failure: Failure) -> Episode:
    return Episode(seeds, (), {}, failure.kind, failure=failure)


def _checked(result: Any, method: str, *parts: str) -> tuple[Any, ...]:
    if not (isinstance(result, tuple) and len(result) == len(parts) and isinstance(result[-1], dict)):
        raise InputError(
            f"the environment's {method}() returned {result!r:.80}: return ({', '.join(parts)}), with a dict for info"
        )
    return result


def _float(number: Any) -> float:
    try:
        return float(number)
    except OverflowError:  # An int can be larger than any float.
        return math.inf if number > 0 else -math.inf


def _plain(number: Any) -> float:
    return bool(number) if isinstance(number, bool | np.bool_) else float(number)


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real | np.bool_) and math.isfinite(_float(value))
