"""A verifiers environment with a tool and a rubric. It knows nothing of nibble."""

import itertools
import random
import re
from typing import Any

import verifiers as vf
from datasets import Dataset

KINDS = ("bolts", "nuts", "screws", "washers", "hinges", "springs")
ITEMS = [f"{metal} {kind}" for metal in ("brass", "steel", "copper", "zinc") for kind in KINDS]
STOCK = dict(zip(ITEMS, random.Random(0).sample(range(10, 500), len(ITEMS)), strict=True))


def count_stock(item: str) -> str:
    """Count the pieces of an item in the stockroom.

    Args:
        item: Its name, such as "steel nuts".
    """
    return str(STOCK.get(item.lower(), "There is no such item."))


def is_success(parser: Any, completion: Any, answer: str) -> float:
    return float(re.findall(r"\d+", parser.parse_answer(completion) or "")[-1:] == [answer])


def load_environment(max_turns: int = 4) -> Any:
    rows = [
        {"question": f"How many {one} and {other} do we have in all?", "answer": str(STOCK[one] + STOCK[other])}
        for one, other in itertools.combinations(ITEMS, 2)
    ]
    tasks = Dataset.from_list(rows).train_test_split(test_size=50, seed=0)
    return vf.ToolEnv(
        dataset=tasks["train"],
        eval_dataset=tasks["test"],
        system_prompt="Look up each item with the tool. Then reply with the total.",
        tools=[count_stock],
        rubric=vf.Rubric(funcs=[is_success]),
        max_turns=max_turns,
    )
