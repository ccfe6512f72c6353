"""Small environments, loaded by path as a user's would be."""

import ctypes
import itertools
import os
import re
import time
import uuid
import zlib

import gymnasium
import numpy as np

_CALLS = itertools.count()


def env_id(name):
    return f"{__file__}:{name}"


class Echo(gymnasium.Env):
    """Asks for a word in each of three turns, and pays for the length of the reply."""

    def __init__(self, reward=None):
        self.fixed_reward = reward

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.turn = 0
        return self.ask(), {}

    def ask(self):
        self.word = ["run", "jump", "left"][self.np_random.integers(3)]
        return f"{self.turn} {self.word} >"

    def teacher(self):
        return self.word

    def step(self, action):
        self.turn += 1
        reward = len(action) if self.fixed_reward is None else float(self.fixed_reward)
        return self.ask(), reward, self.turn == 3, False, {"turns": self.turn, "is_success": True, "note": "text"}


class Ruled(Echo):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0], {"system_prompt": "Say it back."}


class Shown(Echo):
    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(self, reward=None, render_mode=None):
        super().__init__(reward)

    def render(self):
        return np.full((8, 8, 3), 50 * self.turn, np.uint8)


class Broken(Echo):
    def step(self, action):
        raise RuntimeError("the environment broke")


class OldGym(Echo):
    def step(self, action):
        return "", 0.0, True, {}


class CannotRender(Echo):
    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012


class Uneven(Echo):
    """The seed decides a group's kind: its episodes are one turn long, or have equal rewards, or are slow."""

    def reset(self, *, seed=None, options=None):
        self.kind = ["short", "constant", "slow"][seed % 3]
        return super().reset(seed=seed)

    def step(self, action):
        time.sleep(0.1 * (self.kind == "slow"))
        observation, _, is_over, _, _ = super().step(action)
        reward = 0 if self.kind == "constant" else sum(action.encode())
        return observation, reward, is_over or self.kind == "short", False, {}


class Scripted(gymnasium.Env):
    """Two turns. The episode with seed n does `script[n]` in its second, or pays n there if it has no entry.

    An entry is a reward, a list of each turn's, or "METHOD FAULT". What happens is added to the file `log`.
    """

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(self, script, log, render_mode=None):
        self.script, self.log, self.name, self.number = script, log, uuid.uuid4().hex, None
        self.entry = script.get("later instances") if os.path.exists(log) else None
        self.note("init")

    def reset(self, *, seed=None, options=None):
        self.number, self.turn, self.entry = seed, 0, self.script.get(seed, seed)
        self.note("reset")
        return "run >", {}

    def teacher(self):
        self.note("teacher")
        return "run"

    def step(self, action):
        self.turn += 1
        if self.turn == 2:
            self.note("step")
        rewards = self.entry if isinstance(self.entry, list) else [0, 0 if isinstance(self.entry, str) else self.entry]
        return "jump >", rewards[self.turn - 1], self.turn == 2, False, {"number": self.number}

    def close(self):
        self.note("close")

    def note(self, method):
        with open(self.log, "a") as file:
            print(method, self.number, self.name, os.getpid(), file=file)
        if self.entry == f"{method} raises":
            raise RuntimeError(f"episode {self.number} broke")
        if self.entry == f"{method} exits":
            raise SystemExit(7)
        if self.entry == f"{method} crashes":
            ctypes.string_at(0)
        if self.entry == f"{method} hangs":
            time.sleep(1000)
        if self.entry == f"{method} backtracks":
            re.match(r"(a+)+$", "a" * 100 + "!")


class Endless(Echo):
    def __init__(self, truncate_at=None):
        super().__init__(reward=1)
        self.truncate_at = truncate_at

    def step(self, action):
        observation, reward, _, _, info = super().step(action)
        return observation, reward, False, self.turn == self.truncate_at, info


class Risky(gymnasium.Env):
    """Half of all replies pay 0.8. The others pay 1, or a third of the time raise."""

    def reset(self, *, seed=None, options=None):
        self.position = self.cost = 0
        return "run >", {}

    def is_bold(self, action):
        return zlib.crc32(action.encode()) % 2 == 0

    def step(self, action):
        if self.is_bold(action) and next(_CALLS) % 3 == 0:
            raise RuntimeError("the grader broke")
        return "", 1 if self.is_bold(action) else 0.8, True, False, {}


class CostEachTurn(Risky):
    """Two moves finish it, and each costs 1. Waiting costs 0.1."""

    def step(self, action):
        self.position += (moves := self.is_bold(action))
        return "run >", -1 if moves else -0.1, self.position == 2, False, {}


class CostAtTheEnd(CostEachTurn):
    def step(self, action):
        observation, reward, is_over, _, info = super().step(action)
        self.cost += reward
        return observation, self.cost * is_over, is_over, False, info


class CostForEver(Risky):
    def step(self, action):
        return "run >", -float(self.is_bold(action)), False, False, {}
