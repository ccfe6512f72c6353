"""Small environments, loaded by path as a user's would be."""

import time

import gymnasium
import numpy as np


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
    """Two turns. Episode n, counted by resets, does `script[n]` in its second, or pays n there if it has no entry.

    An entry is a reward, a list of each turn's, or "METHOD FAULT". The test supplies `log`, a list of what happened,
    and `wake`, an event that ends every hang.
    """

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(self, script, log, wake, render_mode=None):
        self.script, self.log, self.wake = script, log, wake
        self.begin_episode()
        self.misbehave("init")

    def begin_episode(self):
        self.number, self.turn = sum(event == "reset" for event, _ in self.log), 0
        self.entry = self.script.get(self.number, self.number)

    def reset(self, *, seed=None, options=None):
        self.begin_episode()
        self.log.append(("reset", self))
        self.misbehave("reset")
        return "run >", {}

    def teacher(self):
        self.misbehave("teacher")
        return "run"

    def step(self, action):
        self.turn += 1
        if self.turn == 2:
            self.misbehave("step")
        rewards = self.entry if isinstance(self.entry, list) else [0, 0 if isinstance(self.entry, str) else self.entry]
        return "jump >", rewards[self.turn - 1], self.turn == 2, False, {"number": self.number}

    def close(self):
        self.log.append(("close", self))

    def misbehave(self, method):
        if self.entry == f"{method} raises":
            raise RuntimeError(f"episode {self.number} broke")
        if self.entry == f"{method} exits":
            raise SystemExit(7)
        if self.entry == f"{method} hangs":
            self.wake.wait()
        while self.entry == f"{method} spins":
            pass


class Endless(Echo):
    def __init__(self, truncate_at=None):
        super().__init__(reward=1)
        self.truncate_at = truncate_at

    def step(self, action):
        observation, reward, _, _, info = super().step(action)
        return observation, reward, False, self.turn == self.truncate_at, info
