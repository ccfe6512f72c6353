"""Train every recipe for three seeds, plot the curves, and print the figures."""

from pathlib import Path

import typer

from nibble.rl.recipe.schema import Stage
from nibble.rl.report.stored_run import read_runs

from .figures import table
from .plots import plot
from .runs import RECIPES, VARIANTS, train_all

SEEDS = (0, 1, 2)
LOSS_ROWS: list[tuple[Stage, str]] = [("dapo", "rollout/raw_reward"), ("dapo", "rollout/log_probs")]


def main(runs: Path = Path("runs/findings"), plots: Path = Path("docs/plots")) -> None:
    """`runs` is the folder of the runs, and `plots` gets the pictures."""
    for folder in (runs, plots):
        folder.mkdir(parents=True, exist_ok=True)
    train_all(runs, SEEDS)
    of = {name: read_runs([runs / f"{name}-{seed}" for seed in SEEDS]) for name in (*RECIPES, *VARIANTS)}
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
    plot(plots / "losses.png", {name.removeprefix("loss-"): of[name] for name in VARIANTS}, LOSS_ROWS)
    print(table(of))


if __name__ == "__main__":
    typer.run(main)
