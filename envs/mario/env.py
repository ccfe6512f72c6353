"""The Gymnasium environment."""

import string
from collections.abc import Sequence
from typing import Any

import gymnasium
from gymnasium.spaces import Text

from nibble.envs.mario.arguments import MarioArguments
from nibble.envs.mario.console import Screen
from nibble.envs.mario.game import cached_game
from nibble.envs.mario.levels import parse_levels
from nibble.envs.mario.presses import ACTIONS, read_presses, read_word, write_presses
from nibble.envs.mario.search_teacher import SearchTeacher
from nibble.envs.mario.starts import ROUTES, Start, starts_along
from nibble.envs.mario.teacher import scripted_action
from nibble.envs.mario.text_map import MapView
from nibble.envs.mario.view import look


class MarioEnv(gymnasium.Env[str, str]):
    """An episode's rewards add up to the share of the level that it covered, plus 0.5 for finishing."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 15}  # noqa: RUF012  One frame a press: double speed.

    def __init__(self, level: str | Sequence[str] = "1-1", render_mode: str | None = None, **arguments: Any) -> None:
        self._levels, self._arguments = parse_levels(level), (given := MarioArguments(**arguments))
        self._map = MapView(given.columns, given.rows, given.gauges) if given.view == "map" else None
        if self._map:
            self.observation_space = Text(512, charset=string.printable)
            self.metadata = self.metadata | {"render_fps": 15 / given.presses}
        else:
            self.observation_space = Text(128, charset=string.ascii_lowercase + string.digits + " :->")
        self.action_space = Text(256, min_length=0, charset=string.printable)
        self.render_mode = render_mode
        self._game = cached_game(given.snapshots)
        self._display: Screen | None = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)
        given = self._arguments
        level = self._levels[self._draw(len(self._levels)) if seed is None else seed % len(self._levels)]
        if given.start_anywhere:
            starts = starts_along(level, self._draw(ROUTES), given)
            start = starts[self._draw(len(starts))]
        else:
            start = Start.of(level, self._draw(given.start_delay + 1))
        self._now = start.now
        self._progress = start.progress.for_stretch(given.stretch) if given.stretch else start.progress
        self._score = self._progress.score if given.start_anywhere else 0.0
        self._invalid_actions = 0
        self._searcher = SearchTeacher(self._game, given, self.np_random)
        self._advice = b""
        """What the search said in this turn, if it was asked."""
        if self.render_mode:
            # Play happens with the screen off. For pictures, a second console repeats the same buttons.
            self._display = Screen((level.world, level.stage))
            self._display.play(start.frames)
        rules = {"system_prompt": self._map.rules} if self._map and given.rules else {}
        return self._observation(), self._info(start.frames) | rules

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        """A reply without a press is counted, and waits for one."""
        presses = read_presses(action) if self._map else read_word(action)
        if presses and presses == self._advice:
            presses = self._searcher.slip(self._now, presses)
        self._advice = b""
        self._invalid_actions += not presses
        frames = b""
        for buttons in presses or [ACTIONS["wait"]]:
            self._now = now = self._game(self._now, buttons)
            self._progress = self._progress.after_press(now.area, now.position[0], now.ending)
            frames += now.frames
            if now.ending:
                break
        self._progress = self._progress.after_turn(self._now.motion == "ground")
        if self._display:
            self._display.play(frames)

        reward, self._score = self._progress.score - self._score, self._progress.score
        terminated = self._now.ending is not None or self._progress.has_landed
        truncated = not terminated and self._progress.ending is not None
        return self._observation(), reward, terminated, truncated, self._info(frames)

    def teacher(self) -> str:
        """What the teacher would do now. The search raises `SearchFailed` if it finds no way to the flag."""
        if self._arguments.teacher == "scripted":
            return scripted_action(look(self._now.ram), self.np_random)
        self._advice = self._searcher.reply(self._now, self._progress)
        return write_presses(self._advice)

    def render(self) -> Any:
        return self._display.picture() if self._display else None

    def _draw(self, choices: int) -> int:
        """With nothing to choose, the scripted teacher's random numbers are left as they are."""
        return int(self.np_random.integers(choices)) if choices > 1 else 0

    def _observation(self) -> str:
        return self._map.draw(self._now.ram) if self._map else str(look(self._now.ram))

    def _info(self, frames: bytes) -> dict[str, Any]:
        ending = self._progress.ending
        return {
            "distance": self._progress.distance,
            "is_success": ending == "flag",
            "invalid_actions": self._invalid_actions,
            "position": self._now.position,
            "buttons": frames,
            "level": str(self._progress.level),
        } | ({"ending": ending} if ending else {})
