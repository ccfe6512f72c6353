"""Small environments, loaded by path as a user's would be."""

import time

import gymnasium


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
