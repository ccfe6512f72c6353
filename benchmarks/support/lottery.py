"""A task that costs nothing to play, and in which no group's rewards are all equal."""

import random
import zlib
from typing import Any

import gymnasium


def prompt_of(seed: int, words: int, vocabulary: int) -> str:
    return " ".join(map(str, random.Random(seed).choices(range(1, vocabulary), k=words)))


def reward_of(reply: str) -> float:
    return zlib.crc32(reply.encode()) / 2**32


class Lottery(gymnasium.Env[str, str]):
    def __init__(self, words: int = 2, vocabulary: int = 1000, turns: int = 1) -> None:
        self._words, self._vocabulary, self._turns = words, vocabulary, turns

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[str, dict[str, Any]]:
        self._seed, self._turn = seed or 0, 0
        return self._observation(), {}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        self._turn += 1
        return self._observation(), reward_of(f"{self._seed} {action}"), self._turn == self._turns, False, {}

    def _observation(self) -> str:
        return prompt_of(self._seed + self._turn, self._words, self._vocabulary)
