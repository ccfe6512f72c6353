"""The replies of `teacher: search`, in one episode."""

from itertools import accumulate

import numpy as np

from nibble.envs.mario.arguments import MarioArguments
from nibble.envs.mario.game import Game, Moment
from nibble.envs.mario.lookahead import Lookahead
from nibble.envs.mario.presses import ACTIONS, PRESSES
from nibble.envs.mario.progress import Progress
from nibble.envs.mario.search import search

_REACH, _NEAR_TRIES = 128, 500  # Of the search that takes over where no plain plan gets through: pixels, and presses.
_PATIENCE = 4  # Turns without progress, after which it does so too.


class SearchTeacher:
    def __init__(self, game: Game, arguments: MarioArguments, random: np.random.Generator) -> None:
        self._game, self._arguments, self._random = game, arguments, random
        allowed, self._size = (PRESSES, arguments.presses) if arguments.view == "map" else (ACTIONS, 1)
        self._buttons = set(allowed.values())
        depth = arguments.lookahead
        self._lookahead = Lookahead(game, depth, arguments.pace, arguments.clearance) if depth else None
        self._route: dict[Moment, int] = {}
        """The last search's press at each moment on its way."""
        self._is_bound = False

    def reply(self, now: Moment, progress: Progress) -> bytes:
        presses = b""
        while len(presses) < self._size and not now.ending:
            now = self._game(now, press := self._press(now, progress))
            presses, progress = presses + bytes([press]), progress.after_press(now.area, now.position[0], now.ending)
        return presses

    def slip(self, now: Moment, presses: bytes) -> bytes:
        """Now and then, `presses` with one of them wrong, if there is a way on from there."""
        if not (self._lookahead and self._random.random() < self._arguments.slips) or self._is_bound:
            return presses
        wrong = bytearray(presses)
        name = self._random.choice([self._arguments.pace, "jump", "left", "wait"], p=[0.42, 0.42, 0.11, 0.05])
        wrong[self._random.integers(len(wrong))] = PRESSES[str(name)]
        for press in wrong:
            if (now := self._game(now, press)).ending:
                return presses
        return bytes(wrong) if wrong != presses and self._lookahead.gets_through(now) else presses

    def _press(self, now: Moment, progress: Progress) -> int:
        if not self._lookahead:
            if now not in self._route:
                self._search(now, progress, self._arguments.search_tries)
            return self._route[now]
        is_stuck = progress.turns - progress.last_gain >= _PATIENCE
        self._is_bound = is_stuck or (self._is_bound and now in self._route)
        if not self._is_bound and (press := self._lookahead.press(now)) is not None:
            return press
        if now not in self._route:
            self._search(now, progress, min(_NEAR_TRIES, self._arguments.search_tries), _REACH)
        return self._route[now]

    def _search(self, now: Moment, progress: Progress, tries: int, reach: int | None = None) -> None:
        presses = search(self._game, now, progress, self._buttons, self._size, tries, self._strays, reach)
        self._route = dict(zip(accumulate(presses, self._game, initial=now), presses, strict=False))

    def _strays(self) -> bool:
        return self._random.random() < self._arguments.search_noise
