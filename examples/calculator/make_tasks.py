"""Write train.jsonl and test.jsonl here. No number is in both."""

import json
import random
from itertools import batched
from pathlib import Path

QUESTIONS = ("Multiply {} by {}.", "What is {} x {}?")

if __name__ == "__main__":
    pairs = batched(random.Random(0).sample(range(10_000, 100_000), 2 * 260), 2, strict=True)
    rows = [
        json.dumps({"question": QUESTIONS[at % len(QUESTIONS)].format(a, b), "answer": str(a * b)}) + "\n"
        for at, (a, b) in enumerate(pairs)
    ]
    for name, part in {"train.jsonl": rows[:200], "test.jsonl": rows[200:]}.items():
        Path(name).write_text("".join(part))
