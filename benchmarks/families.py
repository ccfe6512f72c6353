"""A training step on transformers' layers, against the last commit whose trainer was built from Megatron's own.

It needs the repository's history. Times are each process's CPU time on one thread.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

from support.contest import OURS, Scores, announce, require_close, take_turns

ROOT, PEER = Path(__file__).parents[1], "Megatron's layers"
_SIZES = dict(vocab_size=4096, hidden_size=512, num_hidden_layers=4, num_attention_heads=8)
_LATENT = dict(q_lora_rank=128, kv_lora_rank=128, qk_nope_head_dim=64, qk_rope_head_dim=32, v_head_dim=64)
MODELS: dict[str, dict[str, Any]] = {
    "llama": dict(num_key_value_heads=2, intermediate_size=1536),
    "qwen3_moe": dict(num_key_value_heads=2, num_experts=32, num_experts_per_tok=4, moe_intermediate_size=256),
    "granitemoe": dict(num_key_value_heads=2, num_local_experts=32, num_experts_per_tok=4, intermediate_size=256),
    "glm_moe_dsa": _LATENT
    | dict(num_key_value_heads=8, n_routed_experts=32, num_experts_per_tok=4, moe_intermediate_size=256)
    | dict(first_k_dense_replace=1, intermediate_size=1536, index_topk=128, index_n_heads=16, index_head_dim=64),
}
# Prompts, their length, the replies to each, and their length.
BATCHES = {"a DAPO update": (2, 128, 8, 32), "an SFT update": (4, 0, 1, 256)}
ROUNDS = 7


def serve_steps() -> None:
    """For each line that names a base and a batch, one update at the default settings: its time and loss."""
    import torch

    from nibble.core.messages import Sample
    from nibble.policy.lora.warm_start import resolve_model
    from nibble.policy.settings import ModelSettings
    from nibble.trainer.objectives import cross_entropy
    from nibble.trainer.settings import TrainerSettings
    from nibble.trainer.trainer import Trainer

    def ids(count: int) -> tuple[int, ...]:
        return tuple(torch.randint(_SIZES["vocab_size"], (count,)).tolist())

    trainers = {}
    for base, (prompts, prompt_length, replies, length) in map(json.loads, sys.stdin):
        if base not in trainers:
            trainers[base] = Trainer(resolve_model(ModelSettings(base=base)), TrainerSettings(), 0)
        torch.manual_seed(0)
        targets = tuple(range(max(prompt_length, 1), prompt_length + length))
        starts = [ids(prompt_length) for _ in range(prompts)]
        samples = [Sample(start + ids(length), targets) for start in starts for _ in range(replies)]
        began = time.process_time()
        loss = trainers[base].forward_backward(samples, cross_entropy).means["loss"]
        trainers[base].optim_step(1e-5)
        print(json.dumps([time.process_time() - began, loss]), flush=True)


def earlier_source(folder: Path) -> Path:
    log = ["git", "log", "-1", "--format=%H", "--diff-filter=D", "--", "trainer/model/blueprint.py"]
    commit = subprocess.check_output(log, cwd=ROOT, text=True).strip()
    folder.mkdir()
    archive = subprocess.check_output(["git", "archive", f"{commit}^"], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder


def compare(scores: Scores, workers: dict[str, Any], case: str, request: Any) -> None:
    spent = [0.0]

    def step(worker: Any) -> float:
        print(json.dumps(request), file=worker.stdin, flush=True)
        seconds, loss = json.loads(worker.stdout.readline())
        spent[0] += seconds
        return loss

    def check(losses: dict[str, float]) -> None:
        require_close(case, abs(losses[OURS] - losses[PEER]), 1e-3)

    contenders = {name: partial(step, worker) for name, worker in workers.items()}
    scores.costs(case, take_turns(contenders, ROUNDS, check, clock=lambda: spent[0]), PEER, at_most=1.0)


def main(folder: Path) -> None:
    from transformers import AutoConfig, AutoModelForCausalLM

    announce("An update on transformers' layers")
    scores, workers = Scores(), {}
    for name, source in {OURS: ROOT, PEER: earlier_source(folder / "earlier")}.items():
        own = dict(PYTHONPATH=str(source), OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="", PYTHONWARNINGS="ignore")
        own["XDG_CACHE_HOME"] = str(folder / "cache" / name)
        pipes: dict[str, Any] = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        workers[name] = subprocess.Popen([sys.executable, __file__, "serve"], env=os.environ | own, **pipes)
    for kind, sizes in MODELS.items():
        AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **_SIZES | sizes)).save_pretrained(folder / kind)
        for case, batch in BATCHES.items():
            compare(scores, workers, f"{kind}, {case}", (str(folder / kind), batch))
    for worker in workers.values():
        worker.communicate()
    scores.finish()


if __name__ == "__main__":
    if sys.argv[1:] == ["serve"]:
        serve_steps()
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(Path(scratch))
