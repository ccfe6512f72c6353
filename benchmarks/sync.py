"""A sync from the trainer's actor to the engine's, with its proof, against writing the same bytes
to a file and reading them back. The file is not flushed, so it need never reach a disk.
"""

import math
import os
import tempfile
from contextlib import ExitStack
from itertools import count
from pathlib import Path

import torch

from nibble.policy.base.checkpoint import Base
from nibble.policy.base.prepare import prepare_base
from nibble.policy.lora.adapter import Adapter
from nibble.rl.cluster.startup import start_actors
from nibble.rl.recipe.job import training_job
from nibble.rl.recipe.schema import Recipe

from support import lottery, small_glm
from support.contest import OURS, Scores, announce, take_turns
from support.resident import reset_peak, resident_bytes

# An adapter grows as a large model's does, by its experts.
SHAPE = {"num_hidden_layers": 9, "n_routed_experts": 256}
RANKS, ROUNDS = (24, 216), 5
MOST_DRIVER_GROWTH = 10e6


def measure(scores: Scores, base: Path, folder: Path, rank: int) -> None:
    env = {"id": f"{lottery.__file__}:Lottery"}
    model = {"base": str(base), "lora": {"rank": rank}}
    recipe = Recipe.model_validate({"run_dir": str(folder), "model": model, "env": env, "dapo": {}})
    job = training_job(recipe)
    shapes = Adapter.of(Base(prepare_base(job.model)), job.model, torch.bfloat16, "meta").shapes
    content = os.urandom(size := 2 * sum(map(math.prod, shapes.values())))
    with ExitStack() as stack:
        trainer, rollouts, _ = start_actors(stack, job, folder)
        assert rollouts
        versions, path, growth = count(), folder / "bytes", [0]

        def sync() -> None:
            before = reset_peak()
            rollouts.publish(trainer, f"version-{next(versions)}")
            growth.append(resident_bytes("VmHWM") - before)

        def write_and_read() -> None:
            path.write_bytes(content)
            path.read_bytes()

        def prepare() -> None:
            path.unlink(missing_ok=True)
            trainer.load_canary(job.model.lora.targets[: 1 + len(growth) % 2])  # Each version differs from the last.

        seconds = take_turns({OURS: sync, "a write and a read": write_and_read}, ROUNDS, prepare=prepare)
    scores.costs(f"{size / 1e6:,.0f} MB", seconds, "a write", 3)
    scores.judge(f"  the driver's peak grew by {max(growth) / 1e6:.1f} MB", max(growth) <= MOST_DRIVER_GROWTH)


def main() -> None:
    announce("Syncing an adapter")
    scores = Scores()
    with tempfile.TemporaryDirectory() as scratch:
        base = small_glm.write_base(Path(scratch), **SHAPE)
        for rank in RANKS:
            measure(scores, base, Path(scratch), rank)
    scores.finish()


if __name__ == "__main__":
    main()
