"""A toy run whose steps take a fraction of a second, and comparing what runs leave."""

from tests.support.builders import nibble_command
from tests.support.commands import read_metrics
from tests.support.paid_env import PAID

TOY = ["sft={steps: 30, lr: 5.0e-4, teacher_episodes: 6}", "dapo={steps: 14, lr: 2.0e-4, groups: 2, group_size: 8}"]
TOY += [f"env.id={PAID}", "eval.episodes=8"]
"""Overrides of mario-tiny. SFT leaves the replies varied, so every DAPO step has a gradient."""


def train_here(run_dir, *overrides, status=0):
    """`nibble train mario-tiny` in this process. The test needs the fixture `task`, which keeps it off Ray."""
    keys = f"run_dir={run_dir}", "wandb.mode=disabled", *overrides
    return nibble_command("train", "mario-tiny", *keys, status=status)


def outcome(run_dir, ignoring=("perf/",)):
    """The metrics, and the adapter's bytes."""
    rows = [
        {name: value for name, value in row.items() if not name.startswith(ignoring)} for row in read_metrics(run_dir)
    ]
    return rows, (run_dir / "adapter" / "adapter.safetensors").read_bytes()
