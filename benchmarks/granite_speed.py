"""Granite 3.1 1B-A400M against transformers: decoding, and the memory of an SFT step. Downloads 2.7 GB.

The peers compute on the weights that the 4-bit base decodes to, so that the results can be compared.
"""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from nibble.core.messages import Sample
from nibble.policy.base.prepare import prepare_base
from nibble.policy.base.source import find_source
from nibble.policy.lora.warm_start import resolve_model
from nibble.policy.settings import LoraSettings, ModelSpec
from nibble.rl.cluster.process import prepare_model_process
from nibble.rl.loop import sft_update
from nibble.rollout.engines.embedded import EmbeddedEngine
from nibble.rollout.engines.interface import Request, Sampling
from nibble.trainer.settings import TrainerSettings

from granite import BASE
from support.contest import OURS, THREADS, Scores, announce, in_new_process, require_close, take_turns
from support.resident import reset_peak, resident_bytes
from support.small_glm import IMPLEMENTATIONS, use_decoded_experts

PROMPT, SAMPLED, ROUNDS = 8, 32, 3
ROWS, ROW_TOKENS, RANK = 2, 256, 8


def load_peer(folder: Path, dtype: torch.dtype, implementation: str) -> Any:
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, experts_implementation=implementation)


def generate(peer: Any, implementation: str, prompts: torch.Tensor) -> None:
    peer.set_experts_implementation(implementation)
    peer.generate(prompts, min_new_tokens=SAMPLED, max_new_tokens=SAMPLED, do_sample=True, top_k=0)


@torch.inference_mode()
def compare_decoding(scores: Scores, model: ModelSpec, decoded: Path, text: list[int]) -> None:
    """Ours applies an adapter as it does in training. The peer has none, as if it had been merged."""
    engine = EmbeddedEngine(model)
    engine.load_adapter("zeros", list(engine.adapter.shards()))
    peers = {dtype: load_peer(decoded, dtype, "eager") for dtype in (torch.bfloat16, torch.float32)}

    def check(results: dict[str, Any]) -> None:
        ids = torch.tensor([*text[:PROMPT], *(reply := results[OURS][0]).ids])
        logits = peers[torch.float32](ids[None]).logits[0, PROMPT - 1 : -1]
        theirs = logits.log_softmax(-1).gather(1, ids[PROMPT:, None])[:, 0]
        # The peer's experts were rounded to bf16 as they were stored.
        require_close("the log-probabilities", float((theirs - torch.tensor(reply.logprobs)).abs().mean()), 0.05)

    for sequences in (1, 16):
        prompts = torch.tensor(text[: sequences * PROMPT]).view(sequences, PROMPT)
        requests = [Request(tuple(prompt), seed) for seed, prompt in enumerate(prompts.tolist())]
        contenders: dict[str, Any] = {
            OURS: partial(engine.generate, requests, Sampling(1.0, SAMPLED, frozenset()), "zeros")
        }
        for dtype, peer in peers.items():
            for kind in IMPLEMENTATIONS:
                contenders[f"transformers ({dtype}, {kind})"] = partial(generate, peer, kind, prompts)
        scores.faster(f"decoding {sequences} at once", take_turns(contenders, ROUNDS, check), "transformers", 2)


def our_steps(model: ModelSpec, rows: list[list[int]]) -> tuple[int, float]:
    """The peak over the idle process, and the first loss. The second step has the optimizer's state too."""
    prepare_model_process()
    from nibble.trainer.trainer import Trainer

    samples, idle = [Sample(tuple(row), tuple(range(1, len(row)))) for row in rows], reset_peak()
    trainer = Trainer(model, TrainerSettings(), 0)
    losses = [sft_update(trainer, samples, 1e-5)["train/loss"] for _ in range(2)]
    return resident_bytes("VmHWM") - idle, losses[0]


def peer_steps(decoded: Path, implementation: str, rows: list[list[int]]) -> tuple[int, float]:
    """At its leanest: each layer is recomputed, and the adapter and its optimizer stay in bf16."""
    transformers.logging.disable_progress_bar()
    ids, losses, idle = torch.tensor(rows), [], reset_peak()
    stock = load_peer(decoded, torch.bfloat16, implementation)
    stock.activation_checkpointing_enable()
    linears, experts = ["q_proj", "k_proj", "v_proj", "o_proj"], ["experts.gate_up_proj", "experts.down_proj"]
    config = LoraConfig(r=RANK, target_modules=linears, target_parameters=experts)
    peer = get_peft_model(stock, config, autocast_adapter_dtype=False).train()
    optimizer = torch.optim.AdamW([factor for factor in peer.parameters() if factor.requires_grad], 1e-5, fused=True)
    for _ in range(2):
        (loss := peer(input_ids=ids, labels=ids, use_cache=False).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return resident_bytes("VmHWM") - idle, losses[0]


def compare_memory(scores: Scores, model: ModelSpec, decoded: Path, text: list[int]) -> None:
    rows = torch.tensor(text[: ROWS * ROW_TOKENS]).view(ROWS, -1).tolist()
    contenders = {OURS: partial(our_steps, model, rows)}
    contenders |= {f"transformers ({kind})": partial(peer_steps, decoded, kind, rows) for kind in IMPLEMENTATIONS}
    megabytes: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(2):
        losses = {}
        for name, steps in contenders.items():
            peak, losses[name] = in_new_process(steps)
            megabytes[name].append(peak / 1e6)
            print(f"  {name}: {peak / 1e6:,.0f} MB", flush=True)  # Without AVX-512, bf16 takes minutes a step.
            require_close("the losses", abs(losses[name] - losses[OURS]), 0.05)  # The peer computes in bf16.
    scores.costs(f"an SFT step on {ROWS} rows of {ROW_TOKENS} tokens", megabytes, "transformers", 0.5, "MB")


def main() -> None:
    torch.set_num_threads(THREADS)
    transformers.logging.disable_progress_bar()
    announce(f"Granite 3.1 1B-A400M in NVFP4, with LoRA of rank {RANK}")
    source, scores = find_source(BASE).folder, Scores()
    model = resolve_model(ModelSpec(base=BASE, lora=LoraSettings(rank=RANK)))
    tokenizer: Any = AutoTokenizer.from_pretrained(source)
    text = tokenizer.encode((Path(__file__).parent / "support" / "prose.txt").read_text("utf-8"))
    with tempfile.TemporaryDirectory() as scratch:
        stock = load_peer(source, torch.bfloat16, "eager")
        use_decoded_experts(stock, prepare_base(model).folder)
        stock.save_pretrained(scratch)
        del stock
        compare_decoding(scores, model, Path(scratch), text)
        compare_memory(scores, model, Path(scratch), text)
    scores.finish()


if __name__ == "__main__":
    main()
