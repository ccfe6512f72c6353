"""Where Mario's episodes end, on each level, early and late in training."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from rl.report.charts import Chart, inline_svg, new_figure
from rl.report.curves import is_drawable, look, tidy
from rl.report.stored_episodes import EpisodeFile, StoredEpisode, episode_files
from rl.report.stored_run import StoredRun

PERIODS = ("early", "late")
_MAX_STEPS = 40  # Of a period. A step's episodes can be megabytes.


@dataclass(frozen=True)
class Endings:
    """Of one run's episodes on one level, in one period."""

    run: int
    period: str
    dead: list[float]
    """The distance of each."""
    stopped: list[float]
    """Stuck, or out of turns or tokens."""
    flags: list[float]

    @property
    def count(self) -> int:
        return len(self.dead) + len(self.stopped) + len(self.flags)


@dataclass(frozen=True)
class Deaths:
    spans: list[tuple[int, str]]
    """For each run, which steps are early and late."""
    levels: list[tuple[Chart, list[Endings]]]


def deaths(runs: Sequence[StoredRun]) -> Deaths | None:
    levels = [
        (Chart(f"World {level}", "", inline_svg(draw_endings(endings))), endings)
        for level, endings in endings_by_level(runs).items()
    ]
    spans = [(index, _spans(periods)) for index, run in enumerate(runs) if (periods := _periods(run))]
    return Deaths(spans, levels) if levels else None


def endings_by_level(runs: Sequence[StoredRun]) -> dict[str, list[Endings]]:
    levels: dict[str, dict[tuple[int, str], Endings]] = {}
    for index, run in enumerate(runs):
        only_level = str(run.setting("env.args.level") or "1-1")  # For episodes that were stored without labels.
        for period, files in _periods(run).items():
            for episode in (episode for file in files for episode in file.read()):
                if is_drawable(episode.info.get("distance", math.nan)):  # A dropped episode has none.
                    level = levels.setdefault(episode.labels.get("level", only_level), {})
                    _add(episode, level.setdefault((index, period), Endings(index, period, [], [], [])))
    return {level: list(levels[level].values()) for level in sorted(levels)}


def draw_endings(endings: Sequence[Endings]) -> Figure:
    """A panel for each period. Within a stretch of the level, the runs' bars stand side by side."""
    runs = sorted({one.run for one in endings})
    periods = [period for period in PERIODS if any(one.period == period for one in endings)]
    furthest = max(1, *(x for one in endings for x in (*one.dead, *one.stopped, *one.flags)))
    width = furthest / max(10, 60 // (len(runs) + 1))
    figure = new_figure()
    column = figure.subplots(len(periods), sharex=True, sharey=True, squeeze=False)[:, 0]
    for axes, period in zip(column, periods, strict=True):
        for one in (one for one in endings if one.period == period):
            _draw_bars(axes, one, width, runs.index(one.run), len(runs))
        axes.text(0.01, 0.98, period, transform=axes.transAxes, va="top", weight="bold", color="#555555")
        tidy(axes)
    tallest = max((bar.get_y() + bar.get_height() for axes in column for bar in axes.patches), default=1)
    column[-1].set(xlim=(0, furthest + width), ylim=(0, 1.3 * tallest), xlabel="furthest x, in pixels")
    column[-1].xaxis.set_major_locator(MaxNLocator(7, steps=[1, 2, 5, 10]))
    column[-1].yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    column[-1].yaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
    return figure


def _draw_bars(axes: Axes, endings: Endings, width: float, place: int, places: int) -> None:
    dead, stopped = (Counter(x // width for x in distances) for distances in (endings.dead, endings.stopped))
    colour, thickness = look(endings.run).colour, 0.85 * width / places
    for counts, below, fill in ((dead, Counter[float](), colour), (stopped, dead, "white")):
        axes.bar(
            [stretch * width + place * thickness for stretch in counts],
            [count / endings.count for count in counts.values()],
            thickness,
            [below[stretch] / endings.count for stretch in counts],
            align="edge",
            color=fill,
            edgecolor=colour,
            linewidth=0.7,
        )


def _add(episode: StoredEpisode, endings: Endings) -> None:
    ending = episode.labels.get("ending", "dead" if episode.stop_reason == "terminated" else "stuck")
    if episode.info.get("is_success") == 1:
        endings.flags.append(episode.info["distance"])
    else:
        (endings.dead if ending == "dead" else endings.stopped).append(episode.info["distance"])


def _periods(run: StoredRun) -> dict[str, list[EpisodeFile]]:
    """The first and the last third of the steps that have episodes."""
    files = episode_files(run) if run.is_mario else []
    if any(file.stage == "dapo" for file in files):  # Early is then where DAPO began, and not before SFT.
        files = [file for file in files if (file.stage, file.step) != ("sft", 0)]
    moments = list(dict.fromkeys(file.moment for file in files))
    count = min(max(len(moments) // 3, 1), _MAX_STEPS)
    chosen = {"early": set(moments[:-1][:count]), "late": set(moments[-count:])}
    return {period: [file for file in files if file.moment in among] for period, among in chosen.items() if among}


def _spans(periods: dict[str, list[EpisodeFile]]) -> str:
    return " ".join(
        f"{period.title()} is {' to '.join(dict.fromkeys([files[0].moment, files[-1].moment]))}."
        for period, files in periods.items()
    )
