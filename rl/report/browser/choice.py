"""Which stored episodes the page's browser gets. A long run's files are gigabytes, and a page must open at once."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest

from markupsafe import Markup

from nibble.core.errors import InputError
from nibble.rl.report.browser.views import END_TURNS, View, Views, as_json
from nibble.rl.report.stored_episodes import EpisodeFile, StoredEpisode, episode_files
from nibble.rl.report.stored_run import StoredRun
from nibble.rl.report.text import MAX_CHARACTERS, printable

MAX_BYTES = 12_000_000
"""Of all the page's episodes together."""
MAX_READ_BYTES = 600_000_000
"""Of all the files that they are chosen from."""
_FEWEST = 2  # Of a file: the best paid, and one at random.


@dataclass(frozen=True)
class Browser:
    data: Markup
    """JSON, for script.js."""
    left_out: list[tuple[int, str]]
    """For each run that the page does not hold whole, what it lacks."""


@dataclass
class _Tally:
    """How much of a run the page holds."""

    files: int
    files_read: int = 0
    stored: int = 0
    shown: int = 0
    is_shortened: bool = False

    def add(self, shown: int, stored: int, is_shortened: bool) -> None:
        self.files_read += 1
        self.shown += shown
        self.stored += stored
        self.is_shortened |= is_shortened

    def sentences(self) -> Iterator[str]:
        if self.files_read < self.files:
            yield f"Only {self.files_read:,} of the run's {self.files:,} files of episodes were read, spread over it."
        if self.shown < self.stored:
            yield f"This page holds {self.shown:,} of the {self.stored:,} episodes that were read."
            yield "From each file it takes, by turns, the best paid, one at random and the worst paid."
        if self.is_shortened:
            yield f"Texts over {MAX_CHARACTERS:,} characters and episodes over {2 * END_TURNS} turns lose their middle."


def browser(runs: Sequence[StoredRun], steps: range | None = None) -> Browser | None:
    found = {index: [file for file in episode_files(run) if _within(file, steps)] for index, run in enumerate(runs)}
    found = {index: files for index, files in found.items() if files}
    if steps is not None and not found:
        raise InputError(f"no episodes are stored for steps {steps[0]} to {steps[-1]}: give --steps a wider range")
    views, sources, episodes, left_out = Views(), list[View](), list[View](), []
    for done, (index, files) in enumerate(found.items()):
        end = views.size + (MAX_BYTES - views.size) / (len(found) - done)
        sizes = _sizes_to_read(files, MAX_READ_BYTES / len(found))
        unread, tally = sum(sizes.values()), _Tally(len(files))
        for file, size in sizes.items():
            if views.size >= end:
                break
            share, lines = (end - views.size) * size / max(unread, 1), file.read()
            with file.damage_explained():
                shown = list(_viewed(lines, views, len(sources), None if size <= share else share, file.path.name))
            episodes += shown
            sources.append(views.counted(_source(index, file, len(lines))))
            tally.add(len(shown), len(lines), size > share)
            unread -= size
        if note := " ".join(tally.sentences()):
            left_out.append((index, note))
    if not episodes:
        return None
    names = [printable(run.name) for run in runs]
    data = {"runs": names, "sources": sources, "texts": list(views.texts), "episodes": episodes}
    return Browser(Markup(as_json(data)), left_out)


def read_steps(text: str) -> range:
    first, dash, last = text.partition("-")
    last = last if dash else first
    if not (first.isdecimal() and last.isdecimal() and int(first) <= int(last)):
        raise InputError(f"--steps is {text!r}: give a step such as 400, or a rising range such as 400-420")
    return range(int(first), int(last) + 1)


def _within(file: EpisodeFile, steps: range | None) -> bool:
    return steps is None or file.dapo_step in steps


def _sizes_to_read(files: Sequence[EpisodeFile], room: float) -> dict[EpisodeFile, int]:
    """The newest comes first, as it shows a collapse. However many are then taken, they are spread over the run."""
    training, evaluations = ([file for file in files[::-1] if file.is_evaluation == kind] for kind in (False, True))
    sizes: dict[EpisodeFile, int] = {}
    for file in filter(None, chain(*zip_longest(_spread(training), _spread(evaluations)))):
        if room > 0:
            sizes[file] = file.size
            room -= sizes[file]
    return sizes


def _spread(files: Sequence[EpisodeFile]) -> list[EpisodeFile]:
    """Both ends, then the middle, the quarters, and so on: the order of a count's bits in reverse."""
    places = sorted(range(len(files)), key=lambda n: (n not in (0, len(files) - 1), f"{n:032b}"[::-1]))
    return [files[n] for n in places]


def _viewed(episodes: list[StoredEpisode], views: Views, source: int, share: float | None, seed: str) -> Iterator[View]:
    """With no `share` of the page's bytes to keep within, all of them, and whole."""
    start = views.size
    for count, at in enumerate(_most_telling_first(episodes, seed)):
        if share is not None and count >= _FEWEST and (views.size - start) * (count + 1) / count > share:
            return
        yield views.of(episodes[at], share is None, source=source, line=at + 1)


def _most_telling_first(episodes: Sequence[StoredEpisode], seed: str) -> list[int]:
    """By turns the best paid, one at random, and the worst paid or failed. Evaluation sets take turns too."""
    draw, orders = random.Random(seed), []
    rewards = [-math.inf if math.isnan(one.reward) else one.reward for one in episodes]
    for name in dict.fromkeys(one.eval_set for one in episodes):
        places = [at for at, one in enumerate(episodes) if one.eval_set == name]
        best_first = sorted(draw.sample(places, len(places)), key=lambda at: -rewards[at])
        at_random = sorted(draw.sample(places, len(places)), key=lambda at: not episodes[at].in_sample)
        orders.append(dict.fromkeys(chain(*zip(best_first, at_random, best_first[::-1], strict=True))))
    return [at for at in chain(*zip_longest(*orders)) if at is not None]


def _source(run: int, file: EpisodeFile, count: int) -> View:
    return {
        "run": run,
        "step": file.dapo_step,
        "kind": file.kind,
        "title": file.title,
        "file": f"episodes/{file.path.name}",
        "stored": count,
    }
