"""The plots: a panel for each recipe or metric, and a curve for each seed."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from nibble.rl.recipe.schema import Stage
from nibble.rl.report.charts import chart_style
from nibble.rl.report.curves import Curve, draw_curves, look
from nibble.rl.report.stored_run import StoredRun

_LABELS = {
    "train/loss": "SFT loss",
    "rollout/raw_reward": "reward",
    "rollout/log_probs": "log-probability",
    "env/is_success": "flag rate",
    "adapter/experts/b_norm": "routed experts' B norm",
    "adapter/experts/a_norm": "routed experts' A norm",
}


def plot(path: Path, columns: Mapping[str, Sequence[StoredRun]], rows: Sequence[tuple[Stage, str]]) -> None:
    """`columns` gives each title its runs. A row's panels share their scales."""
    with chart_style():
        figure = Figure(figsize=(1.6 + 2.4 * len(columns), 0.4 + 2 * len(rows)), layout="constrained")
        grid = figure.subplots(len(rows), len(columns), sharex="row", sharey="row", squeeze=False)
        for panels, (stage, metric) in zip(grid, rows, strict=True):
            for axes, runs in zip(panels, columns.values(), strict=True):
                curves = [
                    Curve(run.points(stage, metric), look(index), f"seed {run.setting('seed')}")
                    for index, run in enumerate(runs)
                ]
                draw_curves(axes, curves)
                axes.set(xlabel=f"{stage.upper()} step", yscale="log" if metric == "train/loss" else "linear")
            panels[0].set_ylabel(_LABELS[metric])
        for axes, title in zip(grid[0], columns, strict=True):
            axes.set_title(title, fontsize=10)
        figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside right upper", frameon=False)
        figure.savefig(path, dpi=110)
