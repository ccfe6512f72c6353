"""Whether time and memory grow faster than the work, at ten times the episodes a step, the SFT rows and the experts.

Each figure is from a whole `nibble train` in a fresh process. Its memory is the sum of the peaks of the driver and the
actors, less what they would hold with only their libraries imported.
"""

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import psutil

import sft
from support import lottery, small_glm
from support.contest import Scores, announce, in_new_process
from support.resident import reset_peak, resident_bytes

STEPS, SIZES = 4, (1, 4, 10)  # Fixed costs could hide faster growth from the first to the last.
NOISE = 1.15


def idle_bytes(module: str) -> int:
    """Of a process that has only imported it."""
    script = f"import ray, resident, {module}; print(resident.resident_bytes('VmRSS'))"
    return int(subprocess.check_output([sys.executable, "-W", "ignore", "-c", script], cwd=Path(__file__).parent))


def run(folder: Path, recipe: dict[str, Any], idle: list[int]) -> tuple[float, float]:
    """A step's seconds, and the MB. `idle` has the trainer's and the engine's."""
    before, step = reset_peak(), small_glm.paced_run(folder, **recipe)
    for _ in range(STEPS):
        step()
    actors = [child for child in psutil.Process().children(recursive=True) if child.name().startswith("ray::Host")]
    assert len(actors) == 1 + ("dapo" in recipe), actors
    peak = sum(resident_bytes("VmHWM", process.pid) for process in (psutil.Process(), *actors))
    peak -= before + sum(idle[: len(actors)])
    step()
    return statistics.median(row["perf/step_time"] for row in small_glm.metrics_of(folder)[1:]), peak / 1e6


def dapo_recipe(base: Path, groups: int) -> dict[str, Any]:
    return dict(
        model={"base": str(base)},
        env={"id": f"{lottery.__file__}:Lottery", "args": {"words": 32, "turns": 2}},
        dapo={"steps": STEPS, "groups": groups, "group_size": 16, "minibatches": 1},
        rollout={"max_tokens": 4},
    )


def sft_recipe(base: Path, folder: Path, rows: int) -> dict[str, Any]:
    """The file and the batch grow together."""
    data = sft.write_rows(folder / f"{rows}.jsonl", sft.make_samples(STEPS * rows))
    return dict(model={"base": str(base)}, sft={"data": data, "steps": STEPS, "batch_size": rows})


def main() -> None:
    announce("Ten times the work, on a GLM of 11M parameters")
    scores, idle = Scores(), [idle_bytes("nibble.trainer.trainer"), idle_bytes("nibble.rollout.engines.embedded")]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        bases = [small_glm.write_base(folder / f"base-{size}", n_routed_experts=32 * size) for size in SIZES]
        cases = {
            "32 episodes a step": [dapo_recipe(bases[0], 2 * size) for size in SIZES],
            "16 SFT rows a step": [sft_recipe(bases[0], folder, 16 * size) for size in SIZES],
            "32 experts a layer": [dapo_recipe(base, 2) for base in bases],
        }
        for case, recipes in cases.items():
            figures = [in_new_process(run, folder / f"{case} {i}", recipe, idle) for i, recipe in enumerate(recipes)]
            for unit, (small, middle, large) in zip(("s", "MB"), zip(*figures, strict=True), strict=True):
                line = f"{case}, times {SIZES}: {small:.4g}, {middle:.4g} and {large:.4g} {unit}, {large / small:.1f}x"
                scores.judge(line, large / small <= SIZES[2] and large / middle <= NOISE * SIZES[2] / SIZES[1])
    scores.finish()


if __name__ == "__main__":
    main()
