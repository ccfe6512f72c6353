"""What one pass allocates, counted from the tensors that the layers make. Every linear is taken to have a LoRA."""

import math
from dataclasses import dataclass

from policy.names import layer_of
from rl.memory.outline import Outline
from trainer.layout import Layout

# By whether it is on a GPU. The modules that own these import torch, so a test keeps the two in step.
ATTENTION_CHUNK_BYTES = {False: 32 * 2**20, True: 2**30}
LOGITS_AT_ONCE = {False: 1 << 22, True: 1 << 27}

UNEVEN_ROUTING = 1.25
"""The busiest expert-parallel rank's rows, over an even share. It is an allowance: the data decides."""


@dataclass(frozen=True)
class Block:
    """An attention, an MLP or a whole layer."""

    saved: int
    """What autograd keeps from forward to backward."""
    peak: int
    """That, with the temporaries of its fullest moment."""
    dispatch: int = 0
    """The part of the peak that is copies of tokens on their way to and from experts."""


@dataclass(frozen=True)
class LayerShape:
    heads: int
    mlp_width: int
    """Of the dense MLP, or of the shared experts."""
    experts: int
    expert_width: int
    has_indexer: bool


def layer_shapes(outline: Outline) -> list[LayerShape]:
    config = outline.model.config
    widths, stacks, indexed = {}, {}, set()
    for name, shape in outline.model.shapes.items():
        if name.endswith("gate_proj.weight") and len(shape) == 3:
            stacks[layer_of(name)] = shape[:2]
        elif name.endswith("gate_proj.weight"):
            widths[layer_of(name)] = shape[0]
        elif ".indexer." in name:
            indexed.add(layer_of(name))
    return [
        LayerShape(config.num_attention_heads, widths.get(i, 0), *stacks.get(i, (0, 0)), has_indexer=i in indexed)
        for i in range(config.num_hidden_layers)
    ]


def head_dim(outline: Outline) -> int:
    config = outline.model.config
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


class Pass:
    """One pack of `tokens` on one rank. At its worst the pack is a single sample, with a target at every token."""

    def __init__(self, outline: Outline, layout: Layout, tokens: int) -> None:
        self._outline, self._layout, self._tokens = outline, layout, tokens
        self._config, self._size = outline.model.config, outline.activation_size
        self._own_tokens = math.ceil(tokens / layout.tp)
        self.hidden = self._own_tokens * self._config.hidden_size * self._size
        """A layer's input."""
        self._gathered = self.hidden * layout.tp * (layout.tp > 1)  # Around a tensor-parallel linear.

    def layer(self, shape: LayerShape) -> Block:
        attention, mlp, experts = self._blocks(shape)
        norm = 2 * self.hidden  # Its input, and its output, which a LoRA keeps.
        saved = attention.saved + mlp.saved + experts.saved
        # The attention's backward comes after the MLP's has freed what that saved.
        peak = max(attention.peak, norm + attention.saved + max(mlp.peak, mlp.saved + experts.peak))
        return Block(2 * norm + saved, norm + peak + 2 * self.hidden, experts.dispatch)  # With output and gradient.

    def inference_peak(self, shape: LayerShape) -> int:
        """A bound: without autograd, no block keeps anything while the next one works."""
        return max(block.peak for block in self._blocks(shape)) + 3 * self.hidden

    def selection(self, shape: LayerShape) -> int:
        """int32 `[tokens past top-k, top-k]`, whole on every tensor-parallel rank, and never recomputed."""
        top_k = self._config.index_topk if shape.has_indexer else 0
        return max(self._tokens - top_k, 0) * top_k * 4

    def logits(self, with_entropy: bool) -> int:
        words = math.ceil(self._config.vocab_size / self._layout.tp)
        rows = min(self._tokens, max(1, LOGITS_AT_ONCE[self._outline.on_gpu] // words))
        # Backward holds the fp32 logits, the target's gradient, and three steps of logsumexp's. Entropy adds two.
        chunk = rows * words * 4 * (7 if with_entropy else 5)
        return chunk + 3 * self.hidden * self._layout.tp  # The whole sequence: gathered, selected, and its gradient.

    def _blocks(self, shape: LayerShape) -> tuple[Block, Block, Block]:
        attention = self._latent_attention(shape) if hasattr(self._config, "kv_lora_rank") else self._attention(shape)
        return attention, self._mlp(shape), self._experts(shape)

    def _latent_attention(self, shape: LayerShape) -> Block:
        config, tokens, size = self._config, self._tokens, self._size
        heads, key = shape.heads // self._layout.tp, config.kv_lora_rank + config.qk_rope_head_dim
        query = config.qk_nope_head_dim + config.qk_rope_head_dim
        # For each head: the query, the absorbed query, the latent that it read, and the value.
        per_token = heads * (query + key + config.kv_lora_rank + config.v_head_dim) + key
        up_weights = 2 * heads * (config.qk_nope_head_dim + config.v_head_dim) * config.kv_lora_rank  # With LoRA.
        saved = (tokens * per_token + self._own_tokens * (2 * config.q_lora_rank + key) + up_weights) * size
        temporary = tokens * (heads * key * size + key * 4)  # The gradients of queries and keys.
        if shape.has_indexer and tokens > config.index_topk:
            # Its input, also in fp32, and its queries before, during and after their fp32 rotation.
            queries = config.index_n_heads * config.index_head_dim
            temporary = max(temporary, tokens * (config.hidden_size * (size + 4) + queries * (size + 8)))
        keys = min(tokens, config.index_topk)
        chunk = min(ATTENTION_CHUNK_BYTES[self._outline.on_gpu], 4 * tokens * (heads + key) * 2 * (keys + 2 * key))
        return Block(saved, saved + max(temporary + chunk, self._gathered))

    def _attention(self, shape: LayerShape) -> Block:
        head = self._tokens * head_dim(self._outline) * self._size // self._layout.tp
        queries, keys = shape.heads * head, self._config.num_key_value_heads * head
        has_norms = "model.layers.0.self_attn.q_norm.weight" in self._outline.model.shapes
        saved = 3 * queries + 2 * keys + (queries + keys) * has_norms  # q, k, v, and the output in two orders.
        return Block(saved, saved + 2 * queries + 2 * keys + self._gathered)

    def _mlp(self, shape: LayerShape) -> Block:
        inner = self._tokens * shape.mlp_width // self._layout.tp * self._size
        # Gate, up, SiLU, the product, and the copy of up to which Megatron adds an offset of 0.
        return Block(5 * inner, 7 * inner + self._gathered)  # With the gradients of gate and up.

    def _experts(self, shape: LayerShape) -> Block:
        if not shape.experts:
            return Block(0, 0)
        layout, width = self._layout, self._config.hidden_size * self._size
        sent = self._own_tokens * self._config.num_experts_per_tok
        received = int(sent * UNEVEN_ROUTING) if layout.ep > 1 else sent
        rows = received * layout.etp  # Every expert-tensor rank needs all the rows of its group.
        inner = rows * shape.expert_width // layout.etp * self._size
        # The rows; gate, SiLU, up and the product before and after weighting; the router's fp32 scores.
        saved = rows * width + 5 * inner + 3 * self._own_tokens * shape.experts * 4
        # The permuted and the exchanged tokens are still alive when down's output, its LoRA's and their sum are made.
        temporary = (sent + received * (layout.ep > 1) + 3 * rows) * width
        decoded = shape.expert_width // layout.etp * self._config.hidden_size * 4
        return Block(saved, saved + max(temporary, 2 * inner) + decoded, rows * width + temporary)
