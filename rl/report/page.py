"""Putting the page together. Every stored string reaches it through the template, which escapes it, or as JSON."""

import base64
import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from nibble.core.errors import InputError
from nibble.rl.report.browser.choice import browser
from nibble.rl.report.charts import chart_style
from nibble.rl.report.curves import look
from nibble.rl.report.env_charts import env_sections
from nibble.rl.report.metric_charts import metric_sections
from nibble.rl.report.replays import replays
from nibble.rl.report.stored_run import StoredRun, read_runs
from nibble.rl.report.summary import figure, notes, recipe_differences, summary_table
from nibble.rl.report.text import printable
from nibble.rl.report.timing import duration, time_parts

_FOLDER = Path(__file__).parent


def write_report(run_dirs: Sequence[Path], out: Path, steps: range | None = None) -> None:
    """`steps` are the DAPO steps whose episodes can be browsed. None is all."""
    runs, out = read_runs(run_dirs), Path(os.path.expanduser(out))
    target = Path(os.path.realpath(out))
    if target.suffix != ".html" and any(target.is_relative_to(run.path.resolve()) for run in runs):
        raise InputError(f"{out} is within a run, and could replace one of its files: give --out a .html file")
    page = _render(runs, steps)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_text(page, encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write {out} ({error.strerror}): give --out a file that you may write") from None


def _render(runs: Sequence[StoredRun], steps: range | None) -> str:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_FOLDER),
        autoescape=True,
        finalize=_shown,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"figure": figure, "duration": duration}
    script = (_FOLDER / "browser/script.js").read_text(encoding="utf-8")
    with chart_style():
        return templates.get_template("page.html").render(
            names=[run.name for run in runs],
            looks=[look(index) for index in range(len(runs))],
            summary=summary_table(runs),
            notes=[(index, note) for index, run in enumerate(runs) for note in notes(run)],
            differences=recipe_differences(runs),
            sections=metric_sections(runs),
            times=[(index, parts) for index, run in enumerate(runs) if (parts := time_parts(run))],
            env_sections=list(env_sections(runs)),
            replays=replays(runs),
            browser=browser(runs, steps),
            steps=steps,
            script=Markup(script),
            script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        )


def _shown(value: Any) -> Any:
    """Of every value that the template prints, before it is escaped."""
    return value if isinstance(value, Markup) else printable(str(value))
