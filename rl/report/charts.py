"""A figure as part of the page. No stored string enters one: names and titles are HTML, which the template escapes."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import matplotlib.style
from markupsafe import Markup
from matplotlib.figure import Figure

_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "nibble",  # The same runs then give the same page.
    "font.size": 9.5,
    "axes.labelcolor": "#555555",
    "xtick.labelcolor": "#555555",
    "ytick.labelcolor": "#555555",
    "path.simplify": False,
}
# HTML needs no namespaces, and the groups' ids would repeat from one figure to the next.
_NEEDLESS = re.compile(r' xmlns(:xlink)?="[^"]*"|(?<=<g) id="[^"]*"')


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    svg: Markup


@contextmanager
def chart_style() -> Iterator[None]:
    """In place of the user's matplotlibrc, which may ask for LaTeX or a dark background."""
    with matplotlib.style.context(["default", _STYLE]):
        yield


def new_figure() -> Figure:
    """As wide as a phone, so that its text is readable there. Fixed margins are faster than a layout engine."""
    figure = Figure(figsize=(4.2, 2.7))
    figure.subplots_adjust(left=0.135, right=0.965, bottom=0.15, top=0.955, wspace=0.1, hspace=0.18)
    return figure


def inline_svg(figure: Figure) -> Markup:
    file = io.StringIO()
    figure.savefig(file, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    text = file.getvalue()
    return Markup(re.sub(r"\s+", " ", _NEEDLESS.sub("", text[text.index("<svg") :])))
