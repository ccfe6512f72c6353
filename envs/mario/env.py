"""The Gymnasium environment: ten words in, one word out, eight frames a turn."""

import functools
import re
import string
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Text

from envs.mario.console import LEFT, RIGHT, A, B, Console
from envs.mario.snapshots import CachedLevel
from envs.mario.teacher import scripted_action

ACTIONS = {"run": RIGHT | B, "jump": RIGHT | B | A, "walk": RIGHT, "wait": 0, "left": LEFT}
_FLAG_X = 3161  # Of level 1-1.
_FLAG_BONUS = 0.5
_MAX_TURNS, _MAX_IDLE_TURNS = 400, 12
_REWARD_GRID = 2**20  # Rewards on this grid add up exactly, so episodes that get equally far tie exactly.

_shared_level = functools.lru_cache(maxsize=4)(CachedLevel)


class MarioEnv(gymnasium.Env[str, str]):
    """An episode's rewards add up to its furthest x / 3161, plus 0.5 for the flag."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 15}  # noqa: RUF012  One frame a turn: double speed.

    def __init__(self, level: str = "1-1", snapshots: int = 4000, render_mode: str | None = None) -> None:
        if not (match := re.fullmatch(r"([1-8])-([1-4])", str(level))):
            raise ValueError(f"level is {level!r}: give a world and a stage, from 1-1 to 8-4")
        if not isinstance(snapshots, int) or snapshots < 1:
            raise ValueError(f"snapshots is {snapshots!r}: give a whole number above 0")
        self.observation_space = Text(128, charset=string.ascii_lowercase + string.digits + " :->")
        self.action_space = Text(256, min_length=0, charset=string.printable)
        self.render_mode = render_mode
        target = int(match[1]), int(match[2])
        self._level = _shared_level(target, snapshots)
        # Play happens with the screen off. For pictures, a second console repeats the same buttons.
        self._display = Console(target, screen=True) if render_mode else None
        self._display_start = self._display and self._display.save()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)
        self._presses = b""
        self._now = self._level.start
        self._distance = self._now.position[0]
        self._score = 0.0
        self._idle_turns = self._invalid_actions = 0
        if self._display:
            self._display.load(self._display_start)
        return self._now.text, self._info()

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        """Any reply but one of `ACTIONS` is counted, and presses nothing."""
        word = action.strip().lower() if isinstance(action, str) else None
        self._invalid_actions += word not in ACTIONS
        self._presses += bytes([ACTIONS.get(word or "", 0)])
        self._now = self._level.after(self._presses)
        if self._display:
            self._display.play(self._now.frames)

        x = self._now.position[0]
        self._idle_turns = 0 if x > self._distance else self._idle_turns + 1
        self._distance = max(self._distance, x)
        score = round(self._distance / _FLAG_X * _REWARD_GRID) / _REWARD_GRID
        score += _FLAG_BONUS * (self._now.ending == "flag")
        reward, self._score = score - self._score, score
        terminated = self._now.ending is not None
        truncated = not terminated and (self._idle_turns >= _MAX_IDLE_TURNS or len(self._presses) >= _MAX_TURNS)
        return self._now.text, reward, terminated, truncated, self._info()

    def teacher(self) -> str:
        """What the scripted player would do now."""
        return scripted_action(self._now.view, self.np_random)

    def render(self) -> Any:
        return np.array(self._display.screen) if self._display else None

    def _info(self) -> dict[str, Any]:
        return {
            "distance": self._distance,
            "is_success": self._now.ending == "flag",
            "invalid_actions": self._invalid_actions,
            "position": self._now.position,
            "buttons": self._now.frames,
        }
