"""The Gymnasium environment."""

import string
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import gymnasium
from gymnasium.spaces import Text

from nibble.envs.mario.console import Screen
from nibble.envs.mario.game import Moment, cached_game, start_of
from nibble.envs.mario.levels import parse_levels
from nibble.envs.mario.presses import ACTIONS, PRESSES, read_presses, read_word, write_presses
from nibble.envs.mario.progress import Progress
from nibble.envs.mario.search import search
from nibble.envs.mario.teacher import scripted_action
from nibble.envs.mario.text_map import RULES, draw
from nibble.envs.mario.view import look

MAX_START_DELAY = 120  # Frames. No level can kill Mario so soon.
_TEACHER_PRESSES = 4  # Five tiles at a run: a reply stays within the map that prompted it.


class MarioEnv(gymnasium.Env[str, str]):
    """An episode's rewards add up to the share of the level that it covered, plus 0.5 for the flag or the axe."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 15}  # noqa: RUF012  One frame a press: double speed.

    def __init__(
        self,
        level: str | Sequence[str] = "1-1",
        snapshots: int = 4000,
        render_mode: str | None = None,
        view: str = "words",
        teacher: str = "scripted",
        start_delay: int = 0,
        search_tries: int = 6000,
        search_noise: float = 0.0,
    ) -> None:
        self._levels = parse_levels(level)
        _check_choice("view", view, "words", "map")
        _check_choice("teacher", teacher, "scripted", "search")
        _check_count("snapshots", snapshots, 1)
        _check_count("search_tries", search_tries, 1)
        _check_count("start_delay", start_delay, 0, MAX_START_DELAY)
        if type(search_noise) not in (int, float) or not 0 <= search_noise <= 1:
            raise ValueError(f"search_noise is {search_noise!r}: give a number from 0 to 1")
        self._shows_map, self._searches = view == "map", teacher == "search"
        self._start_delay, self._search_tries, self._search_noise = start_delay, search_tries, search_noise
        if self._shows_map:
            self.observation_space = Text(256, charset=string.printable)
            self.metadata = self.metadata | {"render_fps": 4}  # A turn has several presses.
        else:
            self.observation_space = Text(128, charset=string.ascii_lowercase + string.digits + " :->")
        self.action_space = Text(256, min_length=0, charset=string.printable)
        self.render_mode = render_mode
        self._game = cached_game(snapshots)
        self._display: Screen | None = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)
        level = self._levels[self._draw(len(self._levels)) if seed is None else seed % len(self._levels)]
        self._now = start_of(level, self._draw(self._start_delay + 1))
        self._progress = Progress(level, self._now.area, {self._now.area: self._now.position[0]})
        self._score, self._invalid_actions = 0.0, 0
        self._plan: dict[tuple[Moment, int], str] = {}  # The search's reply at each moment and turn.
        if self.render_mode:
            # Play happens with the screen off. For pictures, a second console repeats the same buttons.
            self._display = Screen((level.world, level.stage))
            self._display.play(self._now.frames)
        rules = {"system_prompt": RULES} if self._shows_map else {}
        return self._observation(), self._info(self._now.frames) | rules

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        """A reply without a press is counted, and waits for one."""
        presses = read_presses(action) if self._shows_map else read_word(action)
        self._invalid_actions += not presses
        frames = b""
        for buttons in presses or [ACTIONS["wait"]]:
            self._now = now = self._game(self._now, buttons)
            self._progress = self._progress.after_press(now.area, now.position[0], now.ending)
            frames += now.frames
            if now.ending:
                break
        self._progress = self._progress.after_turn()
        if self._display:
            self._display.play(frames)

        reward, self._score = self._progress.score - self._score, self._progress.score
        terminated = self._now.ending is not None
        truncated = not terminated and self._progress.ending is not None
        return self._observation(), reward, terminated, truncated, self._info(frames)

    def teacher(self) -> str:
        """What the teacher would do now. The search raises `SearchFailed` if it finds no way to the flag."""
        if not self._searches:
            return scripted_action(look(self._now.ram), self.np_random)
        if (moment := (self._now, self._progress.turns)) not in self._plan:
            self._plan = self._find_plan()
        return self._plan[moment]

    def render(self) -> Any:
        return self._display.picture() if self._display else None

    def _find_plan(self) -> dict[tuple[Moment, int], str]:
        allowed, size = (PRESSES, _TEACHER_PRESSES) if self._shows_map else (ACTIONS, 1)
        buttons = set(allowed.values())
        presses = search(self._game, self._now, self._progress, buttons, size, self._search_tries, self._strays)
        moments = list(accumulate(presses, self._game, initial=self._now))
        return {
            (moments[done], turn): write_presses(presses[done : done + size])
            for turn, done in enumerate(range(0, len(presses), size), start=self._progress.turns)
        }

    def _strays(self) -> bool:
        return self.np_random.random() < self._search_noise

    def _draw(self, choices: int) -> int:
        """With nothing to choose, the scripted teacher's random numbers are left as they are."""
        return int(self.np_random.integers(choices)) if choices > 1 else 0

    def _observation(self) -> str:
        return draw(self._now.ram) if self._shows_map else str(look(self._now.ram))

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


def _check_choice(name: str, value: object, *choices: str) -> None:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}: give {' or '.join(choices)}")


def _check_count(name: str, value: object, least: int, most: int | None = None) -> None:
    if type(value) is not int or value < least or (most is not None and value > most):
        wanted = f"of at least {least}" if most is None else f"from {least} to {most}"
        raise ValueError(f"{name} is {value!r}: give a whole number {wanted}")
