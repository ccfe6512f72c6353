"""Mario's part of a report: where episodes end, on each level, early and late in training."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from nibble.envs.reporting import EnvChart, EnvReport, Outcome, Period

if TYPE_CHECKING:  # Training reads the label, and should not wait for matplotlib.
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Endings:
    """Of one period's episodes on one level."""

    period: Period
    dead: list[float]
    """The distance of each."""
    stopped: list[float]
    """Stuck, out of turns or tokens, or past the stretch."""
    flags: list[float]

    @property
    def count(self) -> int:
        return len(self.dead) + len(self.stopped) + len(self.flags)


def endings_by_level(periods: Sequence[Period]) -> dict[str, list[Endings]]:
    levels: dict[str, dict[int, Endings]] = {}
    for index, period in enumerate(periods):
        only_level = str(period.args.get("level") or "1-1")  # For episodes that were stored without labels.
        for outcome in (outcome for outcome in period.outcomes if "distance" in outcome.info):
            level = levels.setdefault(outcome.labels.get("level", only_level), {})
            _add(outcome, level.setdefault(index, Endings(period, [], [], [])))
    return {level: list(levels[level].values()) for level in sorted(levels)}


def draw_endings(endings: Sequence[Endings], figure: "Figure") -> None:
    """A panel for each period. Within a stretch of the level, the runs' bars stand side by side."""
    runs = sorted({one.period.run for one in endings})
    names = [name for name in ("early", "late") if any(one.period.name == name for one in endings)]
    furthest = max(1, *(x for one in endings for x in (*one.dead, *one.stopped, *one.flags)))
    width = furthest / max(10, 60 // (len(runs) + 1))
    column = figure.subplots(len(names), sharex=True, sharey=True, squeeze=False)[:, 0]
    for axes, name in zip(column, names, strict=True):
        for one in (one for one in endings if one.period.name == name):
            _draw_bars(axes, one, width, runs.index(one.period.run), len(runs))
        axes.text(0.01, 0.98, name, transform=axes.transAxes, va="top", weight="bold", color="#555555")
    tallest = max((bar.get_y() + bar.get_height() for axes in column for bar in axes.patches), default=1)
    column[-1].set(xlim=(0, furthest + width), ylim=(0, 1.3 * tallest), xlabel="furthest x, in pixels")
    column[-1].locator_params("x", nbins=7, steps=[1, 2, 5, 10])
    column[-1].locator_params("y", nbins=4, steps=[1, 2, 5, 10])
    column[-1].yaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")


def _draw_bars(axes: "Axes", endings: Endings, width: float, place: int, places: int) -> None:
    dead, stopped = (Counter(x // width for x in distances) for distances in (endings.dead, endings.stopped))
    colour, thickness = endings.period.colour, 0.85 * width / places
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


def _add(outcome: Outcome, endings: Endings) -> None:
    ending = outcome.labels.get("ending", "dead" if outcome.stop_reason == "terminated" else "stuck")
    if outcome.info.get("is_success") == 1:
        endings.flags.append(outcome.info["distance"])
    else:
        (endings.dead if ending == "dead" else endings.stopped).append(outcome.info["distance"])


def _charts(periods: Sequence[Period]) -> Iterator[EnvChart]:
    for level, endings in endings_by_level(periods).items():
        rows = [(one.period, _cells(one)) for one in endings]
        yield EnvChart(f"World {level}", partial(draw_endings, endings), ("episodes", "died", "stopped", "flag"), rows)


def _cells(one: Endings) -> list[str]:
    return [str(one.count), *(f"{len(distances) / one.count:.0%}" for distances in (one.dead, one.stopped, one.flags))]


REPORT = EnvReport(
    success_label="flag rate",
    heading="Where Mario dies",
    description="The share of episodes that got this far and no further, among the evaluations and each step's first "
    "group. Filled bars are deaths. Hollow ones stopped: stuck, out of turns or tokens, or past their stretch.",
    charts=_charts,
)
