"""A model's LoRA factors, under their Hugging Face names."""

import itertools
import math
from collections.abc import Buffer, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from nibble.core.errors import InputError
from nibble.core.seeds import derive_seed
from nibble.policy.base.checkpoint import Base
from nibble.policy.cuts import Cut, Shape, shape_of, whole
from nibble.policy.layers.lora import Lora
from nibble.policy.lora.factors import adaptable, factor_cuts, twin_factors
from nibble.policy.lora.files import read_adapter, read_for_base
from nibble.policy.lora.shards import as_shard, checksum_of, factors_of, parts_of_shard
from nibble.policy.models.targets import any_target_of, is_embedding, learns
from nibble.policy.names import factor_name, layer_of
from nibble.policy.settings import AdapterSpec, ModelSpec, Target
from nibble.policy.tensor_files import LazyTensors

_CANARY_RMS = 0.7  # What a canary adds to a projection's outputs in all layers together, for inputs of RMS 1.
_CANARY_EMBEDDING_RMS = 0.02  # About an embedding's own. The first norm would hide the size of a far larger one.
KEY_HALF = "kv_b_proj's keys"
"""A canary of its own: a GPU's kernels apply these rows apart from the values', which would drown them."""


class Adapter:
    """Owns the factors. The trainer and the engine each place `loras` in their own wiring of the model.

    A rank that has only a `share` of the base has only the parts of the factors that go with it.
    """

    def __init__(
        self, base: Base, spec: AdapterSpec, dtype: torch.dtype, share: Mapping[str, Cut] | None = None
    ) -> None:
        everything = {name: whole(shape) for name, shape in base.shapes.items()}
        present = set(map(any_target_of, adaptable(everything)))
        if unmatched := [target for target in spec.settings.targets if target not in present]:
            raise InputError(
                f"the LoRA target {unmatched[0]} matches no module of {base.name}: set model.lora.targets to some of "
                f"{sorted(base.source.targets)}, or use an adapter that was made for this base"
            )
        self.dtype, self._config, self._family = dtype, base.config, base.source.family
        self.spec = replace(spec, model_type=self._family.model_type)
        self.shapes: dict[str, Shape] = {name: shape_of(cut) for name, cut in factor_cuts(spec, everything).items()}
        self.cuts, self.twins = factor_cuts(spec, share or everything), twin_factors(spec, self.shapes)
        self.frozen = {name for name in self.shapes if not learns(any_target_of(name.rsplit(".", 2)[0]))}
        """The factors that get no gradient, and must stay as they were imported."""
        self._factors: dict[str, nn.Parameter] = {}
        for name, cut in self.cuts.items():
            twin = self.twins.get(name)
            self._factors[name] = self._factors[twin] if twin else nn.Parameter(torch.zeros(shape_of(cut), dtype=dtype))
        self.loras = {
            module: Lora(
                self._factors[factor_name(module, "A")], self._factors[factor_name(module, "B")], self.scale_of(module)
            )
            for module in dict.fromkeys(name.rsplit(".", 2)[0] for name in self.cuts)
        }

    @staticmethod
    def of(
        base: Base,
        model: ModelSpec,
        dtype: torch.dtype,
        device: torch.device | str = "cpu",
        share: Mapping[str, Cut] | None = None,
    ) -> "Adapter":
        """All zeros. With `model.adapter` it has the same factors, whose values are checked but not loaded."""
        spec, tensors = AdapterSpec(model.lora), None
        if model.adapter:
            spec, tensors = read_for_base(model.adapter, base, share)
        with torch.device(device):
            adapter = Adapter(base, spec, dtype, share)
        if tensors is not None:
            for _ in adapter._checked(tensors, f"adapter {model.adapter}"):
                pass
        return adapter

    def parameters(self) -> dict[str, nn.Parameter]:
        """An A that routed gate and up share is listed under both names."""
        return self._factors

    def names_by_layer(self) -> Iterator[list[str]]:
        return (list(names) for _, names in itertools.groupby(self.shapes, layer_of))

    def random(
        self, seed: int, canary: tuple[Target, ...] = (), projection: str | None = None, size: float = 1.0
    ) -> Mapping[str, Tensor]:
        """A new adapter, whole. It changes nothing, except in the `canary` targets, or their `projection` alone."""
        layers = len({*map(layer_of, self.shapes)} - {None})
        kind = "kv_b_proj" if projection == KEY_HALF else projection

        def draw(name: str) -> Tensor:
            shape, module = self.shapes[name], name.rsplit(".", 2)[0]
            bound, is_target = shape[-1] ** -0.5, any_target_of(module) in canary
            if is_b := name == factor_name(module, "B"):
                if not is_target or kind not in (None, module.rpartition(".")[2]):
                    return torch.zeros(()).expand(shape)
                rms = _CANARY_EMBEDDING_RMS if is_embedding(module) else _CANARY_RMS
                bound *= 3 * size * rms / (1 if layer_of(name) is None else layers**0.5) / self.scale_of(module)
            elif projection and not is_target:  # Drawing a large model's takes seconds, and B is zero.
                return torch.zeros(()).expand(shape)
            elif is_embedding(module):  # An id picks one column of A, where a linear sums over them all.
                bound = 1.0
            generator = torch.Generator().manual_seed(derive_seed(seed, self.twins.get(name, name)))
            factor = torch.empty(shape).uniform_(-bound, bound, generator=generator)
            if is_b and projection == KEY_HALF:
                factor.unflatten(0, (self._config.num_attention_heads, -1))[:, self._config.qk_nope_head_dim :] = 0
            return factor

        return LazyTensors(self.shapes, draw)

    @torch.no_grad()
    def load(self, tensors: Mapping[str, Tensor], source: str) -> None:
        """From whole tensors."""
        for name, part in self._checked(tensors, source):
            self._factors[name].copy_(part, non_blocking=part.is_cpu)  # Or each copy would wait for the GPU.

    def read(self, folder: Path, mapped: bool = False) -> Mapping[str, Tensor]:
        """The whole tensors of a stored adapter for the same base."""
        return read_adapter(folder, self._family, mapped)

    def shards(self) -> Iterator[bytes]:
        return map(as_shard, self._layers())

    def load_shards(self, shards: Iterable[Buffer], source: str) -> None:
        self.load({name: value for shard in shards for name, value in factors_of(shard).items()}, source)

    def checksum(self) -> str:
        return checksum_of(part for layer in self._layers() for part in parts_of_shard(layer))

    def _layers(self) -> Iterator[Mapping[str, Tensor]]:
        return ({name: self._factors[name] for name in names} for names in self.names_by_layer())

    @contextmanager
    def scaled(self, factor: float) -> Iterator[None]:
        for lora in self.loras.values():
            lora.scale *= factor
        try:
            yield
        finally:
            for module, lora in self.loras.items():
                lora.scale = self.scale_of(module)

    def scale_of(self, module: str) -> float:
        rank, alpha = self.spec.rank_and_alpha(module)
        return alpha / rank

    def _checked(self, tensors: Mapping[str, Tensor], source: str) -> Iterator[tuple[str, Tensor]]:
        """The parts to hold. Refuses anything but one finite tensor of the right shape for every factor."""
        mend = "use an adapter that was made for this base and these model.lora settings"
        if missing := self.shapes.keys() - tensors.keys():
            raise InputError(
                f"{source} lacks {len(missing)} of {len(self.shapes)} tensors, such as {min(missing)}: {mend}"
            )
        if extra := tensors.keys() - self.shapes.keys():
            raise InputError(f"{source} has {len(extra)} tensors that fit no module, such as {min(extra)}: {mend}")
        for name, cut in self.cuts.items():
            if (tensor := tensors[name]).shape != self.shapes[name]:
                raise InputError(f"{source}: {name} is {list(tensor.shape)}, not {list(self.shapes[name])}: {mend}")
            if not tensor.is_floating_point() or tensor.element_size() < 2:
                raise InputError(f"{source}: {name} is {tensor.dtype}: use an adapter in bf16, fp16 or fp32")
            if not all(map(math.isfinite, (part := tensor[cut]).detach().aminmax())):  # Far faster than isfinite.
                raise InputError(f"{source}: {name} holds NaN or infinity: use an earlier copy")
            if (twin := self.twins.get(name)) and not torch.equal(part, tensors[twin][cut]):
                raise InputError(f"{source}: {name} differs from {twin}: routed gate and up must share one A")
            yield name, part


def check_stored(base: Base, folder: Path) -> None:
    """Refuse an adapter that does not fit the base, without making room for it."""
    Adapter.of(base, ModelSpec(base=base.name, adapter=folder), torch.float32, "meta")
