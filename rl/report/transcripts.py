"""The episodes that the page shows turn by turn."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from rl.report.stored_episodes import StoredEpisode, StoredTurn, episode_files, ranked
from rl.report.stored_run import StoredRun

_FIRST_TURNS, _LAST_TURNS, _MAX_FAILURES = 20, 20, 3


@dataclass(frozen=True)
class Transcript:
    title: str
    episode: StoredEpisode

    @property
    def turns(self) -> list[tuple[int, StoredTurn]]:
        """With their numbers. A long episode's middle is left out."""
        numbered = list(enumerate(self.episode.turns, start=1))
        return numbered[:_FIRST_TURNS] + numbered[_FIRST_TURNS:][-_LAST_TURNS:]


@dataclass(frozen=True)
class Transcripts:
    run: int
    source: str
    count: int
    shown: list[Transcript]
    failures: list[tuple[str, int]]
    """The commonest causes of dropped episodes, and how many each dropped."""


def transcripts(runs: Sequence[StoredRun]) -> list[Transcripts]:
    return [found for index, run in enumerate(runs) if (found := _newest(index, run))]


def _newest(index: int, run: StoredRun) -> Transcripts | None:
    """In a run that collapsed, these are episodes of the collapse, which no evaluation has seen."""
    for file in reversed(episode_files(run)):
        if episodes := file.read():
            best_first = ranked(episodes)
            shown = [Transcript("Best", episode) for episode in best_first[:1]]
            shown += [Transcript("Worst", episode) for episode in best_first[1:][-1:]]
            failures = Counter(episode.failure for episode in episodes if episode.failure is not None)
            return Transcripts(index, file.title, len(episodes), shown, failures.most_common(_MAX_FAILURES))
    return None
