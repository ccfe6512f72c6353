"""Whether memory stays flat over 500 DAPO steps: in the driver, in each actor and in Ray's object store."""

import logging
import os
import re
import sys
import tempfile
import time

import psutil

from support import lottery

STEPS = range(100, 601, 100)  # The first hundred warm it up.
# Bytes a step. The driver keeps each line of the metrics, about 3 KB. An adapter that leaked would be 73 KB.
MOST_GROWTH = 20_000


def measure() -> dict[str, int]:
    """Bytes. A process's are those that it shares with no other, so without the object store."""
    import ray
    from ray._private.internal_api import get_memory_info_reply, get_state_from_address

    time.sleep(2.5)  # Ray frees objects once a second, and these steps take less.
    actors = [child for child in psutil.Process().children(recursive=True) if child.name().startswith("ray::Host")]
    assert len(actors) == 2, "a trainer rank and a rollout actor"
    store = get_memory_info_reply(get_state_from_address(ray.get_runtime_context().gcs_address)).store_stats
    sizes = {f"actor {actor.pid}": actor.memory_full_info().uss for actor in actors}
    return {"driver": psutil.Process().memory_full_info().uss, **sizes, "object store": store.object_store_bytes_used}


class Watcher(logging.Handler):
    """Measures between steps, as the log names them."""

    def __init__(self) -> None:
        super().__init__()
        self.samples: dict[int, dict[str, int]] = {}

    def emit(self, record: logging.LogRecord) -> None:
        if (match := re.match(r"dapo step (\d+)/", record.getMessage())) and int(match[1]) in STEPS:
            self.samples[int(match[1])] = measure()


def main() -> int:
    import nibble
    from nibble.core.progress import stderr

    os.environ["WANDB_MODE"] = "offline"
    stderr._force_terminal = False  # A terminal gets a bar in place of a line for each step.
    logging.getLogger("nibble").addHandler(watcher := Watcher())
    logging.getLogger("nibble").setLevel(logging.INFO)
    with tempfile.TemporaryDirectory() as folder:
        dapo = f"dapo={{steps: {STEPS[-1]}, lr: 1.0e-4, groups: 2, group_size: 8, minibatches: 1}}"
        env = f"env={{id: '{lottery.__file__}:Lottery', args: {{words: 1, turns: 2}}}}"
        nibble.train("mario-tiny", f"run_dir={folder}", env, "sft=null", dapo, "eval.episodes=0")
    print(f"{'MB after step':16}" + "".join(f"{step:10}" for step in STEPS))
    is_flat = True
    for name, first in watcher.samples[STEPS[0]].items():
        sizes = [sample[name] for sample in watcher.samples.values()]
        is_flat &= (holds := max(sizes) <= first + (name != "object store") * MOST_GROWTH * (STEPS[-1] - STEPS[0]))
        print(f"{name:16}" + "".join(f"{size / 1e6:10.2f}" for size in sizes) + ("" if holds else "  MISSED"))
    return 0 if is_flat else 1


if __name__ == "__main__":
    sys.exit(main())
