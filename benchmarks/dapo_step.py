"""A whole DAPO step against TRL's `GRPOTrainer` with PEFT: the same prompts, lengths and updates.

nibble's step is that of `nibble train` at its defaults, with the actors' messages, the proved sync and the records.
"""

import statistics
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from nibble.core.messages import Sample
from nibble.policy.lora.warm_start import resolve_model
from nibble.policy.settings import ModelSettings
from nibble.rl.cluster.process import prepare_model_process
from nibble.rl.loop import dapo_update
from nibble.rollout.play.groups import group_seeds
from nibble.trainer.settings import DapoUpdateSettings, TrainerSettings

from support import lottery, small_glm
from support.contest import OURS, THREADS, Scores, announce, require_close, take_turns

GROUPS, GROUP_SIZE, LR, ROUNDS = 2, 16, 1e-5, 5
UPDATES = DapoUpdateSettings().minibatches
MINIBATCH = GROUPS * GROUP_SIZE // UPDATES
MICRO_BATCHES = MINIBATCH, MINIBATCH // 2  # The peer's. The faster counts.
CASES = [(128, 32, 5), (8, 128, 2)]  # Prompt tokens, sampled tokens, and the target.


class Peer(GRPOTrainer):
    """It stores the micro-batches of its first update."""

    def _compute_loss(self, model: Any, inputs: Any) -> Any:
        if not self.state.global_step:
            torch.save(inputs, Path(str(self.args.output_dir), f"first-{self._step}.pt"))
        return super()._compute_loss(model, inputs)


def make_peer(base: Path, kind: str, size: int, folder: Path, words: int, sampled: int) -> Peer:
    seeds = [group_seeds(1, 0, "dapo", step, group)[0].env for step in range(1, ROUNDS + 3) for group in range(GROUPS)]
    prompts = Dataset.from_list([{"prompt": lottery.prompt_of(seed, words, small_glm.WORDS)} for seed in seeds])
    options = GRPOConfig(
        **small_glm.peer_options(folder, (ROUNDS + 2) * UPDATES, LR),
        per_device_train_batch_size=size,
        gradient_accumulation_steps=MINIBATCH // size,
        generation_batch_size=GROUPS * GROUP_SIZE,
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


def check_same_gradient(folder: Path, theirs: float, model: dict[str, Any]) -> None:
    """The two sample differently, so nibble's trainer is given TRL's first minibatch."""
    from nibble.trainer.trainer import Trainer

    trainer = Trainer(resolve_model(ModelSettings(**model), Path(model["warm_start"])), TrainerSettings(), 0)
    parts = list(map(torch.load, folder.glob("first-*.pt")))
    first = {key: torch.cat([part[key] for part in parts]) for key in ("prompt_ids", "completion_ids", "advantages")}
    ids = torch.cat([first["prompt_ids"], first["completion_ids"]], dim=1).tolist()
    targets = tuple(range(first["prompt_ids"].shape[1], len(ids[0])))
    samples = [
        Sample(tuple(row), targets, tuple(trainer.logprobs([Sample(tuple(row), targets)]).tolist()), advantage)
        for row, advantage in zip(ids, first["advantages"].tolist(), strict=True)
    ]
    ours = dapo_update(trainer, samples, DapoUpdateSettings(minibatches=1), 1.0, step=1)["train/grad_norm"]
    require_close("the norms of the first gradient", abs(ours / theirs - 1), 1e-3)


def compare(scores: Scores, base: Path, folder: Path, words: int, sampled: int, target: float) -> None:
    small_glm.peer_model(base, "eager").save_pretrained(folder / "adapter", save_embedding_layers=False)
    peers = {
        name: small_glm.PacedPeer(partial(make_peer, base, kind, size, folder / name, words, sampled), UPDATES)
        for kind in small_glm.IMPLEMENTATIONS
        for size in MICRO_BATCHES
        for name in [f"TRL ({kind}, micro-batches of {size})"]
    }
    trials = take_turns(peers, 1)
    name = min(trials, key=trials.__getitem__)
    print("  on trial: " + ", ".join(f"{name} {seconds[0]:.1f} s" for name, seconds in trials.items()), flush=True)
    model = {"base": str(base), "warm_start": str(folder / "adapter")}
    ours = small_glm.paced_run(
        folder / OURS,
        model=model,
        env={"id": f"{lottery.__file__}:Lottery", "args": {"words": words, "vocabulary": small_glm.WORDS}},
        dapo={"steps": ROUNDS + 2, "lr": LR, "groups": GROUPS, "group_size": GROUP_SIZE},
        rollout={"max_tokens": sampled},
    )
    ours()  # The peer has warmed up in its trial.
    seconds = take_turns({OURS: ours, name: peers[name]}, ROUNDS, warms_up=False)
    for _ in range(2):  # Our last step, which also saves a checkpoint, is not timed.
        ours()

    rows = small_glm.metrics_of(folder / OURS)
    lengths = [row["rollout/response_len/mean"] * row["rollout/kept_groups"] / GROUPS for row in rows]
    logs = peers[name]()
    lengths += [row["completions/mean_length"] for row in logs[::UPDATES]]
    check_same_gradient(folder / name, logs[0]["grad_norm"], model)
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
