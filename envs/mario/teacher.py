"""A scripted player, good enough to clone and poor enough to improve on."""

import numpy as np

from nibble.envs.mario.view import View


def scripted_action(view: View, random: np.random.Generator) -> str:
    """Jumps at what is close. Holding the button makes a jump higher, and it mostly leaves that to chance.

    A clone then tries jumps of every length, which is what DAPO has to choose among. Uniformly random actions
    explore worse: DAPO first learns to drop them, and can be left certain of a route that dies.
    """
    if view.motion == "ground":
        meets_foe = _within(view.foe, 2) and view.foe_place == "level"
        should_jump = meets_foe or _within(view.wall, 3) or _within(view.gap, 1)
    else:
        should_jump = view.motion == "rising" and (
            _within(view.wall, 4) or _within(view.gap, 3) or random.random() < 0.5
        )
    return "jump" if should_jump else "run"


def _within(distance: int | None, limit: int) -> bool:
    return distance is not None and distance <= limit
