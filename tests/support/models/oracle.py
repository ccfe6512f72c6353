"""A GLM checkpoint, an adapter and their expected outputs, made without any of nibble's code.

The base is awkward on purpose: sharded across modules, with six experts, rows that end inside a kernel chunk,
a global scale of its own for every matrix, shared indexers, and an MTP layer to skip.
"""

import copy
import json

import torch
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import GlmMoeDsaConfig, GlmMoeDsaForCausalLM

VOCABULARY, TOP_K = 96, 16
ATTENTION = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"]


def decode_nvfp4(codes, scales, global_scale):
    values = unpack_fp4_from_uint8(codes, codes.shape[0], 2 * codes.shape[1], dtype=torch.float32)
    return values * (scales.float() * global_scale).repeat_interleave(16, dim=1)


def stored_in(folder):
    return {name: t.clone() for path in folder.glob("*.safetensors") for name, t in load_file(path).items()}


def as_served(model):
    """transformers has 1e-6 in MLA's two latent norms. SGLang and vLLM have the config's epsilon there."""
    for name, module in model.named_modules():
        if name.endswith((".q_a_layernorm", ".kv_a_layernorm")):
            module.variance_epsilon = model.config.get_text_config().rms_norm_eps
    return model


def stock_model_of(folder):
    """transformers' own model in fp32, holding what a ModelOpt checkpoint decodes to."""
    config = GlmMoeDsaConfig.from_pretrained(folder)
    del config.quantization_config
    stored = stored_in(folder)
    model = as_served(GlmMoeDsaForCausalLM(config).float().eval())

    def decoded(name):
        return decode_nvfp4(*(stored[f"{name}.weight{suffix}"] for suffix in ("", "_scale", "_scale_2")))

    for name, tensor in model.state_dict().items():
        module, _, fused = name.rpartition(".")
        if tensor.ndim == 3:
            parts = ["gate_proj", "up_proj"] if fused == "gate_up_proj" else ["down_proj"]
            for expert in range(len(tensor)):
                tensor[expert] = torch.cat([decoded(f"{module}.{expert}.{part}") for part in parts])
        else:
            tensor.copy_(stored[name])
    return model


@torch.no_grad()
def logprobs_of(model, ids, temperature=1.0):
    tokens = torch.tensor(ids)
    logits = model(tokens[None], use_cache=False).logits[0, :-1]
    return (logits / temperature).log_softmax(-1).gather(1, tokens[1:, None])[:, 0]


def random_ids(length, seed, vocabulary=VOCABULARY):
    return tuple(torch.randint(vocabulary, (length,), generator=torch.Generator().manual_seed(seed)).tolist())


class Oracle:
    def __init__(self, folder):
        torch.manual_seed(0)
        self.base, self.adapter = folder / "base", folder / "adapter"
        _write_base(self.base)
        self.stock = stock_model_of(self.base)
        self.peft = get_peft_model(
            copy.deepcopy(self.stock),
            LoraConfig(
                r=4,
                lora_alpha=12,
                target_modules=[*ATTENTION, *_mlp_modules(self.stock)],
                target_parameters=["mlp.experts.gate_up_proj", "mlp.experts.down_proj"],
            ),
        ).eval()
        for parameter in self.peft.parameters():
            if parameter.requires_grad:
                parameter.data = (0.08 * torch.randn_like(parameter)).bfloat16().float()
        self.peft.save_pretrained(self.adapter, save_embedding_layers=False)

    def save_gradient_as_adapter(self, loss_of, folder):
        """PEFT's gradient of `loss_of(model)`, stored by PEFT in place of the weights."""
        model = copy.deepcopy(self.peft)
        loss = loss_of(model)
        loss.backward()
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data = parameter.grad
        model.save_pretrained(folder, save_embedding_layers=False)
        return loss.item()


def _mlp_modules(model):
    return [name for name, module in model.named_modules() if ".mlp." in name and isinstance(module, torch.nn.Linear)]


def _write_base(folder):
    config = GlmMoeDsaConfig(
        vocab_size=VOCABULARY,
        hidden_size=80,
        intermediate_size=112,
        moe_intermediate_size=48,
        num_hidden_layers=4,
        first_k_dense_replace=1,
        n_routed_experts=6,
        num_experts_per_tok=2,
        num_attention_heads=4,
        num_key_value_heads=4,
        q_lora_rank=40,
        kv_lora_rank=32,
        qk_nope_head_dim=24,
        qk_rope_head_dim=8,
        v_head_dim=16,
        index_topk=TOP_K,
        index_head_dim=16,
        index_n_heads=24,
        indexer_types=["full", "shared", "full", "shared"],
        rope_parameters={"rope_type": "default", "rope_theta": 1000.0},
    )
    tensors = {"model.layers.4.eh_proj.weight": torch.zeros(2, 2)}
    for name, tensor in GlmMoeDsaForCausalLM(config).state_dict().items():
        module, _, fused = name.rpartition(".")
        if tensor.ndim < 3:
            tensors[name] = (0.1 * torch.randn_like(tensor) + name.endswith("norm.weight")).bfloat16()
            continue
        parts = ["gate_proj", "up_proj"] if fused == "gate_up_proj" else ["down_proj"]
        n_out, n_in = tensor.shape[1] // len(parts), tensor.shape[2]
        for key in (f"{module}.{expert}.{part}" for expert in range(len(tensor)) for part in parts):
            tensors[f"{key}.weight"] = torch.randint(256, (n_out, n_in // 2), dtype=torch.uint8)
            tensors[f"{key}.weight_scale"] = (448 * torch.rand(n_out, n_in // 16)).to(torch.float8_e4m3fn)
            tensors[f"{key}.weight_scale_2"] = 1e-4 * (1 + torch.rand(()))
            tensors[f"{key}.input_scale"] = torch.ones(())

    config.quantization_config = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    config.save_pretrained(folder)
    save_sharded(folder, tensors)


def save_sharded(folder, tensors):
    """In place of the folder's weights, with no regard to modules."""
    for path in folder.glob("*.safetensors"):
        path.unlink()
    shard_of = {name: f"model-{index % 3}.safetensors" for index, name in enumerate(tensors)}
    for shard in set(shard_of.values()):
        save_file({name: tensors[name] for name in tensors if shard_of[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
