"""The memory that quantizing and merging take, and the time that loading a 4-bit base saves. Needs Linux.

Each is measured on random models in both layouts that checkpoints come in. Exits 1 if a target is missed.
"""

import json
import logging
import multiprocessing
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import bitsandbytes.functional as bnb
import torch
import transformers
from safetensors import safe_open
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

import nibble
from nibble.policy.base.checkpoint import Base
from nibble.policy.base.prepare import prepare_base, quantize
from nibble.policy.base.source import find_source
from nibble.policy.layers.experts import RoutedExperts
from nibble.policy.lora.adapter import Adapter
from nibble.policy.lora.files import write_adapter
from nibble.policy.lora.warm_start import resolve_model
from nibble.policy.names import PROJECTIONS
from nibble.policy.quant import nf4, nvfp4
from nibble.policy.quant.stacks import Stack
from nibble.policy.settings import ModelSettings, Quant
from nibble.rl.commands.export import export

from support.packing import pack_nf4, pack_nvfp4
from support.resident import resident_bytes

MEMORY_TARGET, MEMORY_NOISE = 3, 0.25  # In layers. The noise is what the allocator happens to keep.
LOAD_TARGET, LOAD_ROUNDS = 5, 3
THREADS = sorted({1, torch.get_num_threads()})
FEW, MANY = 2, 20
LAYOUTS = {"per-expert": "qwen3_moe", "fused": "granitemoe"}
FORMATS: tuple[Quant, ...] = ("nvfp4", "nf4")
Job = Callable[[Path, Path], None]
"""From a model's folder, which holds `bf16` and a run on each base, to a destination."""


