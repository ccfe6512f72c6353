"""What one pass allocates, counted from the tensors that the layers make. Every linear is taken to have a LoRA."""

import math

from nibble.rl.plan.layers import LayerShape
from nibble.rl.plan.mixers import Block, Mixers
from nibble.rl.plan.outline import Outline
from nibble.trainer.parallel.layout import Layout

# The modules that own these import torch, so a test keeps the two in step.
LOGITS_AT_ONCE = {False: 1 << 22, True: 1 << 27}  # By whether it is on a GPU.
EXPERT_SLICE_BYTES = 8 << 20

UNEVEN_ROUTING = 1.25
"""The busiest expert-parallel rank's rows, over an even share. It is an allowance: the data decides."""


class Pass:
    """One pack of `tokens` on one rank. At its worst the pack is a single sample, with a target at every token."""

    def __init__(self, outline: Outline, layout: Layout, tokens: int) -> None:
        self._outline, self._layout, self._length = outline, layout, tokens
        self._tokens = math.ceil(tokens / layout.cp)
        self._config, self._size = outline.model.config, outline.activation_size
        self._own_tokens, self._mixers = math.ceil(self._tokens / layout.tp), Mixers(outline, layout, tokens)
        self.hidden = self._own_tokens * self._config.hidden_size * self._size
        """A layer's input."""
        self._norm = self.hidden * 4 // self._size  # transformers' RMSNorm keeps its input in fp32.

    def layer(self, shape: LayerShape) -> Block:
        mixer, mlp, experts = self._blocks(shape)
        saved = shape.norms * self._norm + mixer.saved + mlp.saved + experts.saved
        # The mixer's backward comes after the MLP's has freed what that saved. A norm's makes three fp32 copies.
        second_half = max(mlp.peak - mlp.saved - experts.saved, experts.peak - experts.saved, 3 * self._norm)
        peak = max(self._norm + mixer.peak, saved + second_half)
        # With the residual and the gradient, which backward may gather before it has the layer computed again.
        around = self.hidden * (2 + self._layout.tp * (self._layout.tp > 1))
        return Block(saved, peak + around, experts.dispatch)

    def inference_peak(self, shape: LayerShape) -> int:
        """A bound: without autograd, no block keeps anything while the next one works."""
        return max(block.peak for block in self._blocks(shape)) + 3 * self.hidden

    def selection(self, shape: LayerShape) -> int:
        """int32 `[tokens past top-k, top-k]`, for all the ranks that share the pack. It is never recomputed."""
        top_k = self._config.index_topk if shape.has_indexer else 0
        return max(self._length - top_k, 0) * top_k * 4

    def logits(self, with_entropy: bool) -> int:
        words = math.ceil(self._config.vocab_size / self._layout.tp)
        rows = min(self._tokens, max(1, LOGITS_AT_ONCE[self._outline.on_gpu] // words))
        # Backward holds the fp32 logits, the target's gradient, and three steps of logsumexp's. Entropy adds two.
        copies = 5 + 2 * with_entropy + bool(getattr(self._config, "final_logit_softcapping", None))
        # The whole sequence: gathered, selected, and its gradient.
        return rows * words * 4 * copies + 3 * self.hidden * self._layout.tp

    def _blocks(self, shape: LayerShape) -> tuple[Block, Block, Block]:
        return self._mixers.block(shape), self._mlp(shape), self._experts(shape)

    def _mlp(self, shape: LayerShape) -> Block:
        if not shape.mlp_width:
            return Block(0, 0)
        inner, gathered = self._tokens * shape.mlp_width // self._layout.tp * self._size, self.hidden * self._layout.tp
        saved = gathered + 4 * inner  # Its input, gate, the activation, up and the product.
        # Down's output, its LoRA's and their sum, or in backward the like for its input.
        return Block(saved, saved + max(3 * gathered, 2 * inner + gathered))

    def _experts(self, shape: LayerShape) -> Block:
        if not shape.experts:
            return Block(0, 0)
        layout, hidden = self._layout, self._config.hidden_size
        sent, width = self._own_tokens * self._outline.model.anatomy.top_k, hidden * self._size
        received = int(sent * UNEVEN_ROUTING) if layout.ep > 1 else sent
        rows = received * layout.etp  # Every expert-tensor rank needs all the rows of its group.
        inner = rows * shape.expert_width // layout.etp * self._size
        # The rows; gate, SiLU, up and the product before and after weighting; the router's fp32 scores.
        saved = rows * width + 5 * inner + 3 * self._own_tokens * shape.experts * 4
        made = 3 * rows * width  # Down's output, its LoRA's and their sum.
        if shape.has_expert_biases:  # Each row has a copy of down's, which is weighted in fp32. Clamps keep more too.
            saved, made = saved + rows * width + 3 * inner, rows * (2 * width + hidden * 4)
        backward = inner + 2 * inner * 4 // self._size  # The product's gradient, and two more in fp32.
        if not self._outline.on_gpu and self._size == 4 and rows * width > EXPERT_SLICE_BYTES:
            made = backward = 0  # They are of one slice at a time.
        # The output in two orders, beside what comes back from the other ranks. Backward finds the gradient of what
        # was sent before it has the layer computed again.
        temporary = max(made, (2 * rows + 2 * sent * (layout.ep > 1)) * width) + sent * width
        decoded = shape.expert_width // layout.etp * hidden * 4
        return Block(saved, saved + max(temporary, backward) + decoded, rows * width + temporary)
