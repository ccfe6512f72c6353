"""`nibble train mario-tiny`, from the command until 90% of the episodes reach the flag, over 3 DAPO steps."""

import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

from support.contest import Scores, announce

SEEDS, FLAGS, STEPS, LIMIT_SECONDS = (0, 1, 2), 0.9, 3, 8 * 60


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
    ends = train(folder, seed)
    records = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    rows = [row for row in records if "env/is_success" in row]
    flags = [row["env/is_success"] for row in rows]
    last = next((step for step in ends if step >= STEPS and fmean(flags[step - STEPS : step]) >= FLAGS), None)
    if last is None:
        return scores.judge(f"seed {seed}: under {FLAGS:.0%} flags after {len(rows)} steps", False)
    playing = sum(row["perf/rollout_time"] for row in rows[:last])
    line = f"seed {seed}: step {last} after {ends[last]:.0f} s, {playing:.0f} of them playing"
    scores.judge(f"{line}. Target {LIMIT_SECONDS} s", ends[last] < LIMIT_SECONDS)


def main() -> None:
    announce(f"mario-tiny, to {FLAGS:.0%} flags")
    scores = Scores()
    for seed in SEEDS:
        with tempfile.TemporaryDirectory() as folder:
            measure(scores, Path(folder), seed)
    scores.finish()


if __name__ == "__main__":
    main()
