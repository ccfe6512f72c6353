"""What an engine keeps of the tokens that it has seen, on one of its GPUs."""

import math
from dataclasses import dataclass

from nibble.rl.plan.layers import LayerShape
from nibble.rl.plan.outline import Outline


@dataclass(frozen=True)
class Cache:
    """Bytes, over all layers."""

    token: int
    """In the layers that see every earlier token."""
    window_token: int
    """In those that have a window."""
    state: int
    """Of one request, in the delta nets."""


def cache_of(outline: Outline, layers: list[LayerShape], gpus: int, index_key_bytes: int) -> Cache:
    """Too few key heads are repeated. A latent cache has no heads, so every GPU holds all of it."""
    config, size = outline.model.config, outline.activation_size
    token = window_token = state = 0
    for shape in layers[: len(layers) - getattr(config, "num_kv_shared_layers", 0)]:
        mixer = shape.mixer
        heads, key_heads = math.ceil(mixer.heads / gpus), math.ceil(mixer.key_heads / gpus)
        if mixer.kind == "delta_net":  # Its matrices in fp32, and the convolution's last inputs.
            channels = 2 * key_heads * mixer.key_dim + heads * mixer.value_dim
            state += heads * mixer.key_dim * mixer.value_dim * 4 + channels * config.linear_conv_kernel_dim * size
        elif mixer.kind != "attention":
            token += (config.kv_lora_rank + config.qk_rope_head_dim) * size + shape.has_indexer * index_key_bytes
        elif mixer.window:
            window_token += key_heads * (mixer.key_dim + mixer.value_dim) * size
        else:
            token += key_heads * (mixer.key_dim + mixer.value_dim) * size
    return Cache(token, window_token, state)
