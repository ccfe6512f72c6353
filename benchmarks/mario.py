"""`nibble train mario-tiny`, from the command until 90% of the episodes reach the flag, over 3 DAPO steps.

The time spent playing is scaled to a machine where two emulators together make 2,000 frames a second.
"""

import json
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean

from nibble.envs.mario.console import Console

from support.contest import Scores, announce

SEEDS, FLAGS, STEPS, LIMIT_SECONDS, REFERENCE_FRAME_RATE = (0, 1, 2), 0.9, 3, 8 * 60, 2000


def frame_rate() -> float:
    consoles, frames = [Console((1, 1), screen=False) for _ in range(2)], 6000
    start = time.perf_counter()
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda console: console.play(bytes(frames)), consoles))
    return 2 * frames / (time.perf_counter() - start)


def train(folder: Path, seed: int) -> dict[int, float]:
    """The seconds from the command to the end of each DAPO step."""
    command = [sys.executable, "-m", "nibble", "train", "mario-tiny", f"run_dir={folder}", f"seed={seed}"]
    start, ends, lines = time.perf_counter(), {}, []
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as run:
        for line in run.stdout or ():
            lines.append(line)
            if step := re.match(r"dapo step (\d+)/", line):
                ends[int(step[1])] = time.perf_counter() - start
    if run.returncode:
        sys.exit("".join(lines[-20:]))
    return ends


def measure(scores: Scores, folder: Path, seed: int) -> None:
    before, ends, after = frame_rate(), train(folder, seed), frame_rate()
    records = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    rows = [row for row in records if "env/is_success" in row]
    flags, rate = [row["env/is_success"] for row in rows], (before + after) / 2
    last = next((step for step in ends if step >= STEPS and fmean(flags[step - STEPS : step]) >= FLAGS), None)
    if last is None:
        return scores.judge(f"seed {seed}: under {FLAGS:.0%} flags after {len(rows)} steps", False)
    playing = sum(row["perf/rollout_time"] for row in rows[:last])
    scaled = ends[last] + playing * (rate / REFERENCE_FRAME_RATE - 1)
    line = f"seed {seed}: step {last} after {ends[last]:.0f} s, {playing:.0f} of them playing"
    line += f" at {rate:,.0f} frames a second"
    scores.judge(f"{line}, which scales to {scaled:.0f} s. Target {LIMIT_SECONDS} s", scaled < LIMIT_SECONDS)


def main() -> None:
    announce(f"mario-tiny, to {FLAGS:.0%} flags")
    scores = Scores()
    for seed in SEEDS:
        with tempfile.TemporaryDirectory() as folder:
            measure(scores, Path(folder), seed)
    scores.finish()


if __name__ == "__main__":
    main()
