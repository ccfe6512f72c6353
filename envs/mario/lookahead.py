"""A search that sees only a few presses ahead and leaves room for error, so that its choices follow from the map.

The search of a whole level jumps at the last moment that works, and for reasons that may lie screens ahead.
"""

from collections.abc import Sequence

from nibble.envs.mario.game import Game, Moment
from nibble.envs.mario.presses import PRESSES
from nibble.envs.mario.scene import TILE, things
from nibble.envs.mario.search import LOST_BELOW

_RUN, _JUMP, _LEFT = PRESSES["run"], PRESSES["jump"], PRESSES["left"]
_TRIES = 60  # For each plan.
_LONGEST_FLIGHT = 8  # Presses.
_STEADY_SPEED = 16  # Walking is 24. On the ground, a Mario who drops below this has hit a wall.
_BEHIND, _ABOVE, _BELOW = 14, 22, 14  # With `clearance` ahead: the pixels around Mario that are to be free of foes.


class Lookahead:
    """A plan gets through if it can go on for `depth` presses, and leave Mario on the ground further right."""

    def __init__(self, game: Game, depth: int, pace: str, clearance: int = 0) -> None:
        self._game, self._depth, self._go, self._clearance = game, depth, PRESSES[pace], clearance

    def press(self, now: Moment) -> int | None:
        """The first press of the plainest plan that gets through, if one does.

        Mario goes on only while he could do so twice, so he jumps a press before he must. He brakes only if he must.
        He gives up the clearance last.
        """
        go = self._go
        if now.motion == "ground":
            plain, braking = [[go, go], [_JUMP], [go], [_RUN, _RUN]], [[_JUMP], [go], [_LEFT]]
        else:
            plain = [[press] for press in self._choices(now, may_brake=False)]
            braking = [[_LEFT]] * (now.velocity[0] > 0) + plain
        plans = [(plan, False) for plan in plain] + [(plan, True) for plan in braking]
        for clearance in (self._clearance, 0) if self._clearance else (0,):
            for plan, may_brake in plans:
                if self.gets_through(now, plan, may_brake, clearance):
                    return plan[0]
        return None

    def gets_through(self, start: Moment, plan: Sequence[int] = (), may_brake: bool = True, clearance: int = 0) -> bool:
        """Whether some way on from `plan` does. A plan ends where Mario leaves the ground."""
        untried = [(start, press, 1) for press in reversed(plan[:1] or self._choices(start, may_brake))]
        for _ in range(_TRIES):
            if not untried:
                break
            before, press, count = untried.pop()
            now = self._game(before, press)
            if now.ending == "flag" or now.area != start.area:
                return True
            is_on_ground, is_far_enough = now.motion == "ground", count >= self._depth
            is_slowed = is_on_ground and now.velocity[0] < min(max(before.velocity[0], 1), _STEADY_SPEED)
            if now.ending or now.position[1] >= LOST_BELOW or (is_slowed and not may_brake):
                continue
            if clearance and has_foe_within(now, clearance):
                continue
            if is_far_enough and (is_on_ground or count > self._depth + _LONGEST_FLIGHT):
                if now.position[0] > start.position[0] + TILE:
                    return True
                continue
            presses = (is_on_ground and plan[count : count + 1]) or self._choices(now, may_brake)
            presses = presses[:1] if is_far_enough and not may_brake else presses
            untried += [(now, press, count + 1) for press in reversed(presses)]
        return False

    def _choices(self, now: Moment, may_brake: bool) -> list[int]:
        """The likeliest first. A jump is held to its top."""
        can_hold = now.motion == "rising" and now.held
        presses = [self._go, _JUMP] if now.motion == "ground" else [_JUMP, self._go] if can_hold else [self._go]
        return presses + [_LEFT] * (may_brake and now.velocity[0] > 0)


def has_foe_within(now: Moment, clearance: int) -> bool:
    x, y = now.position[0] + TILE // 2, now.position[1] + TILE
    foes = (thing for thing in things(now.ram) if thing.kind not in ("lift", "prize"))
    return any(-_BEHIND < foe.x - x < clearance and -_ABOVE < foe.y - y < _BELOW for foe in foes)
