"""Training every recipe for every seed. A run that has finished is not repeated, and one that was cut short goes on."""

import itertools
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from nibble.trainer.settings import LOSSES

_HERE = Path(__file__).resolve().parent
RECIPES = ("nvfp4", "unquantized", "nf4", "stale-master", "dapo-entropy", "grpo", "grpo-entropy")
VARIANTS = {f"loss-{loss}": ("loss", f"dapo.loss={loss}") for loss in LOSSES}
VARIANTS["discount"] = ("loss", "dapo.discount=0.9")
"""Runs that differ by one key: the recipe of each, and its override."""
_AT_ONCE = 2  # A run takes about a core and a half, and 3 GB.


def train_all(folder: Path, seeds: Sequence[int]) -> None:
    in_waves(train, folder, [RECIPES[:2], (*RECIPES[2:], *VARIANTS)], seeds)  # Some begin with the SFT of `nvfp4`.


def in_waves(
    train_one: Callable[[Path, str, int], None], folder: Path, waves: Sequence[Sequence[str]], seeds: Sequence[int]
) -> None:
    """A wave of names starts when the one before has ended, so its runs can begin with what those wrote."""
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        for names in waves:
            list(pool.map(lambda run: train_one(folder, *run), itertools.product(names, seeds)))


def train(folder: Path, name: str, seed: int, *overrides: str) -> None:
    program = "benchmarks.findings.stale_master" if name == "stale-master" else "nibble"
    recipe, *own = VARIANTS.get(name, (name,))
    launch(folder, name, seed, str(_HERE / "recipes" / f"{recipe}.yaml"), [*own, *overrides], program)


def launch(folder: Path, name: str, seed: int, recipe: str, overrides: Sequence[str], program: str = "nibble") -> None:
    command = [sys.executable, "-m", program, "train", recipe, f"seed={seed}", f"run_dir={name}-{seed}"]
    # Ray's actors import the fault from there too.
    variables = os.environ | {"PYTHONPATH": str(_HERE.parents[1]), "OMP_NUM_THREADS": "1"}
    with (log := folder / f"{name}-{seed}.log").open("a") as file:
        ended = subprocess.run([*command, *overrides], cwd=folder, env=variables, stdout=file, stderr=file)
    if ended.returncode:
        raise SystemExit(f"{name} with seed {seed} ended with status {ended.returncode}: see {log}")
    print(f"trained {name} with seed {seed}", file=sys.stderr)
