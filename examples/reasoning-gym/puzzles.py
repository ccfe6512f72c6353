"""Any generator of reasoning-gym, with its own scorer, as an environment."""

from typing import Any

import gymnasium
import reasoning_gym
from reasoning_gym.utils import SYSTEM_PROMPTS, extract_answer


class Puzzles(gymnasium.Env[str, str]):
    """`size` puzzles, from number `first` on. `config` is the generator's own."""

    def __init__(self, name: str, size: int, first: int = 0, **config: Any) -> None:
        # Puzzle n is drawn with the seed plus n, so data sets with nearby seeds share most of their puzzles.
        self.puzzles = reasoning_gym.create_dataset(name, size=size, seed=first, **config)
        self.task_count = size

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[str, dict[str, Any]]:
        self.puzzle = self.puzzles[(seed or 0) % self.task_count]
        return self.puzzle["question"], {"system_prompt": SYSTEM_PROMPTS["default"]}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        answer = extract_answer(action)
        reward = 0.0 if answer is None else self.puzzles.score_answer(answer, self.puzzle)
        return "", reward, True, False, {"is_success": reward == 1, "has_answer": answer is not None}
