"""SFT on rows of very uneven length, against transformers' `Trainer` with PEFT, which pads its batches.

Both take the same batches in the same order from the same adapter. nibble's step is that of `nibble train`.
"""

import json
import random
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import SequentialSampler
from transformers import DataCollatorForSeq2Seq, Trainer, TrainingArguments

from nibble.core.messages import Sample
from nibble.rl.data.sft_data import sft_batch

from support import small_glm
from support.contest import OURS, THREADS, Scores, announce, require_close, take_turns

BATCH, LR, ROUNDS = 16, 1e-4, 5
SHORTEST, LONGEST = 8, 512


class Peer(Trainer):
    def _get_train_sampler(self, train_dataset: Any = None) -> Any:
        return SequentialSampler(train_dataset)


def make_samples(count: int) -> list[Sample]:
    """The logarithm of a length is uniform. Every token but the first carries a loss."""
    draws = random.Random(0)
    lengths = [round(SHORTEST * (LONGEST / SHORTEST) ** draws.random()) for _ in range(count)]
    return [Sample(tuple(draws.choices(range(1, small_glm.WORDS), k=n)), tuple(range(1, n))) for n in lengths]


def as_row(sample: Sample) -> dict[str, list[int]]:
    return {"input_ids": list(sample.ids), "labels": list(sample.ids)}


def write_rows(path: Path, samples: list[Sample]) -> str:
    path.write_text("".join(json.dumps(as_row(sample)) + "\n" for sample in samples))
    return str(path)


def make_peer(base: Path, kind: str, folder: Path, batches: list[list[Sample]], parts: int) -> Peer:
    """Each batch is sorted by length, and cut into `parts` that are padded apart."""
    tokenizer = small_glm.make_tokenizer()
    tokenizer.pad_token, tokenizer.padding_side = "0", "right"
    options = TrainingArguments(
        **small_glm.peer_options(folder, len(batches), LR),
        per_device_train_batch_size=BATCH // parts,
        gradient_accumulation_steps=parts,
    )
    rows: Any = [as_row(sample) for batch in batches for sample in sorted(batch, key=lambda one: len(one.ids))]
    return Peer(small_glm.peer_model(base, kind), options, DataCollatorForSeq2Seq(tokenizer), rows)


def compare(scores: Scores, folder: Path) -> None:
    base, samples = small_glm.write_base(folder), make_samples(BATCH * (ROUNDS + 2))
    batches = [sft_batch(samples, BATCH, 0, step) for step in range(1, ROUNDS + 2)]
    small_glm.peer_model(base, "eager").save_pretrained(folder / "adapter", save_embedding_layers=False)
    peers = {
        f"{name} ({kind})": small_glm.PacedPeer(partial(make_peer, base, kind, folder / kind, batches, parts))
        for name, parts in (("transformers", 1), ("sorted quarters in transformers", 4))
        for kind in small_glm.IMPLEMENTATIONS
    }
    ours = small_glm.paced_run(
        folder / OURS,
        model={"base": str(base), "warm_start": str(folder / "adapter")},
        sft={"data": write_rows(folder / "rows.jsonl", samples), "steps": ROUNDS + 2, "lr": LR, "batch_size": BATCH},
    )
    seconds = take_turns({OURS: ours, **peers}, ROUNDS)
    for _ in range(2):  # Our last step, which also saves a checkpoint, is not timed.
        ours()

    rows = small_glm.metrics_of(folder / OURS)[:-1]
    for logs in [peer() for peer in peers.values()]:
        for row, theirs in zip(rows, logs, strict=True):
            require_close("the losses", abs(row["train/loss"] - theirs["loss"]), 1e-3)
        first_norms = rows[0]["train/grad_norm"] / logs[0]["grad_norm"]
        require_close("the norms of the first gradient", abs(first_norms - 1), 1e-3)
    lengths = [[len(sample.ids) for sample in batch] for batch in batches[1:]]
    real = sum(map(sum, lengths)) / sum(BATCH * max(batch) for batch in lengths)
    scores.faster(f"batches that are {1 - real:.0%} padding", seconds, "transformers", 3)
    scores.faster("the same batches", seconds, "sorted")


def main() -> None:
    torch.set_num_threads(THREADS)
    announce(f"An SFT step on {BATCH} rows of {SHORTEST} to {LONGEST} tokens, on a GLM of 11M parameters")
    scores = Scores()
    with tempfile.TemporaryDirectory() as scratch:
        compare(scores, Path(scratch))
    scores.finish()


if __name__ == "__main__":
    main()
