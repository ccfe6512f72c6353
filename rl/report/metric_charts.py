"""Which metrics are drawn, and on what scale."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator, PercentFormatter, StrMethodFormatter

from nibble.envs.reporting import EnvReport
from nibble.rl.recipe.schema import STAGES, Stage
from nibble.rl.report.charts import Chart, inline_svg, new_figure
from nibble.rl.report.curves import Curve, draw_curves, is_drawable, look
from nibble.rl.report.stored_run import Points, StoredRun

_KINDS = {
    "attention": "Attention",
    "mlp": "Dense MLPs",
    "shared_experts": "Shared experts",
    "experts": "Routed experts",
}
_WIDE_RANGE = 20
_OF_A_SET = r"pass@\d+|[^/]+/(?:reward|reward/.+|is_success|pass@\d+)"
_SHARE = re.compile(r"(is_success|pass@\d+)$")


@dataclass(frozen=True)
class Plot:
    title: str
    metric: str | None
    dashed: str | None = None
    scale: Literal["plain", "share", "log"] = "plain"
    stages: tuple[Stage, ...] = STAGES


def success_name(runs: Sequence[StoredRun]) -> str:
    labels = {run.env_report.success_label for run in runs}
    label = labels.pop() if len(labels) == 1 else EnvReport.success_label
    return label[:1].upper() + label[1:]


def plots(runs: Sequence[StoredRun]) -> dict[str, list[Plot]]:
    """By the heading of their section."""
    norms = {"adapter": "Whole adapter"} | {f"adapter/{kind}": title for kind, title in _KINDS.items()}
    return {
        "Learning": [
            Plot("SFT loss", "train/loss", "val/loss", "log", ("sft",)),
            Plot("Divergence from the teacher", "train/teacher_kl"),
            Plot("Reward", "rollout/raw_reward", "eval/reward"),
            Plot(success_name(runs), "env/is_success", "eval/is_success", "share"),
        ],
        "Parts of the reward": [
            Plot(name, f"env/reward/{name}", f"eval/reward/{name}") for name in _named(runs, "(?:env|eval)/reward/(.+)")
        ],
        "Evaluation": [
            Plot(name.replace("/", ": ", 1), None, f"eval/{name}", "share" if _SHARE.search(name) else "plain")
            for name in _named(runs, rf"eval/(?!reward/)({_OF_A_SET})")
        ],
        "Health": [
            Plot("Log-probability", "rollout/log_probs"),
            Plot("Entropy", "train/entropy"),
            Plot("KL from the reference", "train/kl"),
            Plot("Constant groups", "rollout/constant_groups", "rollout/identical_groups", "share"),
            Plot("Gap between trainer and engine", "train/train_rollout_logprob_abs_diff", scale="log"),
            Plot("Branches in an episode", "rollout/branches"),
            Plot("Tool calls in an episode", "rollout/tool_calls"),
            Plot("Replies with a malformed call", "rollout/malformed_ratio", scale="share"),
        ],
        "Adapter norms": [Plot(title, f"{prefix}/b_norm", f"{prefix}/a_norm") for prefix, title in norms.items()],
    }


def _named(runs: Sequence[StoredRun], pattern: str) -> list[str]:
    """The pattern's group, in each metric that matches it."""
    metrics = dict.fromkeys(metric for run in runs for row in run.rows for metric in row)
    return list(dict.fromkeys(found[1] for metric in metrics if (found := re.fullmatch(pattern, metric))))


def metric_sections(runs: Sequence[StoredRun]) -> dict[str, list[Chart]]:
    sections: dict[str, list[Chart]] = {}
    for heading, section in plots(runs).items():
        for plot in section:
            if figure := draw_plot(plot, runs):
                sections.setdefault(heading, []).append(Chart(plot.title, _caption(plot, runs), inline_svg(figure)))
    return sections


def draw_plot(plot: Plot, runs: Sequence[StoredRun]) -> Figure | None:
    """A panel for each stage that has data, as SFT's hundreds of steps would crowd out DAPO's tens."""
    panels = {stage: curves for stage in plot.stages if (curves := _curves(plot, runs, stage))}
    if "dapo" in panels and not any(_needs_sft_panel(plot, run) for run in runs):
        panels.pop("sft", None)
    if not panels:
        return None
    figure = new_figure()
    (row,) = figure.subplots(1, len(panels), sharey=True, squeeze=False, width_ratios=[1, 2][: len(panels)])
    for axes, (stage, curves) in zip(row, panels.items(), strict=True):
        draw_curves(axes, curves)
        axes.set_xlabel(f"{stage.upper()} step")
    values = [value for curves in panels.values() for curve in curves for _, value in curve.points]
    _set_scale(row[0], plot, [value for value in values if is_drawable(value)])
    return figure


def _needs_sft_panel(plot: Plot, run: StoredRun) -> bool:
    """Not for just the evaluation that ends SFT, which is also DAPO's step 0."""
    repeated = sum(step == 0 for step, _ in _points(run, "dapo", plot.dashed))
    return len(_points(run, "sft", plot.metric) + _points(run, "sft", plot.dashed)) > repeated


def _points(run: StoredRun, stage: Stage, metric: str | None) -> Points:
    if metric and metric.startswith("eval/"):
        return run.evaluations(stage, metric.removeprefix("eval/"))
    return run.points(stage, metric) if metric else []


def _curves(plot: Plot, runs: Sequence[StoredRun], stage: Stage) -> list[Curve]:
    return [
        Curve(points, look(index), is_dashed=metric == plot.dashed)
        for index, run in enumerate(runs)
        for metric in (plot.metric, plot.dashed)
        if (points := _points(run, stage, metric))
    ]


def _caption(plot: Plot, runs: Sequence[StoredRun]) -> str:
    return "\n".join(
        f"{line}: {metric}"
        for line, metric in (("solid", plot.metric), ("dashed", plot.dashed))
        if any(_points(run, stage, metric) for run in runs for stage in plot.stages)
    )


def _set_scale(axes: Axes, plot: Plot, values: Sequence[float]) -> None:
    low, high = min(values, default=0), max(values, default=0)
    if plot.scale == "share" and low >= 0 and high <= 1:
        axes.set_ylim(-0.04, 1.04)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        return
    if plot.scale == "log" and low > 0 and high > _WIDE_RANGE * low:
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 3) if high < 1000 * low else (1,), numticks=8))
        axes.yaxis.set_minor_locator(NullLocator())
    else:
        axes.yaxis.set_major_locator(MaxNLocator(7, steps=[1, 2, 5, 10]))
        if plot.scale == "log" and low >= 0:
            axes.set_ylim(0, 1.1 * high or 1)  # Or rounding noise would fill the chart, and look like a jump.
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
