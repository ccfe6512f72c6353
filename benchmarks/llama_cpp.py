"""Granite 3.1 1B-A400M decoding with an adapter, against llama.cpp with none. `make llama-cpp` builds that.

The peer has its experts in Q4_0 and the rest in 16 bits. Its own benchmark feeds it random tokens, and samples none.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from nibble.policy.base.source import find_source
from nibble.policy.lora.warm_start import resolve_model
from nibble.policy.settings import LoraSettings, ModelSpec
from nibble.rollout.engines.embedded import EmbeddedEngine
from nibble.rollout.engines.interface import Request, Sampling

from granite import BASE
from support.contest import OURS, THREADS, Scores, announce

SOURCE = Path(__file__).parents[1] / ".tools" / "llama.cpp"
PROMPT, SAMPLED, ROUNDS, RANK = 8, 64, 3, 8
TARGETS = {16: 1.0, 1: 0.8}  # By the replies at once.


def run(*command: object) -> str:
    ended = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if ended.returncode:
        sys.exit(f"{command[0]} failed:\n{ended.stderr[-2000:]}")
    return ended.stdout


def write_gguf(source: Path, folder: Path) -> Path:
    whole, packed = folder / "f16.gguf", folder / "q4_0.gguf"
    run(sys.executable, SOURCE / "convert_hf_to_gguf.py", source, "--outtype", "f16", "--outfile", whole)
    kept = "--tensor-type", "attn_.*=f16", "--token-embedding-type", "f16", "--output-tensor-type", "f16"
    run(SOURCE / "build/bin/llama-quantize", "--pure", *kept, whole, packed, "Q4_0")
    return packed


def peer_seconds(gguf: Path, replies: int) -> float:
    """As it measures them, after its load and its warm-up. The last token needs no pass."""
    sizes = "-npp", PROMPT, "-ntg", SAMPLED - 1, "-npl", replies, "-c", 4096, "-t", THREADS
    output = run(SOURCE / "build/bin/llama-batched-bench", "-m", gguf, *sizes, "--output-format", "jsonl")
    return json.loads(output.strip().splitlines()[-1])["t"]


def our_seconds(engine: EmbeddedEngine, text: list[int], replies: int) -> float:
    requests = [Request(tuple(text[at * PROMPT : (at + 1) * PROMPT]), at) for at in range(replies)]
    engine.forget()
    start = time.perf_counter()
    engine.generate(requests, Sampling(1.0, SAMPLED, frozenset()), "zeros")
    return time.perf_counter() - start


def main() -> None:
    torch.set_num_threads(THREADS)
    announce(f"Granite 3.1 1B-A400M in NVFP4, with LoRA of rank {RANK}: {SAMPLED} tokens after {PROMPT}")
    source, scores = find_source(BASE).folder, Scores()
    engine = EmbeddedEngine(resolve_model(ModelSpec(base=BASE, lora=LoraSettings(rank=RANK))))
    engine.load_adapter("zeros", list(engine.adapter.shards()))
    tokenizer: Any = AutoTokenizer.from_pretrained(source)
    text = tokenizer.encode((Path(__file__).parent / "support" / "prose.txt").read_text("utf-8"))
    with tempfile.TemporaryDirectory() as scratch:
        gguf = write_gguf(source, Path(scratch))
        for replies, target in TARGETS.items():
            rounds = [(our_seconds(engine, text, replies), peer_seconds(gguf, replies)) for _ in range(ROUNDS + 1)]
            ours, theirs = zip(*rounds[1:], strict=True)
            scores.faster(f"decoding {replies} at once", {OURS: ours, "llama.cpp": theirs}, "llama.cpp", target)
    scores.finish()


if __name__ == "__main__":
    main()
