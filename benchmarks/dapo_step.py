"""A whole DAPO step against TRL's `GRPOTrainer` with PEFT: the same prompts and lengths, and one update.

nibble's step is that of `nibble train`, so it includes the actors' messages, the proved sync and the records.
"""

import statistics
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from policy.messages import Sample
from policy.prepare import with_lora_resolved
from policy.settings import ModelSettings
from rl.process import prepare_model_process
from rollout.groups import group_seeds
from trainer.settings import DapoUpdateSettings, TrainerSettings

import lottery
import small_glm
from contest import OURS, THREADS, Scores, announce, require_close, take_turns

GROUPS, GROUP_SIZE, LR, ROUNDS = 2, 16, 1e-5, 7
CASES = [(128, 32, 4), (8, 128, 2)]  # Prompt tokens, sampled tokens, and the target.


class Peer(GRPOTrainer):
    """It stores its first batch."""

    def _generate_and_score_completions(self, inputs: Any) -> Any:
        batch = super()._generate_and_score_completions(inputs)
        if not self.state.global_step:
            torch.save(batch, Path(str(self.args.output_dir), "first.pt"))
        return batch


def make_peer(base: Path, kind: str, folder: Path, words: int, sampled: int) -> Peer:
    seeds = [group_seeds(1, 0, "dapo", step, group)[0].env for step in range(1, ROUNDS + 2) for group in range(GROUPS)]
    prompts = Dataset.from_list([{"prompt": lottery.prompt_of(seed, words, small_glm.WORDS)} for seed in seeds])
    options = GRPOConfig(
        **small_glm.peer_options(folder, ROUNDS + 1, LR),
        per_device_train_batch_size=GROUPS * GROUP_SIZE,
        num_generations=GROUP_SIZE,
        max_completion_length=sampled,
        epsilon_high=0.28,
        shuffle_dataset=False,
        router_aux_loss_coef=0.0,
    )

    def rewards(completions: list[str], **unused: Any) -> list[float | None]:
        return list(map(lottery.reward_of, completions))

    tokenizer = small_glm.make_tokenizer()
    tokenizer.pad_token = "0"
    return Peer(small_glm.peer_model(base, kind), rewards, options, prompts, processing_class=tokenizer)


def check_same_gradient(first: dict[str, Any], theirs: float, model: dict[str, Any]) -> None:
    """The two sample differently, so nibble's trainer is given TRL's first batch."""
    from trainer.trainer import Trainer

    trainer = Trainer(with_lora_resolved(ModelSettings(**model)), TrainerSettings(), 0)
    ids = torch.cat([first["prompt_ids"], first["completion_ids"]], dim=1).tolist()
    targets = tuple(range(first["prompt_ids"].shape[1], len(ids[0])))
    samples = [
        Sample(tuple(row), targets, tuple(trainer.logprobs([Sample(tuple(row), targets)]).tolist()), advantage)
        for row, advantage in zip(ids, first["advantages"].tolist(), strict=True)
    ]
    ours = trainer.dapo_step(samples, DapoUpdateSettings(minibatches=1), 1.0, step=1).grad_norm
    require_close("the norms of the first gradient", abs(ours / theirs - 1), 1e-3)


def compare(scores: Scores, base: Path, folder: Path, words: int, sampled: int, target: float) -> None:
    small_glm.peer_model(base, "eager").save_pretrained(folder / "adapter", save_embedding_layers=False)
    peers = {
        name: small_glm.PacedPeer(partial(make_peer, base, kind, folder / name, words, sampled))
        for kind in small_glm.IMPLEMENTATIONS
        for name in [f"TRL ({kind})"]
    }
    model = {"base": str(base), "warm_start": str(folder / "adapter")}
    ours = small_glm.paced_run(
        folder / OURS,
        model=model,
        env={"id": f"{lottery.__file__}:Lottery", "args": {"words": words, "vocabulary": small_glm.WORDS}},
        dapo={"steps": ROUNDS + 2, "lr": LR, "groups": GROUPS, "group_size": GROUP_SIZE, "minibatches": 1},
        trainer={"recompute": False},
        rollout={"max_tokens": sampled},
    )
    seconds = take_turns({OURS: ours, **peers}, ROUNDS)
    for _ in range(2):  # Our last step, which also saves a checkpoint, is not timed.
        ours()

    rows = small_glm.metrics_of(folder / OURS)
    lengths = [row["rollout/response_len/mean"] * row["rollout/kept_groups"] / GROUPS for row in rows]
    for name, peer in peers.items():
        logs = peer()
        lengths += [row["completions/mean_length"] for row in logs]
        check_same_gradient(torch.load(folder / name / "first.pt"), logs[0]["grad_norm"], model)
    require_close("the tokens trained on", max(abs(length - sampled) for length in lengths), 0)
    scores.faster(f"{words} prompt tokens and {sampled} sampled", seconds, "TRL", target)
    parts = {part: statistics.median(row[f"perf/{part}_time"] for row in rows) for part in _PARTS}
    print("  of which " + ", ".join(f"{_PARTS[part]} {time:.2f} s" for part, time in parts.items()))


_PARTS = {"rollout": "sampling", "actor_train": "training", "sync": "sync"}


def main() -> None:
    prepare_model_process()
    torch.set_num_threads(THREADS)
    announce(f"A DAPO step of {GROUPS} groups of {GROUP_SIZE}, on a GLM of 11M parameters")
    scores = Scores()
    with tempfile.TemporaryDirectory() as scratch:
        base = small_glm.write_base(Path(scratch))
        for words, sampled, target in CASES:
            compare(scores, base, Path(scratch, str(words)), words, sampled, target)
    scores.finish()


if __name__ == "__main__":
    main()
