"""Whether memory stays flat over 500 DAPO steps: in the driver, in each actor and in Ray's object store."""

import os
import sys
import tempfile
import threading
import time
from pathlib import Path
from statistics import median
from typing import Any

import gymnasium
import psutil

STEPS, WINDOW = 500, 50
MOST_GROWTH = 1.02


class Lottery(gymnasium.Env[str, str]):
    """Its reward cannot be learnt, so every step has groups to train on."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[str, dict[str, Any]]:
        self._seed, self._turn = seed, 0
        return f"{seed} >", {}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        self._turn += 1
        return f"{self._seed} {self._turn} >", hash((self._seed, action)) % 100 / 100, self._turn == 2, False, {}


def measure() -> dict[str, int]:
    """Bytes. A process's are those that it shares with no other, so without the object store."""
    import ray
    from ray._private.internal_api import get_memory_info_reply, get_state_from_address

    actors = [child for child in psutil.Process().children(recursive=True) if child.name().startswith("ray::Host")]
    store = get_memory_info_reply(get_state_from_address(ray.get_runtime_context().gcs_address)).store_stats
    sizes = {f"actor {actor.pid}": actor.memory_full_info().uss for actor in actors}
    return {"driver": psutil.Process().memory_full_info().uss, **sizes, "object store": store.object_store_bytes_used}


def watch(metrics: Path, samples: dict[int, dict[str, int]]) -> None:
    while (step := metrics.read_text().count("\n") if metrics.exists() else 0) <= STEPS:
        if step > WINDOW:
            samples[step] = measure()
        time.sleep(1)


def main() -> int:
    import nibble

    os.environ["WANDB_MODE"] = "offline"
    samples: dict[int, dict[str, int]] = {}
    with tempfile.TemporaryDirectory() as folder:
        threading.Thread(target=watch, args=(Path(folder, "metrics.jsonl"), samples), daemon=True).start()
        dapo = f"dapo={{steps: {STEPS + 20}, lr: 1.0e-4, groups: 2, group_size: 8, minibatches: 1}}"
        # The last steps keep the cluster up until the last measurement is done.
        nibble.train(
            "mario-tiny", f"run_dir={folder}", f"env.id={__file__}:Lottery", "sft=null", dapo, "eval.episodes=0"
        )
    early = [sample for step, sample in samples.items() if step <= 2 * WINDOW]
    late = [sample for step, sample in samples.items() if step > STEPS - WINDOW]
    print(f"{'MB':16}{f'steps {WINDOW}-{2 * WINDOW}':>16}{f'steps {STEPS - WINDOW}-{STEPS}':>16}")
    is_flat = True
    for name in early[0]:
        # The store holds one adapter, or two during a sync, so its least is what stays.
        before, after = (
            (min if name == "object store" else median)(one[name] for one in part) for part in (early, late)
        )
        is_flat &= (holds := after <= MOST_GROWTH * before)
        print(f"{name:16}{before / 1e6:16.2f}{after / 1e6:16.2f}{'' if holds else '  MISSED'}")
    return 0 if is_flat else 1


if __name__ == "__main__":
    sys.exit(main())
