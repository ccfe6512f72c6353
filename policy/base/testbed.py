"""`tiny-glm`: a small random model of GLM-5.2's architecture. It is made in bf16, and quantized like any other.

Users' adapters depend on every weight and token here, so none of them may change.
"""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor
from transformers import GlmMoeDsaConfig, PreTrainedTokenizerFast

from nibble.core.drafts import write_folder
from nibble.core.seeds import derive_seed
from nibble.policy.models.registry import family_of
from nibble.policy.models.skeleton import anatomy_of, empty_model
from nibble.policy.tensor_files import write_tensors

_SEED, _FAMILY = 0, family_of("glm_moe_dsa")
# The base is frozen, so it must start large enough for an adapter to make confident logits.
_WEIGHT_STD, _HEAD_STD = 0.125, 0.31
_SHAPE: dict[str, Any] = dict(
    vocab_size=448,
    hidden_size=64,
    intermediate_size=128,
    moe_intermediate_size=32,
    num_hidden_layers=2,
    first_k_dense_replace=1,
    n_routed_experts=8,
    num_experts_per_tok=2,
    num_attention_heads=4,
    num_key_value_heads=4,
    q_lora_rank=32,
    kv_lora_rank=32,
    qk_nope_head_dim=8,
    qk_rope_head_dim=8,
    v_head_dim=16,
    index_topk=16,
    index_head_dim=16,
    index_n_heads=32,  # With few heads, many scores are exactly 0 and the top-k is decided by ties.
    max_position_embeddings=65536,
)
_MARIO_WORDS = [
    *("run", "jump", "walk", "wait", "left", "ground", "rising", "falling", ">"),
    *(f"speed:{speed}" for speed in range(-1, 5)),
    *(f"y:{height}" for height in range(10)),
    *(f"high:{height}" for height in "-1234"),
    *(f"at:{place}" for place in ("-", "above", "level", "below")),
    *(f"{thing}:{distance}" for thing in ("wall", "gap", "foe", "next") for distance in "-01234567"),
]


def write_testbed(folder: Path) -> None:
    write_folder(folder, {"testbed": _SEED}, _fill)


def lasting_normal(seed: int, shape: int | tuple[int, ...]) -> np.ndarray:
    """NumPy promises that RandomState's stream never changes. torch makes no such promise."""
    return np.random.RandomState(seed % 2**32).standard_normal(shape)


def _fill(draft: Path) -> None:
    keys = _SHAPE | _FAMILY.serving.keys
    keys["architectures"] = ["GlmMoeDsaForCausalLM"]
    keys |= {"dtype": "bfloat16", "num_nextn_predict_layers": 0, "pad_token_id": 0, "bos_token_id": None}
    config = GlmMoeDsaConfig(**keys, eos_token_id=1)
    tensors = {}
    for name, shape in anatomy_of(empty_model(config)).shapes.items():
        if len(shape) < 3:
            tensors[name] = _draw(name, shape)
        else:
            experts = enumerate(_draw(name, shape))
            tensors |= {_FAMILY.expert_name(name, index): one.clone() for index, one in experts}
    write_tensors(draft / "model.safetensors", tensors)
    config.save_pretrained(draft)
    _make_tokenizer().save_pretrained(draft)


def _draw(name: str, shape: tuple[int, ...]) -> Tensor:
    if name.endswith("e_score_correction_bias"):
        return torch.zeros(shape)
    if len(shape) == 1:
        return torch.full(shape, float(name.endswith("weight")), dtype=torch.bfloat16)
    normal = lasting_normal(derive_seed(_SEED, name), shape)
    return torch.from_numpy(normal * (_HEAD_STD if name == "lm_head.weight" else _WEIGHT_STD)).float().bfloat16()


def _make_tokenizer() -> Any:
    """Bytes, plus each of Mario's words with and without a space before it. Decoding gives the text back."""
    pieces = ["<pad>", "<eos>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens([AddedToken(space + word, normalized=False) for word in _MARIO_WORDS for space in ("", " ")])
    tokenizer.add_tokens([f"<unused{index}>" for index in range(tokenizer.get_vocab_size(), _SHAPE["vocab_size"])])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>", eos_token="<eos>")
