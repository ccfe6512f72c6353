"""Putting the page together. Every stored string reaches it through the template, which escapes it."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from policy.errors import InputError
from rl.report.charts import chart_style
from rl.report.curves import look
from rl.report.deaths import deaths
from rl.report.metric_charts import metric_sections
from rl.report.replays import replays
from rl.report.stored_run import StoredRun, read_runs
from rl.report.summary import figure, notes, recipe_differences, summary_table
from rl.report.timing import duration, time_parts
from rl.report.transcripts import transcripts

MAX_CHARACTERS = 3000
"""Of any one stored string."""
# Controls, marks that reorder the text around them, and lone surrogates, which UTF-8 cannot hold.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def write_report(run_dirs: Sequence[Path], out: Path) -> None:
    runs, out = read_runs(run_dirs), Path(os.path.expanduser(out))
    target = Path(os.path.realpath(out))
    if target.suffix != ".html" and any(target.is_relative_to(run.path.resolve()) for run in runs):
        raise InputError(f"{out} is within a run, and could replace one of its files: give --out a .html file")
    page = _render(runs)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_text(page, encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write {out} ({error.strerror}): give --out a file that you may write") from None


def _render(runs: Sequence[StoredRun]) -> str:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        finalize=_shown,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"figure": figure, "duration": duration}
    with chart_style():
        return templates.get_template("page.html").render(
            names=[run.name for run in runs],
            looks=[look(index) for index in range(len(runs))],
            summary=summary_table(runs),
            notes=[(index, note) for index, run in enumerate(runs) for note in notes(run)],
            differences=recipe_differences(runs),
            sections=metric_sections(runs),
            times=[(index, parts) for index, run in enumerate(runs) if (parts := time_parts(run))],
            deaths=deaths(runs),
            replays=replays(runs),
            transcripts=transcripts(runs),
        )


def _shown(value: Any) -> Any:
    """Of every value that the template prints, before it is escaped."""
    if isinstance(value, Markup):
        return value
    text, half = str(value), MAX_CHARACTERS // 2
    if len(text) > MAX_CHARACTERS:
        text = f"{text[:half]}\n[{len(text) - MAX_CHARACTERS:,} characters left out]\n{text[-half:]}"
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)
