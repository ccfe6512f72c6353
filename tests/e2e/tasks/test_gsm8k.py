"""The shipped GSM8K recipe, on a few rows in GSM8K's own layout and in verl's."""

import json
from pathlib import Path

import pyarrow
import pyarrow.parquet

from tests.support.builders import nibble_command
from tests.support.models.guessing_base import guessing_base, stored_episodes

pytest_plugins = ["tests.support.without_ray"]

PROBLEMS = [
    ("A crate holds 40 pears. How many pears are in 30 crates?", "40*30 = <<40*30=1200>>1200.\n#### 1,200", "1200"),
    ("Ada has 25 stamps and sells 7. How many are left?", "25-7 = <<25-7=18>>18 are left.\n#### 18", "18"),
    ("It is 4 degrees, and gets 7 colder. How warm is it then?", "4-7 = <<4-7=-3>>-3 degrees.\n#### -3", "-3"),
]
TRUTH = {question: truth for question, _, truth in PROBLEMS}
REPLIES = {r"So \boxed{1200}.": "1200", "25 - 7 is left.\n#### 18": "18", "It is then -3": "-3", r"\boxed{7}": "7"}
VERL_SCORE = """
def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    assert data_source == "openai/gsm8k" and extra_info["split"] == "train"
    return float(ground_truth in solution_str)
"""


def write_both_layouts():
    rows = [{"question": question, "answer": answer} for question, answer, _ in PROBLEMS]
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    for_verl = [
        {
            "data_source": "openai/gsm8k",
            "prompt": [{"role": "user", "content": row["question"]}],
            "ability": "math",
            "reward_model": {"style": "rule", "ground_truth": TRUTH[row["question"]]},
            "extra_info": {"split": "train", "index": index, **row},
        }
        for index, row in enumerate(rows)
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(for_verl), "rows.parquet")


def test_jsonl_and_verls_parquet_give_the_same_rewards_and_the_same_adapter(task):
    write_both_layouts()
    Path("score.py").write_text(VERL_SCORE)
    small = *guessing_base(REPLIES), "dapo.steps=2", "dapo.group_size=24", "eval.episodes=0"

    def train(run, data, *keys):
        files = f"env.args.data={data}", f"eval.args.data={data}"
        nibble_command("train", "granite-moe-gsm8k", f"run_dir={run}", *small, *files, *keys)
        played = [(one["turns"][0], one["reward"]) for one in stored_episodes(run)]
        adapter = Path(run, "adapter", "adapter.safetensors").read_bytes()
        return [(turn["observation"], turn["action"], reward) for turn, reward in played], adapter

    played, adapter = train("jsonl", "rows.jsonl")
    assert {question for question, _, reward in played if reward} == set(TRUTH)
    assert all(reward == (REPLIES[reply] == TRUTH[question]) for question, reply, reward in played)
    in_verls_layout = "rows.parquet", "env.args.prompt=prompt"
    assert train("parquet", *in_verls_layout) == (played, adapter)
    assert train("scored", *in_verls_layout, "env.args.reward=score.py:compute_score") == (played, adapter)
