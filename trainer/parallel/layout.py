"""Which rank holds which part of the model. It needs only a config, so it serves the planner and the ranks alike."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from nibble.core.errors import InputError
from nibble.policy.cuts import Cut, Shape, whole
from nibble.policy.models.anatomy import Anatomy
from nibble.policy.names import is_routed, layer_of
from nibble.policy.quant.formats import FORMATS

# Tensor parallelism cuts these modules by rows, these by columns, and these vectors, which have an entry for each head.
# Every rank has all of the rest.
BY_ROWS = (
    *("embed_tokens", "embed_tokens_per_layer", "lm_head", "gate_proj", "up_proj"),
    *("q_proj", "k_proj", "v_proj", "q_b_proj", "kv_b_proj"),
    *("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "in_proj_qkvz", "in_proj_ba"),
)
BY_COLUMNS = ("o_proj", "out_proj", "down_proj")
_BY_HEAD = ("sinks", "A_log", "dt_bias")


@dataclass(frozen=True)
class Layout:
    """A pipeline stage's ranks are `dp x cp x tp` for attention and MLPs, and `edp x ep x etp` for experts."""

    ranks: int = 1
    tp: int = 1
    pp: int = 1
    ep: int = 1
    etp: int = 1
    cp: int = 1

    @property
    def dp(self) -> int:
        return self.ranks // (self.tp * self.cp * self.pp)

    @property
    def edp(self) -> int:
        return self.ranks // (self.ep * self.etp * self.pp)

    def place(self, rank: int) -> "Place":
        """In Megatron's order."""
        pp, within = divmod(rank, self.ranks // self.pp)
        (others, tp), (experts, etp) = divmod(within, self.tp), divmod(within, self.etp)
        dp, cp = divmod(others, self.cp)
        return Place(tp=tp, cp=cp, dp=dp, pp=pp, etp=etp, ep=experts % self.ep, edp=experts // self.ep)

    def __str__(self) -> str:
        return " ".join(f"trainer.{key}={size}" for key, size in asdict(self).items())


@dataclass(frozen=True)
class Place:
    """One rank's index along each axis of a layout."""

    tp: int
    cp: int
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
class ModelGeometry:
    """What decides how ranks can divide a model."""

    anatomy: Anatomy
    formats: Mapping[str, str]
    """By logical name, the format of each tensor that is held in 4 bits."""

    @property
    def shapes(self) -> Mapping[str, Shape]:
        return self.anatomy.shapes

    @cached_property
    def config(self) -> Any:
        return SimpleNamespace(**self.anatomy.config)

    def stages(self, pp: int) -> list[range]:
        """The layers of each pipeline stage, as even as the family allows."""
        layers, starts, free = self.config.num_hidden_layers, [0], self.anatomy.stage_starts[1:]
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
            if name == "model.embed_tokens.weight":
                return place.pp == 0 or (is_last and self.config.tie_word_embeddings)
            return is_last if (layer := layer_of(name)) is None else layer in layers

        def cut(name: str, shape: Shape) -> Cut:
            parts = list(whole(shape))
            index, count = (place.etp, layout.etp) if is_routed(name) else (place.tp, layout.tp)
            if (axis := _cut_axis(name, shape)) is not None:
                parts[axis] = _part(shape[axis], index, count)
            if is_routed(name):
                parts[0] = _part(shape[0], place.ep, layout.ep)
            return tuple(parts)

        return {name: cut(name, shape) for name, shape in self.shapes.items() if is_held(name)}

    def check(self, layout: Layout) -> None:
        """Refuse an impossible layout, and name the nearest that works."""
        if obstacle := self.obstacle(layout):

            def distance(other: Layout) -> tuple[float, int]:
                pairs = zip(asdict(layout).values(), asdict(other).values(), strict=True)
                log_ratios = sum(abs(math.log(ours / theirs)) for ours, theirs in pairs)
                return round(log_ratios, 6), abs(other.ranks - layout.ranks)

            counts = {layout.ranks, layout.pp * math.lcm(layout.tp * layout.cp, layout.ep * layout.etp)}
            nearest = min((other for ranks in sorted(counts) for other in self.layouts(ranks, layout.cp)), key=distance)
            raise InputError(f"the trainer's layout is impossible, as {obstacle}. The nearest that works is {nearest}")

    def layouts(self, ranks: int, most_cp: int = 1) -> Iterator[Layout]:
        """Every one that works."""
        sizes = [size for size in range(1, ranks + 1) if ranks % size == 0]
        candidates = (
            Layout(ranks, *chosen)
            for chosen in itertools.product(*[sizes] * 4, (size for size in sizes if size <= most_cp))
        )
        return (layout for layout in candidates if self.obstacle(layout) is None)

    def obstacle(self, layout: Layout) -> str | None:
        attention = "tp x cp x pp" if layout.cp > 1 else "tp x pp", layout.tp * layout.cp * layout.pp
        for axes, size in (attention, ("ep x etp x pp", layout.ep * layout.etp * layout.pp)):
            if layout.ranks % size:
                return f"trainer.ranks is {layout.ranks}, not a multiple of {axes} = {size}"
        if layout.pp > len(starts := self.anatomy.stage_starts):
            return f"trainer.pp is {layout.pp}, and only {len(starts)} layers can start a stage"
        for mixer in set(self.anatomy.mixers):
            for heads, kind in ((mixer.heads, "heads"), (mixer.key_heads, "key heads")):
                if heads % layout.tp:
                    return f"trainer.tp is {layout.tp}, which does not divide the {heads} {kind} of a layer"
            if mixer.kind != "sparse_latent" and mixer.heads % (size := layout.tp * layout.cp):
                return f"trainer.tp x trainer.cp is {size}, which does not divide the {mixer.heads} heads of a layer"
        if layout.ep * layout.etp > 1 and not self.anatomy.top_k:
            return "the base has no routed experts for ep and etp"
        for name, shape in self.shapes.items():
            if is_routed(name) and shape[0] % layout.ep:
                return f"trainer.ep is {layout.ep}, which does not divide the {shape[0]} experts"
            key, count = ("etp", layout.etp) if is_routed(name) else ("tp", layout.tp)
            if count > 1 and layer_of(name) is not None and (misfit := self._misfit(name, shape, count)):
                return f"trainer.{key} is {count}, which {misfit}"
        return None

    def _misfit(self, name: str, shape: Shape, count: int) -> str | None:
        """Why a tensor cannot be cut into `count` parts."""
        if (axis := _cut_axis(name, shape)) is None:
            return None
        if shape[axis] % count:
            return f"does not divide {name}, {list(shape)}"
        form = self.formats.get(name)
        unbroken = math.prod(shape[axis:]) // count  # Weights in a row, in the stored order.
        if form and unbroken % (block := FORMATS[form].block):
            return f"cuts through the {form} blocks of {block} in {name}"
        return None


def _cut_axis(name: str, shape: Shape) -> int | None:
    """The axis that tensor parallelism cuts, or expert-tensor parallelism for routed experts."""
    module, tensor = name.split(".")[-2:]
    if module in BY_ROWS or tensor in _BY_HEAD:
        return int(is_routed(name))
    return len(shape) - 1 if module in BY_COLUMNS and tensor == "weight" else None


def _part(size: int, index: int, count: int) -> slice:
    """Only a vocabulary is ever cut unevenly."""
    return slice(size * index // count, size * (index + 1) // count)
