"""Write the two files of prompts. No pair of numbers is in both, in either order."""

import json
import random
from itertools import combinations
from pathlib import Path

if __name__ == "__main__":
    rng = random.Random(0)
    pairs = [rng.sample(pair, 2) for pair in rng.sample(list(combinations(range(10, 100), 2)), 1200)]
    rows = [json.dumps({"prompt": f"{a} + {b}", "answer": str(a + b)}) + "\n" for a, b in pairs]
    for name, part in {"train.jsonl": rows[:1000], "test.jsonl": rows[1000:]}.items():
        Path(__file__).with_name(name).write_text("".join(part))
