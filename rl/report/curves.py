"""Drawing metrics against steps, on any matplotlib axes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

MAX_POINTS = 600
_MAX_MARKERS = 25
_LARGEST = 1e150  # matplotlib's arithmetic on an axis overflows well before a float does.

# Okabe and Ito's colours, which stay apart in colour blindness, without the yellow that fades on white.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_SHAPES = (("o", "●"), ("s", "■"), ("^", "▲"), ("D", "◆"), ("v", "▼"))


@dataclass(frozen=True)
class Look:
    colour: str
    marker: str
    glyph: str
    """The marker as a character."""


def look(index: int) -> Look:
    """With 7 colours and 5 shapes, the first 35 all differ."""
    return Look(_COLOURS[index % len(_COLOURS)], *_SHAPES[index % len(_SHAPES)])


@dataclass(frozen=True)
class Curve:
    points: Sequence[tuple[int, float]]
    """Steps and values."""
    look: Look
    label: str = ""
    """For `axes.legend()`."""
    is_dashed: bool = False
    """A run's second curve, such as its evaluations."""


def draw_curves(axes: Axes, curves: Sequence[Curve]) -> None:
    """Nothing is smoothed. A value that is not finite leaves a gap, and a cross on the top edge."""
    has_several_looks = len({curve.look for curve in curves}) > 1
    for curve in (curve for curve in curves if curve.points):
        points, is_dense = thinned(curve.points), len(curve.points) > 100
        steps, values = [step for step, _ in points], [value if is_drawable(value) else math.nan for _, value in points]
        is_faint = curve.is_dashed or (is_dense and has_several_looks)  # Or the last would hide the others.
        axes.plot(
            steps,
            values,
            label=curve.label,
            color=(curve.look.colour, 0.6) if is_faint else curve.look.colour,
            linewidth=1.1 if curve.is_dashed or is_dense else 1.6,
            linestyle="--" if curve.is_dashed else "-",
            marker=curve.look.marker,
            markersize=5.5 if curve.is_dashed else 3.5,
            markeredgecolor=curve.look.colour,
            markerfacecolor="white" if curve.is_dashed else curve.look.colour,
            markevery=_marked(steps, values, is_wanted=curve.is_dashed or has_several_looks),
            zorder=3 if curve.is_dashed else 2,
        )
        if lost := [step for step, value in points if not is_drawable(value)]:
            edge = axes.get_xaxis_transform()
            axes.plot(lost, [1] * len(lost), "x", color=curve.look.colour, transform=edge, clip_on=False)
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    tidy(axes)


def tidy(axes: Axes) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color("#999999")
    axes.tick_params(length=0)
    axes.grid(axis="y", color="#e6e6e6")
    axes.set_axisbelow(True)


def is_drawable(value: float) -> bool:
    return abs(value) < _LARGEST


def thinned(points: Sequence[tuple[int, float]]) -> list[tuple[int, float]]:
    """Both ends, and of each stretch its lowest, its highest and one that is not finite: a mean would hide a spike."""
    if len(points) <= MAX_POINTS:
        return list(points)
    kept = {0, len(points) - 1}
    width = math.ceil(len(points) / ((MAX_POINTS - 2) // 3))
    for start in range(0, len(points), width):
        stretch = range(start, min(start + width, len(points)))
        by_value = sorted((i for i in stretch if is_drawable(points[i][1])), key=lambda i: points[i][1])
        kept.update(by_value[:1], by_value[-1:], [i for i in stretch if not is_drawable(points[i][1])][:1])
    return [points[i] for i in sorted(kept)]


def _marked(steps: Sequence[int], values: Sequence[float], is_wanted: bool) -> list[int]:
    """Each of a few points far apart, and a handful of others. One with no neighbour has no line, and needs one."""
    is_drawn = [False, *(not math.isnan(value) for value in values), False]
    is_sparse = len(steps) <= min(_MAX_MARKERS, steps[-1] - steps[0])
    stride = 1 if is_sparse else math.ceil(len(steps) / 5)
    drawn = [i for i in range(len(values)) if is_drawn[i + 1]]
    return [i for i in drawn if (is_wanted and i % stride == 0) or not (is_drawn[i] or is_drawn[i + 2])]
