"""A run's training rewards, read with an allowance for their noise."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

REWARD = "rollout/raw_reward"
FALL_STEPS = 30
"""How far back a fall is looked for."""

_SURE_OF_A_FALL, _SURE_OF_THE_BEST, _LIKELY = 5.3, 8.0, 3.0
"""In standard errors. A long run looks for a fall thousands of times."""
_BEST_STEPS = (2, 4, 8, 16, 32, 64, 128)
_NOISE_STEPS = 50
_NEAR = 0.1
_MEDIAN_SQUARED_JUMP = 0.91  # Between two draws from a standard normal distribution.


@dataclass(frozen=True)
class Fall:
    best: float
    now: float
    steps: int
    """For how many it has lasted."""


def well_below(best: float, start: float, low: float, high: float) -> float:
    """The least fall that matters. `low` and `high` are what a step's worst and best episodes get.

    It is a quarter of the reward. A reward with a large constant in it never loses that, so half the gain counts too.
    """
    gain = best - start
    return min(max(abs(best), best - low, gain) / 4, max(gain, high - low) / 2 if high > low else np.inf)


class RewardCurve:
    def __init__(self, rows: Sequence[dict[str, Any]]) -> None:
        """`rows` are DAPO steps whose rewards can be compared, at least one."""
        rewards, lows, highs, errors = (
            np.array([row.get(name, np.nan) for row in rows], dtype=float)
            for name in (REWARD, "rollout/reward_min", "rollout/reward_max", "rollout/reward_error")
        )
        self._rewards = rewards
        self._size = float(np.nanmax(np.abs([rewards, lows, highs]))) or 1.0  # Rounding errors are relative to it.
        self._sums = np.concatenate([[0], self._rewards.cumsum()])
        # A step of one group has no error of its own, and the usual distance between steps stands in.
        scatter = np.median(np.diff(self._rewards) ** 2) / _MEDIAN_SQUARED_JUMP if len(rows) > 1 else 0.0
        self._variances = np.concatenate([[0], np.nan_to_num(errors**2, nan=scatter).cumsum()])
        differ = highs > lows
        self._low, self._high = (float(np.median(side[differ])) if differ.any() else np.inf for side in (lows, highs))
        self._near = _NEAR * (self._high - self._low) if differ.any() else 0.0

    def fall(self, is_sure: bool = True) -> Fall | None:
        """From the best stretch of steps to the last few, if it is large, is not over, and is sure or else likely."""
        count, found = len(self._rewards), None
        surest = _SURE_OF_A_FALL * (1 + 2 / count) if is_sure else _LIKELY  # At first, the noise is poorly known.
        ends = np.arange(1, count + 1)[:, None]
        bests, variances = self._mean(np.maximum(ends - _BEST_STEPS, 0), ends)
        at_least = bests - _SURE_OF_THE_BEST * np.sqrt(variances)  # So that a few lucky steps are not the best.
        for steps in range(1, min(FALL_STEPS, count - 1) + 1):
            chosen = np.argmax(at_least[: count - steps])
            (now, now_variance), best = self._mean(count - steps, count), bests.flat[chosen]
            least = well_below(best, self._mean(0, min(2, count - steps))[0], self._low, self._high)
            if now - 2 * np.sqrt(now_variance) > best - least:  # Whatever came before these steps, it has recovered.
                break
            sureness = (best - now) / max(np.sqrt(variances.flat[chosen] + now_variance), 1e-12 * self._size)
            if best - now > least and sureness > surest:
                found, surest = Fall(float(best), float(now), steps), sureness
        return found

    def is_at_the_top(self) -> bool:
        """Whether the last step's mean is about what only the best episodes used to get."""
        return bool(self._rewards[-1] >= self._high - self._near)

    def has_risen(self) -> bool:
        """Whether the last steps are clearly above the first."""
        count, began = len(self._rewards), self._rewards[0]
        for first in (length for length in (1, *_BEST_STEPS) if length < count):
            (start, start_variance), last = self._mean(0, first), min(max(first, 3), count - first)
            latest = self._mean(count - last, count)[0]
            for length in (last, min(4 * last, count - first)):  # A level that has held for longer is better known.
                now, now_variance = self._mean(count - length, count)
                noise = _LIKELY * np.sqrt(start_variance + now_variance)
                # Only the first step is surely from before any harm, and to recover from a dip is not to rise.
                if min(now, latest) > max(start + noise, max(start, began) + max(self._near, 1e-9 * self._size)):
                    return True
        return False

    def _mean(self, start: Any, end: Any) -> tuple[Any, Any]:
        """Of these steps, and its variance. A few lucky groups can agree, so the noise is also that of steps nearby."""
        steps = end - start
        left, right = np.maximum(start - _NOISE_STEPS, 0), np.minimum(end + _NOISE_STEPS, len(self._rewards))
        nearby = (self._variances[right] - self._variances[left]) / (right - left)
        own = (self._variances[end] - self._variances[start]) / steps
        return (self._sums[end] - self._sums[start]) / steps, np.maximum(own, nearby) / steps
