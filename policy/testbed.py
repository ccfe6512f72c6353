"""`tiny-glm`: a small random model of GLM-5.2's architecture, written as ModelOpt would export it.

Users' adapters depend on every weight and token here, so none of them may change.
"""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor
from transformers import GlmMoeDsaConfig, PreTrainedTokenizerFast

from policy import nvfp4
from policy.base import expert_name, logical_shapes
from policy.seeds import derive_seed

_SEED = 0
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
# SGLang needs these, and transformers does not write them.
_SERVING = {"moe_layer_freq": 1, "topk_method": "noaux_tc", "scoring_func": "sigmoid", "num_nextn_predict_layers": 0}
_MARIO_WORDS = [
    *("run", "jump", "walk", "wait", "left", "ground", "rising", "falling", ">"),
    *(f"speed:{speed}" for speed in range(-1, 5)),
    *(f"y:{height}" for height in range(10)),
    *(f"high:{height}" for height in "-1234"),
    *(f"at:{place}" for place in ("-", "above", "level", "below")),
    *(f"{thing}:{distance}" for thing in ("wall", "gap", "foe", "next") for distance in "-01234567"),
]


def write_testbed(folder: Path) -> None:
    """Make the folder whole or not at all, even if several processes try at once."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(dir=folder.parent, prefix=".draft-"))
    try:
        config = GlmMoeDsaConfig(**_SHAPE, **_SERVING, pad_token_id=0, bos_token_id=None, eos_token_id=1)  # type: ignore[arg-type]
        write_checkpoint(draft, config, {name: _draw(name, shape) for name, shape in logical_shapes(config).items()})
        _make_tokenizer().save_pretrained(draft)
        draft.chmod(0o755)
        draft.rename(folder)
    except OSError:
        if not folder.exists():
            raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def write_checkpoint(folder: Path, config: Any, weights: dict[str, Tensor]) -> None:
    """Store tensors named as in `logical_shapes`: routed experts in NVFP4, the rest as they are."""
    stored = {name: weight for name, weight in weights.items() if weight.ndim < 3}
    ignored = sorted(name.removesuffix(".weight") for name, weight in stored.items() if weight.ndim == 2)
    for name in weights.keys() - stored.keys():
        # SGLang's Marlin kernel needs one global scale for an expert's gate and up.
        sharing = {name.replace("gate_proj", "up_proj"), name.replace("up_proj", "gate_proj")}
        for expert, weight in enumerate(weights[name]):
            key = expert_name(name, expert)
            stored[f"{key}_scale_2"] = nvfp4.global_scale_for(*(weights[other][expert] for other in sharing))
            stored[key], stored[f"{key}_scale"] = nvfp4.encode(weight, stored[f"{key}_scale_2"])
            stored[key.removesuffix("weight") + "input_scale"] = torch.tensor(1.0)
    save_file(stored, folder / "model.safetensors", {"format": "pt"})

    scheme = {"quant_algo": "NVFP4", "group_size": nvfp4.BLOCK}
    described = json.loads(config.to_json_string()) | {
        "architectures": ["GlmMoeDsaForCausalLM"],
        "dtype": "bfloat16",
        "quantization_config": {"quant_method": "modelopt", **scheme, "ignore": ignored},
    }
    legacy = {"quantization": {**scheme, "kv_cache_quant_algo": None, "exclude_modules": ignored}}
    (folder / "config.json").write_text(json.dumps(described, indent=2))
    (folder / "hf_quant_config.json").write_text(json.dumps(legacy, indent=2))


def _draw(name: str, shape: tuple[int, ...]) -> Tensor:
    if name.endswith("e_score_correction_bias"):
        return torch.zeros(shape)
    if len(shape) == 1:
        return torch.full(shape, float(name.endswith("weight")), dtype=torch.bfloat16)
    # NumPy promises that RandomState's stream never changes. torch makes no such promise.
    normal = np.random.RandomState(derive_seed(_SEED, name) % 2**32).standard_normal(shape)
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
