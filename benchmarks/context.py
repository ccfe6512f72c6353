"""A rank's activation memory with `trainer.cp=4`, against a lone rank's, for one episode that fills a pack.

It is the most that torch's operators have allocated during a forward and backward pass, at the default settings.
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
from nibble.policy.settings import ModelSettings, ModelSpec
from nibble.rl.cluster.process import prepare_model_process
from nibble.trainer.objectives import cross_entropy
from nibble.trainer.settings import TrainerSettings

from support.contest import Scores, announce

TOKENS, CP, TARGET = 8192, 4, 0.35
_SIZES = dict(hidden_size=512, vocab_size=1024, num_attention_heads=8)
MODELS: dict[str, dict[str, Any]] = {
    "glm_moe_dsa": dict(num_key_value_heads=8, kv_lora_rank=128, index_topk=256, index_n_heads=4),
    "qwen3_moe": dict(num_key_value_heads=2, head_dim=64),
    "qwen3_5_text": dict(num_key_value_heads=2, linear_key_head_dim=64, linear_value_head_dim=64),
}


def activation_bytes(peers: Any, model: ModelSpec, cp: int) -> int:
    from nibble.trainer.trainer import Trainer

    trainer = Trainer(model, TrainerSettings(ranks=cp, cp=cp), 0, peers)
    ids = tuple(random.Random(0).choices(range(_SIZES["vocab_size"]), k=TOKENS + 1))
    with import_module("tests.support.training.allocations").Allocations() as allocations:
        trainer.forward_backward([Sample(ids, tuple(range(1, len(ids))))], cross_entropy)
    return int(allocations.peak_bytes)


def main(folder: Path) -> None:
    announce(f"Activations of an episode of {TOKENS:,} tokens")
    on_ranks, scores = import_module("tests.support.training.ranks").on_ranks, Scores()
    for kind, sizes in MODELS.items():
        stock = import_module("tests.support.models.stock_models").make_stock(kind, **_SIZES | sizes)
        stock.save_pretrained(folder / kind)
        prepare_base(model := resolve_model(ModelSettings(base=str(folder / kind))))
        alone, shared = (max(on_ranks(cp, activation_bytes, model, cp)) for cp in (1, CP))
        line = f"{kind}: {shared / 1e6:.0f} MB with cp {CP}, against {alone / 1e6:.0f} MB, or {shared / alone:.3f}x"
        scores.judge(f"{line}. Target {TARGET}x", shared < TARGET * alone)
    scores.finish()


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[1]))  # The ranks are started as the tests start them.
    prepare_model_process()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(XDG_CACHE_HOME=scratch, OMP_NUM_THREADS="1", HF_HUB_DISABLE_PROGRESS_BARS="1")
        main(Path(scratch))
