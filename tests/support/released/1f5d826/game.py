import gymnasium


class Game(gymnasium.Env):
    """One turn, in which a reply earns more the later it comes in the alphabet."""

    def __init__(self, api_key):
        if not api_key.startswith("fixture-"):
            raise ValueError("the judge refuses this key")

    def reset(self, *, seed=None, options=None):
        return f"gap:{seed % 8} >", {}

    def step(self, action):
        return "", sum(action.encode()) / 1000, True, False, {}
