"""Any one-player game of TextArena, as an environment."""

import random
from typing import Any

import gymnasium
import textarena


class Arena(gymnasium.Env[str, str]):
    """`settings` are the game's own. Play it with `rollout.history: all`, as an observation holds only what is new."""

    def __init__(self, game: str, **settings: Any) -> None:
        self.game = textarena.make(f"{game}-raw", **settings)  # Without the wrappers that repeat the whole history.

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[str, dict[str, Any]]:
        self.game.reset(num_players=1, seed=seed)
        self.random_state = random.getstate()
        return self.observe(), {}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        random.setstate(self.random_state)  # Games draw from the global generator, and episodes may share a process.
        is_over, _ = self.game.step(action)
        self.random_state = random.getstate()
        if not is_over:
            return self.observe(), 0.0, False, False, {}
        rewards, players = self.game.close()
        return "", rewards[0], True, False, {"is_success": rewards[0] == 1, "invalid_move": players[0]["invalid_move"]}

    def observe(self) -> str:
        _, messages = self.game.get_observation()
        return "\n".join(text for _, text, kind in messages if kind != textarena.ObservationType.PLAYER_ACTION)
