"""A scripted player, good enough to clone and poor enough to improve on."""

from envs.mario.view import View


def scripted_action(view: View) -> str:
    if view.motion == "ground":
        should_jump = (
            _within(view.wall, 3) or _within(view.gap, 1) or (_within(view.foe, 2) and view.foe_place == "level")
        )
    else:  # Holding the button makes a jump higher.
        should_jump = view.motion == "rising" and (_within(view.wall, 4) or _within(view.gap, 3))
    return "jump" if should_jump else "run"


def _within(distance: int | None, limit: int) -> bool:
    return distance is not None and distance <= limit
