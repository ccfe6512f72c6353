"""The proofs on a real SGLang server of two ranks, each of which holds its own part of the adapter."""

import shutil
from contextlib import closing

import pytest
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

from nibble.core.errors import CheckFailed
from nibble.rollout.settings import RolloutSettings
from tests.support.builders import make_trainer, model_settings, tiny_glm
from tests.support.engines.sglang_servers import Proxy, users_server
from tests.support.engines.sync_faults import inject, rewrite
from tests.support.local import LocalTrainer, local_rollouts

pytestmark = pytest.mark.slow


def qwen_with_one_key_head(folder):
    """Both ranks hold that head."""
    sizes = {"hidden_size": 64, "moe_intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 1}
    config = Qwen3MoeConfig(vocab_size=448, num_hidden_layers=2, num_experts=4, num_experts_per_tok=2, **sizes)
    Qwen3MoeForCausalLM(config).save_pretrained(folder)
    for path in tiny_glm().glob("tokenizer*"):
        shutil.copy(path, folder)
    return folder


def last_row_changed(path, body, forward, past):
    def change(tensors):
        for name, tensor in tensors.items():
            if name.endswith("layers.1.mlp.experts.up_proj.lora_B.weight"):
                tensor[-1, -1] *= 1.01
        return tensors

    if path == "/load_lora_adapter":
        rewrite(body["lora_path"], change)
    return forward(body)


@pytest.mark.parametrize(
    ("make_base", "experts"), [(lambda folder: "tiny-glm", "shared_outer"), (qwen_with_one_key_head, "per_expert")]
)
def test_each_rank_proves_its_own_part(tmp_path, make_base, experts):
    lora = {"rank": 8, "alpha": 20, "experts": experts}  # A scale of 2.5 rounds the experts' B.
    model = model_settings(make_base(tmp_path), dtype="bf16", device="cpu", lora=lora)
    trainer = LocalTrainer(make_trainer(model))
    with users_server(model, sglang={"flags": ["--tp-size", "2"]}) as (server, _), closing(Proxy(server.url)) as proxy:
        inject(proxy, last_row_changed, at="v2")
        settings = RolloutSettings(engine="sglang", sglang={"urls": [proxy.url]})
        with local_rollouts(model, settings, server.keys) as rollouts:
            trainer.load_canary(model.lora.targets)
            rollouts.publish(trainer, "v1")
            assert rollouts.workers[0].engine.reads_back
            with pytest.raises(CheckFailed, match=r"rank 1 .*: 1 of .*layers\.1\.mlp\.experts\.up_proj\.lora_B"):
                rollouts.publish(trainer, "v2")
