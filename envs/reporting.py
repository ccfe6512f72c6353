"""How an environment brings its own words and charts to the terminal and to `nibble report`.

An installed package names an `EnvReport` in its pyproject.toml, under the environment's id without the version:

    [project.entry-points."nibble.reports"]
    "acme/Maze" = "acme.report:REPORT"

That module is imported wherever a report is made, so it should not import what the environment needs to run.
"""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from nibble.core.errors import InputError
from nibble.envs.entry_points import entry_point_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_GROUP = "nibble.reports"


@dataclass(frozen=True)
class Outcome:
    """How one stored episode ended. A dropped episode has no `info`."""

    info: Mapping[str, float]
    """The finite numbers and flags of the last `info`."""
    labels: Mapping[str, str]
    """Its texts."""
    stop_reason: str


@dataclass(frozen=True)
class Period:
    """The stored episodes of the first or the last third of one run."""

    run: int
    """The run's place among those that the report compares."""
    colour: str
    """The run's colour in every chart."""
    name: str
    """`early` or `late`."""
    args: Mapping[str, Any]
    """The run's `env.args`, as stored."""
    outcomes: Sequence[Outcome]


@dataclass(frozen=True)
class EnvChart:
    """A figure, and optionally a table under it, with a row for each period."""

    title: str
    draw: Callable[["Figure"], None]
    """Adds axes to an empty matplotlib figure. Stored text belongs in the title or the table, which are escaped."""
    columns: Sequence[str] = ()
    rows: Sequence[tuple[Period, Sequence[str]]] = ()


@dataclass(frozen=True)
class EnvReport:
    """What an environment adds to the terminal and to the report."""

    success_label: str = "success rate"
    """What the mean of `is_success` is called."""
    heading: str = "The environment"
    """Of the report's section that holds `charts`."""
    description: str = ""
    charts: Callable[[Sequence[Period]], Iterable[EnvChart]] | None = None


@functools.cache
def report_of(env_id: str | None) -> EnvReport:
    """The id only chooses among installed reports. A file or a module that it names is never imported."""
    if (entry := entry_point_of(env_id or "", _GROUP)) is None:
        return EnvReport()
    try:
        report = entry.load()
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"cannot load {entry.value}, the report of {entry.name} ({error}): reinstall its package"
        ) from error
    if not isinstance(report, EnvReport):
        raise InputError(f"{entry.value} is not an EnvReport: correct its package's entry point in {_GROUP}")
    return report
