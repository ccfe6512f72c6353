"""What a KL term, or a teacher on the same base, adds to the training of a DAPO step at the default settings.

Times are the process's CPU time on one thread. Memory is the most that torch's operators had allocated.
"""

import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from nibble.core.messages import Sample
from nibble.policy.lora.warm_start import resolve_model
from nibble.policy.settings import TARGETS, ModelSettings
from nibble.rl.cluster.process import prepare_model_process
from nibble.rl.distillation import with_teacher
from nibble.rl.loop import dapo_update
from nibble.trainer.settings import DapoUpdateSettings, TrainerSettings

from support import small_glm
from support.contest import OURS, Scores, announce, take_turns

GROUPS, GROUP_SIZE, PROMPT, REPLY, ROUNDS = 4, 8, 128, 32, 9
MEMORY_TARGET = 0.02
CASES: dict[str, dict[str, Any]] = {"a KL term": {"kl": 0.04}, "a teacher": {"teacher": {"adapter": "held"}}}
PEER = "a plain step and one forward pass"


def make_samples() -> list[Sample]:
    def ids(count: int) -> tuple[int, ...]:
        return tuple(torch.randint(small_glm.WORDS, (count,)).tolist())

    targets, prompts = tuple(range(PROMPT, PROMPT + REPLY)), [ids(PROMPT) for _ in range(GROUPS)]
    return [
        Sample(prompt + ids(REPLY), targets, (-7.0,) * REPLY, (-1.0) ** n)
        for prompt in prompts
        for n in range(GROUP_SIZE)
    ]


def make_trainer(base: Path, second: Path | None = None, **keys: Any) -> Any:
    from nibble.trainer.trainer import Trainer

    trainer = Trainer(resolve_model(ModelSettings(base=str(base))), TrainerSettings(), 0)
    if second and keys:
        (trainer.hold_reference if "kl" in keys else trainer.hold_teacher)(second)
    return trainer


def step(trainer: Any, samples: list[Sample], **keys: Any) -> None:
    dapo = DapoUpdateSettings(**keys)
    taught = with_teacher(samples, trainer, None, 1.0, dapo.minibatches) if dapo.teacher else samples
    dapo_update(trainer, taught, dapo, 1.0, step=1)


def tokens_in(trainer: Any, work: Callable[[], object]) -> int:
    """That pass through the embedding."""
    counts: list[int] = []
    with trainer.model.body.embed_tokens.register_forward_hook(lambda _, ids, rows: counts.append(ids[0].numel())):
        work()
    return sum(counts)


def peak_bytes(base: Path, second: Path, samples: list[Sample], **keys: Any) -> int:
    with import_module("tests.support.training.allocations").Allocations("cpu") as allocations:
        step(make_trainer(base, second, **keys), samples, **keys)
    return int(allocations.peak_bytes)


def main(folder: Path) -> None:
    announce(f"A second adapter, in a step of {GROUPS} groups of {GROUP_SIZE} on a GLM of 11M parameters")
    base, scores, samples = small_glm.write_base(folder), Scores(), make_samples()
    plain, second = make_trainer(base), folder / "saved" / "adapter"
    plain.load_canary(TARGETS, None, 0.1)
    plain.save(second.parent)
    factors = sum(factor.nbytes for factor in set(plain.adapter.parameters().values()))
    plain_peak = peak_bytes(base, second, samples)

    for case, keys in CASES.items():
        trainer = make_trainer(base, second, **keys)
        ours, without = partial(step, trainer, samples, **keys), partial(step, trainer, samples)
        forward = partial(trainer.forward, samples)
        passes = (tokens_in(trainer, ours) - tokens_in(trainer, without)) / tokens_in(trainer, forward)
        scores.judge(f"{case} adds the tokens of {passes:.3f} forward passes. Target 1", passes <= 1)
        seconds = take_turns({OURS: ours, "step": without, "pass": forward}, ROUNDS, clock=time.process_time)
        seconds[PEER] = [one + other for one, other in zip(seconds["step"], seconds["pass"], strict=True)]
        scores.costs(case, seconds, PEER, at_most=1.0)
        more = (peak_bytes(base, second, samples, **keys) - factors) / plain_peak - 1
        line = f"{case} adds {more:.2%} to {plain_peak / 1e6:.0f} MB, beyond its {factors / 1e6:.1f} MB of factors"
        scores.judge(f"{line}. Target {MEMORY_TARGET:.0%}", more < MEMORY_TARGET)
    scores.finish()


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[1]))  # For the tests' count of allocations.
    prepare_model_process()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
