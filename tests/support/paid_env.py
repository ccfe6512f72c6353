"""The smallest environment that can be learnt, and that can be made to teach nothing."""

import os
import time

import gymnasium

PAID = f"{__file__}:Paid"


class Paid(gymnasium.Env):
    """Two turns. A reply earns `reward`, or if that is None, more the later it comes in the alphabet.

    Each turn lasts `seconds`, which leaves a test time to act in mid-episode, and keeps no core busy.
    """

    def __init__(self, reward=None, wins=False, broken_by=None, seconds=0):
        self.reward, self.wins, self.broken_by, self.seconds = reward, wins, broken_by, seconds

    def reset(self, *, seed=None, options=None):
        self.turn, self.word = 0, ["run", "jump", "left"][seed % 3]
        return f"{self.word} >", {}

    def teacher(self):
        return self.word

    def step(self, action):
        if self.broken_by and os.path.exists(self.broken_by):
            raise ZeroDivisionError
        time.sleep(self.seconds)
        self.turn += 1
        reward = sum(action.encode()) / 1000 if self.reward is None else self.reward
        return f"{self.turn} {self.word} >", reward, self.turn == 2, False, {"is_success": self.wins}
