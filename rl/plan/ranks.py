"""What the trainer's ranks hold."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from nibble.policy.cuts import Cut, shape_of, whole
from nibble.policy.lora.factors import factor_cuts
from nibble.policy.names import layer_of
from nibble.rl.plan.activations import Pass
from nibble.rl.plan.layers import layer_shapes
from nibble.rl.plan.machine import GB
from nibble.rl.plan.outline import Outline
from nibble.trainer.parallel.layout import Layout

CUDA_BYTES = 2 * GB
COMMUNICATOR_BYTES, ALL_TO_ALL_BYTES = 484 * 2**20, 33 * GB // 10
"""As others have measured NCCL: a communicator of one rank, and what an all-to-all among 8 GPUs adds."""
CUDA_WASTE, MALLOC_WASTE = 0.2, 0.5
"""What an allocator may hold in freed blocks, as a share of what a pass allocates. glibc keeps those under 32 MB."""
PROCESS_BYTES = 85 * GB // 100
"""On a CPU: Python with torch, transformers, Megatron and Numba."""


def allowance(on_gpu: bool, pass_bytes: int) -> int:
    if not on_gpu:
        return PROCESS_BYTES + int(MALLOC_WASTE * pass_bytes)
    return CUDA_BYTES + int(CUDA_WASTE * pass_bytes)


@dataclass(frozen=True)
class RankMemory:
    rank: int
    base_bytes: int
    adapter_bytes: int
    gradient_bytes: int
    optimizer_bytes: int
    activation_bytes: int
    """Kept from forward to backward, for all the packs in the pipeline."""
    selection_bytes: int
    layer_bytes: int
    """What the layer at work adds."""
    dispatch_bytes: int
    """Within the layer at work, and without recompute partly within the kept activations."""
    logit_bytes: int
    sync_bytes: int
    nccl_bytes: int
    allowance_bytes: int

    @property
    def total_bytes(self) -> int:
        """A layer, the logits and a sync never have their temporaries at the same time."""
        in_a_pass = self.activation_bytes + self.selection_bytes + max(self.layer_bytes, self.logit_bytes)
        return self._held_bytes + max(in_a_pass, self.sync_bytes) + self.allowance_bytes

    @property
    def resting_bytes(self) -> int:
        """On a GPU, once it has given back the memory of its passes. It may still sync or save."""
        return self._held_bytes + self.sync_bytes + CUDA_BYTES

    @property
    def _held_bytes(self) -> int:
        return self.base_bytes + self.adapter_bytes + self.gradient_bytes + self.optimizer_bytes + self.nccl_bytes


@dataclass(frozen=True)
class _Held:
    """What does not depend on the length."""

    base_bytes: int
    factors_by_layer: Counter[int | None]
    """Elements."""
    owned: int
    """The elements whose optimizer state is on this rank."""
    of_the_teacher: int
    """Elements."""


class Ranks:
    """Counts one rank for each pipeline stage. The stage's others hold as much, or one word less."""

    def __init__(
        self, outline: Outline, with_entropy: bool, with_reference: bool = False, teacher: Outline | None = None
    ) -> None:
        """`teacher` is the same base with another adapter, which the ranks hold too."""
        self._adapters, self._teacher = 1 + with_reference, teacher
        self._outline, self._with_entropy, self._layers = outline, with_entropy, layer_shapes(outline.model.anatomy)
        self._everything = {name: whole(shape) for name, shape in outline.model.shapes.items()}
        self._factors = factor_cuts(outline.adapter, self._everything)
        self._held: dict[tuple[Layout, int], _Held] = {}
        self.whole_base_bytes = outline.base_bytes(self._everything)
        self.synced_by_layer = _by_layer(self._factors)
        """The elements of the adapter as it is sent and saved."""
        # All ranks, the pipeline, the gradients and their norm. Experts add one.
        self._groups_of_any_layout = 4 + any(layer.experts for layer in self._layers)

    def communicators(self, layout: Layout) -> int:
        """NCCL makes one for a group at its first collective, even if the group has only one rank."""
        sizes = layout.tp, layout.cp, layout.ep, layout.etp, layout.ep * layout.etp
        return self._groups_of_any_layout + sum(size > 1 for size in sizes)

    def least_bytes(self, layout: Layout, tokens: int) -> int:
        """A bound under the fullest rank's total, far cheaper to find than that."""
        one = Pass(self._outline, layout, tokens)
        kept = sum(one.hidden + one.selection(shape) // (layout.tp * layout.cp) for shape in self._layers) // layout.pp
        return self.whole_base_bytes // layout.ranks + kept + min(one.layer(shape).peak for shape in set(self._layers))

    def stages(self, layout: Layout, tokens: int, recompute: bool) -> list[RankMemory]:
        return [self.memory(layout, stage, tokens, recompute) for stage in range(layout.pp)]

    def fullest(self, layout: Layout, tokens: int, recompute: bool) -> RankMemory:
        return max(self.stages(layout, tokens, recompute), key=lambda stage: stage.total_bytes)

    def memory(self, layout: Layout, stage: int, tokens: int, recompute: bool) -> RankMemory:
        outline, rank = self._outline, (stage + 1) * layout.ranks // layout.pp - 1
        if (layout, rank) not in self._held:
            self._held[layout, rank] = self._count(layout, rank)
        held, one = self._held[layout, rank], Pass(outline, layout, tokens)
        shapes = [self._layers[layer] for layer in outline.model.stages(layout.pp)[stage]]
        blocks, packs = list(map(one.layer, shapes)), layout.pp - stage  # One forward, one backward.
        factors, layer_factors = held.factors_by_layer.total(), max(held.factors_by_layer.values(), default=0)
        cast = outline.activation_size * (outline.activation_size != outline.factor_size)  # A copy of each factor.

        if recompute:
            kept, layer = len(shapes) * one.hidden, max(block.peak for block in blocks) + layer_factors * cast
        else:
            kept = sum(block.saved for block in blocks) + factors * cast
            layer = max(block.peak - block.saved for block in blocks)
        layer += layer_factors * outline.activation_size  # Their gradients, before they join the fp32 buffer.
        kept, selections = (
            packs * (kept + one.hidden),
            packs * sum(map(one.selection, shapes)) // (layout.tp * layout.cp),
        )
        logits = one.logits(self._with_entropy) if stage == layout.pp - 1 else 0

        # A whole layer in fp32, beside the one before. On a CPU also its rounded copy, and that as a shard's bytes.
        sync = max(self.synced_by_layer.values(), default=0) * (8 + 2 * outline.factor_size * (not outline.on_gpu))
        traded = layout.ep, layout.cp, layout.tp if shapes[0].mixer.kind == "sparse_latent" else 1
        nccl = self.communicators(layout) * COMMUNICATOR_BYTES + ALL_TO_ALL_BYTES * sum(size > 1 for size in traded)
        return RankMemory(
            rank,
            held.base_bytes,
            adapter_bytes=(self._adapters * factors + held.of_the_teacher) * outline.factor_size,
            gradient_bytes=factors * 4,
            optimizer_bytes=held.owned * (8 if outline.factor_size == 4 else 12),  # An fp32 factor is its own master.
            activation_bytes=kept,
            selection_bytes=selections,
            layer_bytes=layer,
            dispatch_bytes=max(block.dispatch for block in blocks),
            logit_bytes=logits,
            sync_bytes=max(sync, 4 * held.owned * outline.on_gpu),  # On a GPU, AdamW takes all square roots at once.
            nccl_bytes=nccl * outline.on_gpu,
            allowance_bytes=allowance(outline.on_gpu, kept + selections + max(layer, logits)),
        )

    def _count(self, layout: Layout, rank: int) -> _Held:
        share = self._outline.model.share(layout, rank)
        factors, owned = self._outline.factors(share), 0.0
        for name, cut in factors.items():
            part, shape = shape_of(cut), shape_of(self._factors[name])
            is_per_expert = len(shape) == 3 and (shape[0] > 1 or part[1:] != shape[1:])
            owned += math.prod(part) / (layout.edp if is_per_expert else layout.dp * layout.cp)
        of_the_teacher = _by_layer(self._teacher.factors(share)).total() if self._teacher else 0
        return _Held(self._outline.base_bytes(share), _by_layer(factors), math.ceil(owned), of_the_teacher)


def _by_layer(factors: Mapping[str, Cut]) -> Counter[int | None]:
    sizes: Counter[int | None] = Counter()
    for name, cut in factors.items():
        sizes[layer_of(name)] += math.prod(shape_of(cut))
    return sizes