def write_model(folder: Path, kind: str, layers: int, hidden: int) -> None:
    """One file, as transformers saves it, and runs whose adapter is on every target."""
    shape = dict(vocab_size=1024, hidden_size=hidden, num_hidden_layers=layers, num_experts_per_tok=4)
    shape |= dict(num_attention_heads=hidden // 64, num_key_value_heads=hidden // 128)
    if kind == "granitemoe":
        shape |= dict(num_local_experts=16, intermediate_size=hidden // 2)
    else:
        shape |= dict(num_experts=16, moe_intermediate_size=hidden // 2)
    config = AutoConfig.for_model(kind, **shape)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder / "bf16")
    quant: Quant
    for quant in ("none", "nvfp4"):
        settings = resolve_model(ModelSettings(base=str(folder / "bf16"), quant=quant))
        prepare_base(settings)  # As training would have.
        adapter = Adapter.of(Base(find_source(settings.base)), settings, torch.float32)
        tensors = adapter.random(0, canary=settings.lora.targets).items()
        write_adapter(folder / quant / "adapter", adapter.spec, adapter.shapes, torch.float32, tensors)
        recipe = {"run_dir": str(folder / quant), "model": settings.model_dump()}
        (folder / quant / "recipe.yaml").write_text(json.dumps(recipe))


def layer_bytes(folder: Path, layout: str) -> int:
    with safe_open(folder / "bf16" / "model.safetensors", "pt") as file:
        layer = [file.get_tensor(name) for name in file.keys() if name.startswith("model.layers.0.")]
    if any(tensor.ndim == 3 for tensor in layer) != (layout == "fused"):
        sys.exit(f"transformers did not save {folder} in the {layout} layout")
    return sum(tensor.nbytes for tensor in layer)


def quantize_job(form: str, folder: Path, destination: Path) -> None:
    quantize(str(folder / "bf16"), destination, form, "cpu")


def merge_job(quant: str, layout: Any, folder: Path, destination: Path) -> None:
    export(folder / quant, destination, layout)


JOBS: dict[str, Job] = {
    "quantize to NVFP4": partial(quantize_job, "nvfp4"),
    "quantize to NF4": partial(quantize_job, "nf4"),
    "merge bf16 to bf16": partial(merge_job, "none", "merged-bf16"),
    "merge bf16 to FP8": partial(merge_job, "none", "merged-fp8"),
    "merge NVFP4 to bf16": partial(merge_job, "nvfp4", "merged-bf16"),
    "merge NVFP4 to FP8": partial(merge_job, "nvfp4", "merged-fp8"),
}


def peak_above_idle(job: Job, small: Path, folder: Path) -> int:
    """The `small` model brings in the code, and leaves next to no memory that the real job could use again."""
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        job(small, Path(scratch, "warm-up"))
        idle = resident_bytes("VmRSS")
        job(folder, Path(scratch, "result"))
        return resident_bytes("VmHWM") - idle


def compare_memory(layout: str, small: Path, few: Path, many: Path) -> bool:
    layer, met = layer_bytes(few, layout), []
    print(f"{layout}: peak memory above idle, in layers of {layer / 1e6:.1f} MB, for {FEW} and for {MANY} layers")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh_process:
        for name, job in JOBS.items():
            low, high = (fresh_process.submit(peak_above_idle, job, small, one).result() / layer for one in (few, many))
            met.append(max(low, high) < MEMORY_TARGET and high <= low + MEMORY_NOISE)
            target = f"under {MEMORY_TARGET}x and growth within {MEMORY_NOISE}x"
            print(f"  {name}: {low:.2f}x and {high:.2f}x, target {target} {'met' if met[-1] else 'MISSED'}", flush=True)
    return all(met)


def pack_layer_nvfp4(gate: Tensor, up: Tensor, down: Tensor) -> list[Stack]:
    shared = torch.stack(list(map(nvfp4.global_scale_for, gate, up)))
    return [pack_nvfp4(gate, shared), pack_nvfp4(up, shared), pack_nvfp4(down)]


def pack_layer_nf4(encode: Callable[[Tensor], tuple[Tensor, Tensor]], *projections: Tensor) -> list[Stack]:
    return [pack_nf4(weights, encode) for weights in projections]


def encode_with_bitsandbytes(weight: Tensor) -> tuple[Tensor, Tensor]:
    codes, state = bnb.quantize_4bit(weight, blocksize=64, quant_type="nf4")
    return codes.flatten(), state.absmax


PACKERS: dict[str, dict[str, Callable[..., list[Stack]]]] = {
    "nvfp4": {"nibble's encoder": pack_layer_nvfp4},
    "nf4": {
        "nibble's encoder": partial(pack_layer_nf4, nf4.encode),
        "bitsandbytes' encoder": partial(pack_layer_nf4, encode_with_bitsandbytes),
    },
}


def load_and_quantize(folder: Path, pack: Callable[..., list[Stack]]) -> Any:
    """The baseline: transformers maps the bf16 file, and the experts are packed in memory. It writes nothing."""
    model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).requires_grad_(False)
    for name in [name for name, _ in model.named_modules() if name.endswith(".experts")]:
        experts = model.get_submodule(name)
        stacks = pack(*experts.gate_up_proj.chunk(2, dim=1), experts.down_proj)
        model.set_submodule(name, RoutedExperts(dict(zip(PROJECTIONS, stacks, strict=True))))
    return model.float()


def compare_loading(layout: str, folder: Path, form: Quant) -> bool:
    """The contenders take turns, so each round gives one ratio. Each side counts at its fastest."""
    quantize_job(form, folder, folder / "4-bit")
    baselines = {name: partial(load_and_quantize, folder / "bf16", pack) for name, pack in PACKERS[form].items()}
    loaders = {"nibble.load": partial(nibble.load, folder / "4-bit"), **baselines}
    # On a busy machine, more threads are slower than one.
    seconds: dict[tuple[str, int], list[float]] = {(name, threads): [] for name in loaders for threads in THREADS}
    tokens = torch.randint(1024, (1, 16))
    for _ in range(LOAD_ROUNDS + 1):
        logits = {}
        for (name, threads), times in seconds.items():
            torch.set_num_threads(threads)
            start = time.perf_counter()
            model = loaders[name]()
            times.append(time.perf_counter() - start)
            torch.set_num_threads(1)
            logits[name] = model(tokens).logits
            del model  # Or freeing it would be timed with the next one.
            if not torch.equal(logits[name], logits["nibble.load"]):
                sys.exit(f"nibble.load and {name} give different logits")
    shutil.rmtree(folder / "4-bit")

    seconds = {key: times[1:] for key, times in seconds.items()}  # The first round fills the page cache.
    medians = {key: statistics.median(times) for key, times in seconds.items()}
    ranking = sorted(medians, key=medians.__getitem__)
    ours = next(key for key in ranking if key[0] not in baselines)
    theirs = next(key for key in ranking if key[0] in baselines)
    ratios = [slow / fast for slow, fast in zip(seconds[theirs], seconds[ours], strict=True)]
    low, ratio, high = min(ratios), statistics.median(ratios), max(ratios)
    print(
        f"{layout}: loading {form} is {ratio:.1f}x ({low:.1f} to {high:.1f}) as fast as bf16 and {theirs[0]}, "
        f"{medians[ours]:.2f} s against {medians[theirs]:.2f} s (threads: {ours[1]} and {theirs[1]}), same logits, "
        f"target {LOAD_TARGET}x {'met' if ratio >= LOAD_TARGET else 'MISSED'}",
        flush=True,
    )
    return ratio >= LOAD_TARGET


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    logging.disable(logging.INFO)
    met = []
    for layout, kind in LAYOUTS.items():
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["XDG_CACHE_HOME"] = scratch
            small, few, many = (Path(scratch, name) for name in ("small", "few", "many"))
            for folder, layers, hidden in ((small, 1, 128), (few, FEW, 1024), (many, MANY, 1024)):
                write_model(folder, kind, layers, hidden)
            met.append(compare_memory(layout, small, few, many))
            met += [compare_loading(layout, many, form) for form in FORMATS]
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
