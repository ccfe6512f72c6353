"""`nibble plan` against the peak memory of real ranks on a CPU. Exits 1 if a figure is more than 25% off. Linux only.

Each rank is a process that loads its share, takes two SFT steps on samples of the whole token budget, with a target
at every token, and then makes a sync's shards and a checkpoint. Two figures are compared, for the fullest rank:

- process: the kernel's high-water mark of its resident set, VmHWM, with the plan's total;
- tensors: the most bytes that torch's operators had allocated and not yet freed, with the total less its allowance.
  This one shows that the allowance hides no error in the formulas.
"""

import os
import random
import sys
import tempfile
from importlib import import_module
from pathlib import Path
from typing import Any

from nibble.core.messages import Sample
from nibble.policy.base.prepare import prepare_base
from nibble.policy.lora.warm_start import resolve_model
from nibble.rl.cluster.process import prepare_model_process
from nibble.rl.loop import sft_update
from nibble.rl.plan.planner import make_plan
from nibble.rl.recipe.job import training_job
from nibble.rl.recipe.schema import Recipe

from support.resident import resident_bytes

TOLERANCE = 0.25
_GLM: dict[str, Any] = dict(
    hidden_size=512,
    vocab_size=2048,
    num_attention_heads=8,
    num_key_value_heads=8,
    q_lora_rank=128,
    kv_lora_rank=128,
    moe_intermediate_size=64,
    num_experts_per_tok=4,
    index_n_heads=2,
    indexer_types=["full", "shared", "shared"],
)
# By name: the architecture, its config, and the recipe's `lora` and `trainer`.
TESTBEDS: dict[str, tuple[str, dict[str, Any], dict[str, Any], dict[str, Any]]] = {
    "weights: Qwen3-MoE, EP2": (
        "qwen3_moe",
        dict(hidden_size=1024, vocab_size=32000, num_hidden_layers=4, num_experts=32, moe_intermediate_size=256),
        dict(rank=64),
        dict(ranks=2, ep=2, token_budget=64),
    ),
    "activations: GLM, TP2 x ETP2": (
        "glm_moe_dsa",
        _GLM,
        dict(experts="shared_outer"),
        dict(ranks=2, tp=2, etp=2, token_budget=12288),
    ),
    "no recompute: Llama, PP2": (
        "llama",
        dict(hidden_size=128, vocab_size=4096, num_hidden_layers=16, intermediate_size=1024, head_dim=32),
        dict(),
        dict(ranks=2, pp=2, token_budget=2048, recompute=False),
    ),
    "delta nets: Qwen3.5, TP2": (
        "qwen3_5_text",
        dict(hidden_size=256, vocab_size=2048, linear_key_head_dim=128, linear_value_head_dim=128),
        dict(),
        dict(ranks=2, tp=2, token_budget=4096),
    ),
    "windows, sinks: gpt-oss, EP2": (
        "gpt_oss",
        dict(hidden_size=256, vocab_size=2048, intermediate_size=256, head_dim=64, sliding_window=128),
        dict(),
        dict(ranks=2, ep=2, token_budget=4096),
    ),
    "latent: DeepSeek V3, TP2": (
        "deepseek_v3",
        dict(hidden_size=256, vocab_size=2048, num_attention_heads=16, num_key_value_heads=16, qk_nope_head_dim=128),
        dict(),
        dict(ranks=2, tp=2, ep=2, token_budget=4096),
    ),
}


def measure(peers: Any, recipe: Recipe, vocabulary: int) -> tuple[int, int]:
    """One rank's two peaks."""
    from nibble.trainer.trainer import Trainer

    settings, draw = recipe.trainer, random.Random(0)
    packs = settings.ranks // settings.tp  # One for each data-parallel rank and pipeline stage, to fill the pipeline.
    rows = [tuple(draw.choices(range(vocabulary), k=settings.token_budget + 1)) for _ in range(packs)]
    with import_module("tests.support.training.allocations").Allocations() as allocations:
        trainer = Trainer(resolve_model(recipe.model), settings, 0, peers)
        for _ in range(2):  # The second starts with the freed blocks that the allocator kept from the first.
            sft_update(trainer, [Sample(ids, tuple(range(1, len(ids)))) for ids in rows], 1e-4)
        trainer.describe_adapter("v1")
        trainer.save(Path(recipe.run_dir))
    return resident_bytes("VmHWM"), allocations.peak_bytes


def compare(folder: str, kind: str, config: dict[str, Any], lora: Any, trainer: Any) -> list[tuple[int, int]]:
    """Planned and measured bytes, of the process and of its tensors."""
    import_module("tests.support.models.stock_models").make_stock(kind, **config).bfloat16().save_pretrained(
        f"{folder}/base"
    )
    model = dict(base=f"{folder}/base", device="cpu", lora=lora)
    recipe = Recipe.model_validate(dict(run_dir=folder, model=model, trainer=trainer))
    job = training_job(recipe)
    plan = make_plan(job).trainer
    prepare_base(recipe.model)  # As the driver does, so that no rank converts it.
    peaks = import_module("tests.support.training.ranks").on_ranks(
        recipe.trainer.ranks, measure, job.recipe, config["vocab_size"]
    )
    process, tensors = map(max, zip(*peaks, strict=True))
    return [(plan.total_bytes, process), (plan.total_bytes - plan.allowance_bytes, tensors)]


def main() -> int:
    sys.path.insert(0, str(Path(__file__).parents[1]))  # The ranks are started as the tests start them.
    prepare_model_process()
    worst = 0.0
    print(f"{'MB':<30}{'process: plan':>14}{'peak':>7}{'off':>6}{'tensors: plan':>14}{'peak':>7}{'off':>6}")
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(XDG_CACHE_HOME=cache, OMP_NUM_THREADS="1", HF_HUB_DISABLE_PROGRESS_BARS="1")
        for name, testbed in TESTBEDS.items():
            pairs = compare(tempfile.mkdtemp(dir=cache), *testbed)
            cells = (f"{plan / 1e6:>14.0f}{peak / 1e6:>7.0f}{plan / peak - 1:>+6.0%}" for plan, peak in pairs)
            print(f"{name:<30}{''.join(cells)}", flush=True)
            worst = max(worst, *(abs(plan / peak - 1) for plan, peak in pairs))
    return int(worst > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
