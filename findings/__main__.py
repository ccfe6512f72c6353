"""Train every recipe for three seeds, plot the curves, and print the figures."""

from pathlib import Path

import typer

from findings.figures import table
from findings.plots import plot
from findings.runs import RECIPES, train_all
from rl.report.stored_run import read_runs

SEEDS = (0, 1, 2)


def main(runs: Path = Path("runs/findings"), plots: Path = Path("docs/plots")) -> None:
    """`runs` is the folder of the runs, and `plots` gets the pictures."""
    for folder in (runs, plots):
        folder.mkdir(parents=True, exist_ok=True)
    train_all(runs, SEEDS)
    of = {name: read_runs([runs / f"{name}-{seed}" for seed in SEEDS]) for name in RECIPES}
    plot(plots / "learning.png", {"mario-tiny": of["nvfp4"]}, [("dapo", "env/is_success")])
    plot(
        plots / "precision.png",
        {"unquantized": of["unquantized"], "NVFP4": of["nvfp4"], "NF4": of["nf4"]},
        [("sft", "train/loss"), ("dapo", "rollout/raw_reward")],
    )
    plot(
        plots / "entropy.png",
        {
            "DAPO": of["nvfp4"],
            "DAPO, entropy 0.1": of["dapo-entropy"],
            "GRPO": of["grpo"],
            "GRPO, entropy 0.1": of["grpo-entropy"],
        },
        [("dapo", "rollout/raw_reward"), ("dapo", "rollout/log_probs")],
    )
    plot(
        plots / "stale-master.png",
        {"masters re-synced": of["nvfp4"], "masters stale": of["stale-master"]},
        [("dapo", "rollout/raw_reward"), ("dapo", "adapter/experts/b_norm"), ("dapo", "adapter/experts/a_norm")],
    )
    print(table(of))


if __name__ == "__main__":
    typer.run(main)
