"""The charts that the runs' environments bring, of episodes early and late in training."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from markupsafe import Markup

from nibble.envs.reporting import EnvChart, EnvReport, Outcome, Period
from nibble.rl.report.charts import inline_svg, new_figure
from nibble.rl.report.curves import is_drawable, look, tidy
from nibble.rl.report.stored_episodes import EpisodeFile, episode_files
from nibble.rl.report.stored_run import StoredRun

_MAX_STEPS = 40  # Of a period. A step's episodes can be megabytes.


@dataclass(frozen=True)
class EnvSection:
    report: EnvReport
    spans: list[tuple[int, str]]
    """For each run, which steps are early and late."""
    charts: list[tuple[EnvChart, Markup]]


def env_sections(runs: Sequence[StoredRun]) -> Iterator[EnvSection]:
    """One for each environment that has something to draw."""
    reports = [run.env_report for run in runs]
    for report in (report for index, report in enumerate(reports) if report not in reports[:index]):
        if report.charts is None:
            continue
        own = {index: run for index, run in enumerate(runs) if reports[index] == report}
        periods = [period for index, run in own.items() for period in periods_of(run, index)]
        if charts := [(chart, _drawn(chart)) for chart in report.charts(periods)]:
            yield EnvSection(report, [(index, spans) for index, run in own.items() if (spans := _spans(run))], charts)


def periods_of(run: StoredRun, index: int) -> Iterator[Period]:
    for name, files in _files(run).items():
        outcomes = [
            Outcome({key: x for key, x in episode.info.items() if is_drawable(x)}, episode.labels, episode.stop_reason)
            for file in files
            for episode in file.read()
            if episode.in_sample
        ]
        args = run.setting("env.args")
        yield Period(index, look(index).colour, name, args if isinstance(args, dict) else {}, outcomes)


def _drawn(chart: EnvChart) -> Markup:
    chart.draw(figure := new_figure())
    for axes in figure.axes:
        tidy(axes)
    return inline_svg(figure)


def _files(run: StoredRun) -> dict[str, list[EpisodeFile]]:
    """The first and the last third of the steps that have episodes."""
    files = episode_files(run)
    if any(file.stage == "dapo" for file in files):  # Early is then where DAPO began, and not before SFT.
        files = [file for file in files if (file.stage, file.step) != ("sft", 0)]
    moments = list(dict.fromkeys(file.moment for file in files))
    count = min(max(len(moments) // 3, 1), _MAX_STEPS)
    chosen = {"early": set(moments[:-1][:count]), "late": set(moments[-count:])}
    return {period: [file for file in files if file.moment in among] for period, among in chosen.items() if among}


def _spans(run: StoredRun) -> str:
    return " ".join(
        f"{period.title()} is {' to '.join(dict.fromkeys([files[0].moment, files[-1].moment]))}."
        for period, files in _files(run).items()
    )
