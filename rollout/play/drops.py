"""The driver's watch on failed episodes: it logs them, and stops the run if they are too many."""

import logging
from collections import Counter
from collections.abc import Sequence

from nibble.core.errors import CheckFailed
from nibble.core.user.failures import Failure
from nibble.rollout.play.episodes import Episode
from nibble.rollout.settings import MAX_DROPPED

_MAX_TRACEBACKS = 5

log = logging.getLogger("nibble")


class EnvironmentFailed(CheckFailed):
    """It misbehaves too often to go on. The trainer and the engines are sound."""


class DropWatch:
    """Counts failed episodes. `episodes` are all of one step, evaluation or recording, and `what` names that."""

    def __init__(self, max_dropped: float = MAX_DROPPED) -> None:
        self._max_dropped = max_dropped
        self._shown: set[tuple[str, ...]] = set()

    def checked(self, episodes: list[Episode], what: str) -> list[Episode]:
        self.check(episodes, what)
        self.report(episodes, what)
        return episodes

    def check(self, episodes: Sequence[Episode], what: str) -> None:
        failures = _failures(episodes)
        if not failures or (len(failures) < len(episodes) and len(failures) / len(episodes) <= self._max_dropped):
            return
        first = failures[0]
        mend = "mend the environment" + (", or raise env.timeout" if first.kind == "hung" else "")
        if len(failures) < len(episodes):
            mend += f", or raise rollout.max_dropped from {self._max_dropped:g}"
        raise EnvironmentFailed(f"{_tally(episodes, what)}, which is too many: {mend}. For example, {first}")

    def report(self, episodes: Sequence[Episode], what: str) -> None:
        """One line. Only the first few places at which the environment fails get a traceback, and each only once."""
        if not (failures := _failures(episodes)):
            return
        text = f"{_tally(episodes, what)}. For example, {failures[0].cause}"
        for failure in failures:
            place = tuple(line for line in failure.traceback.splitlines() if line.startswith("  File "))
            if place and place not in self._shown and len(self._shown) < _MAX_TRACEBACKS:
                self._shown.add(place)
                text += f"\n{failure.traceback}"
        log.warning(text)


def _failures(episodes: Sequence[Episode]) -> list[Failure]:
    """The commonest kind first."""
    failures = [episode.failure for episode in episodes if episode.failure]
    kinds = Counter(failure.kind for failure in failures)
    return sorted(failures, key=lambda failure: -kinds[failure.kind])


def _tally(episodes: Sequence[Episode], what: str) -> str:
    kinds = Counter(failure.kind for failure in _failures(episodes))
    counts = ", ".join(f"{kind}: {count}" for kind, count in kinds.items())
    return f"{what}: {kinds.total()} of {len(episodes)} episodes failed ({counts})"
