"""`nibble/Prompts-v0`: a prompt, one reply, and its reward."""

import os
from typing import Any

import gymnasium

from envs.prompts.task import load_task


class AnyText(gymnasium.Space[str]):
    """Gymnasium's `Text` needs a list of its characters."""

    def contains(self, x: Any) -> bool:
        return isinstance(x, str)


class PromptsEnv(gymnasium.Env[str, str]):
    def __init__(self, data: str | os.PathLike[str], reward: str) -> None:
        self.observation_space, self.action_space = AnyText(), AnyText()
        self._task = load_task(data, reward)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        """Consecutive seeds go through the rows in order, so an evaluation can play each once."""
        super().reset(seed=seed)
        rows = self._task.rows
        self._row = rows[self.np_random.integers(len(rows)) if seed is None else seed % len(rows)]
        system = self._row.get("system")
        return self._row["prompt"], {} if system is None else {"system_prompt": system}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        reward, info = self._task.reward(action, self._row)
        return "", reward, True, False, info
