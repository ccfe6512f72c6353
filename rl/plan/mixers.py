"""What each kind of attention, and a delta net, allocates in one pass."""

import math
from dataclasses import dataclass

from nibble.rl.plan.layers import LayerShape
from nibble.rl.plan.outline import Outline
from nibble.trainer.parallel.layout import Layout

# By whether it is on a GPU. The module that owns it imports torch, so a test keeps the two in step.
ATTENTION_CHUNK_BYTES = {False: 32 * 2**20, True: 2**30}
_SINK_CHANNELS, _GROUPED_MAX_DIM = 8, 256
_DELTA_CHUNK = 64


@dataclass(frozen=True)
class Block:
    """An attention, an MLP or a whole layer."""

    saved: int
    """What autograd keeps from forward to backward."""
    peak: int
    """That, with the temporaries of its fullest moment."""
    dispatch: int = 0
    """The part of the peak that is copies of tokens on their way to and from experts."""


class Mixers:
    """On one rank, which has a `tp`-th of the heads for a `cp`-th of the `tokens`, or trades that for as much."""

    def __init__(self, outline: Outline, layout: Layout, tokens: int) -> None:
        self._config, self._size, self._on_gpu = outline.model.config, outline.activation_size, outline.on_gpu
        self._tp, self._cp, self._length, self._tokens = layout.tp, layout.cp, tokens, math.ceil(tokens / layout.cp)
        self._hidden = self._config.hidden_size * self._size

    def block(self, shape: LayerShape) -> Block:
        """With its input, which the LoRAs keep."""
        kinds = {"attention": self._attention, "latent": self._latent, "sparse_latent": self._sparse_latent}
        heads, key_heads = (math.ceil(count / self._tp) for count in (shape.mixer.heads, shape.mixer.key_heads))
        if self._cp > 1:  # Key heads are repeated until the ranks divide them.
            key_heads = math.lcm(key_heads, self._cp)
        saved, temporary = kinds.get(shape.mixer.kind, self._delta_net)(shape, heads, key_heads)
        return Block(int(saved), int(saved + temporary))

    def _attention(self, shape: LayerShape, heads: int, key_heads: int) -> tuple[float, float]:
        mixer, size = shape.mixer, self._size
        queries, keys = heads * mixer.key_dim * size, key_heads * mixer.key_dim * size  # Bytes a token.
        window = mixer.window if mixer.window and mixer.window < self._length else 0
        dim = mixer.key_dim + _SINK_CHANNELS * shape.has_sinks
        if self._on_gpu and (window or dim > _GROUPED_MAX_DIM):  # That kernel takes no grouped keys.
            key_heads = heads
        # Queries, keys, values and the output. A block of a window also reads the block before, through a mask.
        kernel = (2 * dim * (heads + key_heads * (2 if window else 1)) + 2 * window) * size
        norms = sum((queries, keys, keys)[: shape.normed]) * 4 // size
        saved = self._hidden + norms + kernel + queries * (3 if shape.has_output_gate else 1)
        # In the pack's order, and as whole samples if the kernel gets them in blocks or with the sinks' channels.
        copies = 2 if window or shape.has_sinks else 1
        forward = max(copies * (queries + 2 * keys), queries + 2 * keys + 3 * self._hidden)
        return self._tokens * saved, self._tokens * max(forward, kernel)

    def _latent(self, shape: LayerShape, heads: int, key_heads: int) -> tuple[float, float]:
        """transformers expands the keys and values for each head, and the kernel has them at one size."""
        query, value, size = shape.mixer.key_dim, shape.mixer.value_dim, self._size
        saved = self._latent_bytes() + self._tokens * heads * (4 * max(query, value) + value) * size
        # The queries before and after their rotation, what kv_b_proj gives, and the keys.
        alive = heads * (4 * query + value) * size + self._hidden * (self._tp > 1)
        return saved, self._tokens * (alive + 3 * self._hidden)

    def _sparse_latent(self, shape: LayerShape, heads: int, key_heads: int) -> tuple[float, float]:
        config, tokens, length, size = self._config, self._tokens, self._length, self._size
        key, query = config.kv_lora_rank + config.qk_rope_head_dim, shape.mixer.key_dim
        # For each head: the query, the absorbed query, the latent that it read, and the value.
        per_token = heads * (query + key + config.kv_lora_rank + config.v_head_dim)
        if self._on_gpu and self._tp > 1:  # The fused kernel keeps its output, beside the copy that was traded back.
            per_token += heads * config.kv_lora_rank
        up_weights = heads * (config.qk_nope_head_dim + config.v_head_dim) * config.kv_lora_rank
        saved = self._latent_bytes() + (tokens * per_token + length * key + up_weights) * size
        # The gradients of queries and keys. Trading the queries' takes it as sent and as received.
        temporary = tokens * heads * key * size * (3 if self._tp > 1 else 1) + length * key * 4
        floats = (heads * self._tp + key) * 2 * (min(length, config.index_topk) + 2 * key)  # For a query of a chunk.
        own = tokens // self._tp
        if shape.has_indexer and length > config.index_topk:
            floats = max(floats, (config.index_n_heads + 1) * length)
            # Its input, also in fp32, and its queries before, during and after their fp32 rotation.
            queries = config.index_n_heads * config.index_head_dim
            temporary = max(temporary, own * (config.hidden_size * (size + 4) + queries * (size + 8)))
        chunk = min(ATTENTION_CHUNK_BYTES[self._on_gpu], 4 * own * floats)
        output = tokens * (heads * config.kv_lora_rank * size + self._hidden * (3 + (self._tp > 1)))
        return saved, max(temporary + chunk, output)

    def _latent_bytes(self) -> float:
        """Each down projection has its own copy of the rank's tokens. Their norms are of all the tokens."""
        config = self._config
        inputs = self._hidden * (2 / self._tp if self._tp > 1 else 1)
        return self._tokens * (inputs + ((config.q_lora_rank or 0) + config.kv_lora_rank) * (4 + self._size))

    def _delta_net(self, shape: LayerShape, heads: int, key_heads: int) -> tuple[float, float]:
        key, value, size = shape.mixer.key_dim, shape.mixer.value_dim, self._size
        channels, state = (2 * key_heads * key + heads * value) * size, key * value / _DELTA_CHUNK
        norm = heads * value * (3 * 4 + 2 * size)  # The gated one, which works in fp32.
        if self._on_gpu:  # flash-linear-attention keeps its inputs, and finds each chunk's state again in backward.
            rule: float = channels + heads * _DELTA_CHUNK * size
            temporary: float = 2 * heads * value * 4 + channels + heads * value * size + 3 * self._hidden
            temporary = max(temporary, heads * (3 * key + 6 * value + 2 * state) * size - norm)
        else:  # transformers' torch keeps every step, in fp32.
            rule = heads * (8 * key + 3 * value + 5 * _DELTA_CHUNK + state) * 4
            temporary = channels + heads * value * (size + 2 * 4) + 3 * self._hidden
        saved = self._hidden + 2 * channels + rule + norm  # The convolution keeps its input, and SiLU its output.
        return self._tokens * saved, self._tokens * temporary
