"""Which rank holds which part of the model. It needs only a config, so it serves the planner and the ranks alike."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from policy.cuts import Cut, Shape, whole
from policy.errors import InputError
from policy.names import layer_of

# Tensor parallelism cuts these by rows, and these by columns. Every rank has the whole of anything else.
_BY_ROWS = ("embed_tokens", "lm_head", "q_proj", "k_proj", "v_proj", "q_b_proj", "kv_b_proj", "gate_proj", "up_proj")
_BY_COLUMNS = ("o_proj", "down_proj")


@dataclass(frozen=True)
class Layout:
    """Within a pipeline stage, the ranks are `dp x tp` for attention and MLPs, and `edp x ep x etp` for experts."""

    ranks: int = 1
    tp: int = 1
    pp: int = 1
    ep: int = 1
    etp: int = 1

    @property
    def dp(self) -> int:
        return self.ranks // (self.tp * self.pp)

    @property
    def edp(self) -> int:
        return self.ranks // (self.ep * self.etp * self.pp)

    def place(self, rank: int) -> "Place":
        """In Megatron's order."""
        pp, within = divmod(rank, self.ranks // self.pp)
        (dp, tp), (experts, etp) = divmod(within, self.tp), divmod(within, self.etp)
        return Place(tp=tp, dp=dp, pp=pp, etp=etp, ep=experts % self.ep, edp=experts // self.ep)

    def __str__(self) -> str:
        return " ".join(f"trainer.{key}={size}" for key, size in asdict(self).items())


@dataclass(frozen=True)
class Place:
    """One rank's index along each axis of a layout."""

    tp: int
    dp: int
    pp: int
    etp: int
    ep: int
    edp: int


@dataclass(frozen=True)
class Peers:
    """How a rank finds the others."""

    rank: int
    meeting_file: Path
    """One that all can see. Meeting in a file opens no port."""
    on_one_node: bool


@dataclass(frozen=True)
class Divisible:
    """What decides how a model can be divided."""

    config: Any
    """transformers'."""
    shapes: Mapping[str, Shape]
    """Of the logical tensors."""
    expert_format: str
    """`nvfp4`, `nf4` or `none`."""

    def stages(self, pp: int) -> list[range]:
        """The layers of each pipeline stage, as even as the shared indexers allow."""
        layers, starts, free = self.config.num_hidden_layers, [0], self.stage_starts()[1:]
        for left in range(pp - 1, 0, -1):
            ideal = starts[-1] + (layers - starts[-1]) / (left + 1)
            starts.append(min(free[: len(free) - left + 1], key=lambda start: abs(start - ideal)))
            free = free[free.index(starts[-1]) + 1 :]
        return [range(*pair) for pair in itertools.pairwise([*starts, layers])]

    def share(self, layout: Layout, rank: int) -> dict[str, Cut]:
        """The tensors that a rank holds, and which part of each."""
        place = layout.place(rank)
        layers, is_last = self.stages(layout.pp)[place.pp], place.pp == layout.pp - 1

        def is_held(name: str) -> bool:
            if "embed_tokens" in name:
                return place.pp == 0 or (is_last and self.config.tie_word_embeddings)
            return is_last if (layer := layer_of(name)) is None else layer in layers

        def cut(name: str, shape: Shape) -> Cut:
            parts = list(whole(shape))
            index, count = (place.etp, layout.etp) if len(shape) == 3 else (place.tp, layout.tp)
            if (axis := cut_axis(name, shape)) is not None:
                parts[axis] = _part(shape[axis], index, count)
            if len(shape) == 3:
                parts[0] = _part(shape[0], place.ep, layout.ep)
            return tuple(parts)

        return {name: cut(name, shape) for name, shape in self.shapes.items() if is_held(name)}

    def check(self, layout: Layout) -> None:
        """Refuse an impossible layout, and name the nearest that works."""
        if obstacle := self.obstacle(layout):

            def distance(other: Layout) -> tuple[float, int]:
                pairs = zip(asdict(layout).values(), asdict(other).values(), strict=True)
                return round(sum(abs(math.log(ours / theirs)) for ours, theirs in pairs), 6), abs(
                    other.ranks - layout.ranks
                )

            counts = {layout.ranks, layout.pp * math.lcm(layout.tp, layout.ep * layout.etp)}
            nearest = min((other for ranks in sorted(counts) for other in self.layouts(ranks)), key=distance)
            raise InputError(f"the trainer's layout is impossible, as {obstacle}. The nearest that works is {nearest}")

    def layouts(self, ranks: int) -> Iterator[Layout]:
        """Every one that works."""
        sizes = [size for size in range(1, ranks + 1) if ranks % size == 0]
        candidates = (Layout(ranks, *chosen) for chosen in itertools.product(sizes, repeat=4))
        return (layout for layout in candidates if self.obstacle(layout) is None)

    def obstacle(self, layout: Layout) -> str | None:
        for axes, size in (("tp x pp", layout.tp * layout.pp), ("ep x etp x pp", layout.ep * layout.etp * layout.pp)):
            if layout.ranks % size:
                return f"trainer.ranks is {layout.ranks}, not a multiple of {axes} = {size}"
        if layout.pp > len(starts := self.stage_starts()):
            return f"trainer.pp is {layout.pp}, and only {len(starts)} layers can start a stage"
        for key in ("num_attention_heads", "num_key_value_heads"):
            if (heads := getattr(self.config, key)) % layout.tp:
                return f"trainer.tp is {layout.tp}, which does not divide {key} = {heads}"
        has_experts = False
        for name, shape in self.shapes.items():
            if len(shape) == 3:
                has_experts = True
                if obstacle := self._expert_obstacle(layout, name, shape):
                    return obstacle
            elif layer_of(name) is not None and (axis := cut_axis(name, shape)) is not None and shape[axis] % layout.tp:
                return f"trainer.tp is {layout.tp}, which does not divide {name}, {list(shape)}"
        return (
            "the base has no routed experts for ep and etp" if layout.ep * layout.etp > 1 and not has_experts else None
        )

    def _expert_obstacle(self, layout: Layout, name: str, shape: Shape) -> str | None:
        experts, _, n_in = shape
        axis = cut_axis(name, shape) or 0
        if experts % layout.ep:
            return f"trainer.ep is {layout.ep}, which does not divide the {experts} experts"
        if shape[axis] % layout.etp:
            return f"trainer.etp is {layout.etp}, which does not divide {name}, {list(shape)}"
        block = {"nvfp4": 16, "nf4": 64}.get(self.expert_format, 1)
        unbroken = shape[axis] // layout.etp * (n_in if axis == 1 else 1)  # Weights in a row, in the stored order.
        if layout.etp > 1 and unbroken % block:
            return (
                f"trainer.etp is {layout.etp}, which cuts through the {self.expert_format} blocks of {block} in {name}"
            )
        return None

    def stage_starts(self) -> list[int]:
        """A layer that borrows its sparse attention's index must be on the stage that computes it."""
        kinds = getattr(self.config, "indexer_types", None) or ["full"] * self.config.num_hidden_layers
        return [layer for layer, kind in enumerate(kinds) if kind == "full" or layer == 0]


def cut_axis(name: str, shape: Shape) -> int | None:
    """The axis that tensor parallelism cuts, or expert-tensor parallelism in a stack of experts."""
    module = name.split(".")[-2]
    if module in _BY_ROWS:
        return max(len(shape) - 2, 0)
    return len(shape) - 1 if module in _BY_COLUMNS and len(shape) > 1 else None


def _part(size: int, index: int, count: int) -> slice:
    """Only a vocabulary is ever cut unevenly."""
    return slice(size * index // count, size * (index + 1) // count)
