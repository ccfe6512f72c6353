"""A model's LoRA factors, under their Hugging Face names."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from policy.adapter_files import read_for_base
from policy.base import Base
from policy.errors import InputError
from policy.lora import Lora
from policy.names import factor_name, layer_of, target_of
from policy.seeds import derive_seed
from policy.settings import AdapterSpec, ModelSettings, Target

_CANARY_RMS = 0.5  # What a canary adds to a projection's output, for an input of RMS 1.


class Adapter:
    """Owns the factors. The trainer and the engine each place `loras` in their own wiring of the model."""

    def __init__(self, base: Base, spec: AdapterSpec, dtype: torch.dtype) -> None:
        self.spec = spec
        if unmatched := [target for target in spec.settings.targets if target not in base.source.targets]:
            raise InputError(
                f"the LoRA target {unmatched[0]} matches no module of {base.name}: set model.lora.targets to some of "
                f"{sorted(base.source.targets)}, or use an adapter that was made for this base"
            )
        self.loras: dict[str, Lora] = {}
        for module, shape in base.matrices().items():
            if module in spec.modules if spec.modules else target_of(module) in spec.settings.targets:
                self.loras[module] = self._make_lora(module, shape, dtype)

    @staticmethod
    def of(base: Base, model: ModelSettings, dtype: torch.dtype, device: str = "cpu") -> "Adapter":
        """All zeros. With a warm start it has that adapter's factors, whose values are checked but not loaded."""
        spec, tensors = AdapterSpec(model.lora), None
        if model.warm_start:
            spec, tensors = read_for_base(Path(model.warm_start), base.matrices())
        with torch.device(device):
            adapter = Adapter(base, spec, dtype)
        if tensors is not None:
            adapter.check(tensors, f"adapter {model.warm_start}")
        return adapter

    def _make_lora(self, module: str, shape: tuple[int, ...], dtype: torch.dtype) -> Lora:
        *experts, n_out, n_in = shape
        rank, alpha = self.spec.rank_and_alpha(module)
        a_experts = b_experts = experts
        if experts and self.spec.settings.experts == "shared_outer":
            a_experts, b_experts = (experts, [1]) if module.endswith("down_proj") else ([1], experts)
        if experts and module.endswith("up_proj") and self.spec.shares_gate_up_a:
            a = self.loras[module.removesuffix("up_proj") + "gate_proj"].a
        else:
            a = nn.Parameter(torch.zeros(*a_experts, rank, n_in, dtype=dtype))
        return Lora(a, nn.Parameter(torch.zeros(*b_experts, n_out, rank, dtype=dtype)), alpha / rank)

    def parameters(self) -> dict[str, nn.Parameter]:
        """An A that routed gate and up share is listed under both names."""
        return {
            factor_name(module, letter): factor
            for module, lora in self.loras.items()
            for letter, factor in (("A", lora.a), ("B", lora.b))
        }

    def random(self, seed: int, canary: tuple[Target, ...] = ()) -> dict[str, Tensor]:
        """A new adapter. It changes nothing, except that the `canary` targets change the model a lot."""
        drawn: dict[Tensor, Tensor] = {}
        for name, factor in self.parameters().items():
            generator = torch.Generator().manual_seed(derive_seed(seed, name))
            bound = factor.shape[-1] ** -0.5
            if name.endswith("lora_B.weight"):
                module = name.removesuffix(".lora_B.weight")
                bound *= 3 * _CANARY_RMS / self.loras[module].scale if target_of(module) in canary else 0.0
            drawn.setdefault(factor, torch.empty(factor.shape).uniform_(-bound, bound, generator=generator))
        return {name: drawn[factor] for name, factor in self.parameters().items()}

    def check(self, tensors: Mapping[str, Tensor], source: str) -> None:
        """Refuse anything but one finite tensor of the right shape for every factor."""
        factors = self.parameters()
        mend = "use an adapter that was made for this base and these model.lora settings"
        if missing := factors.keys() - tensors.keys():
            raise InputError(f"{source} lacks {len(missing)} of {len(factors)} tensors, such as {min(missing)}: {mend}")
        if extra := tensors.keys() - factors.keys():
            raise InputError(f"{source} has {len(extra)} tensors that fit no module, such as {min(extra)}: {mend}")
        first_names: dict[Tensor, str] = {}
        for name, factor in factors.items():
            if (tensor := tensors[name]).shape != factor.shape:
                raise InputError(f"{source}: {name} is {list(tensor.shape)}, not {list(factor.shape)}: {mend}")
            if not tensor.is_floating_point() or tensor.element_size() < 2:
                raise InputError(f"{source}: {name} is {tensor.dtype}: use an adapter in bf16, fp16 or fp32")
            if not tensor.isfinite().all():
                raise InputError(f"{source}: {name} holds NaN or infinity: use an earlier copy")
            twin = first_names.setdefault(factor, name)
            if twin != name and not torch.equal(tensor, tensors[twin]):
                raise InputError(f"{source}: {name} differs from {twin}: routed gate and up must share one A")

    @torch.no_grad()
    def load(self, tensors: Mapping[str, Tensor], source: str) -> None:
        self.check(tensors, source)
        for name, factor in self.parameters().items():
            factor.copy_(tensors[name])

    def shards(self) -> Iterator[bytes]:
        """The factors as safetensors, a layer at a time."""
        layers: dict[int | None, dict[str, Tensor]] = {}
        for name, factor in self.parameters().items():
            layers.setdefault(layer_of(name), {})[name] = factor
        for layer in layers.values():
            yield safetensors.torch.save({name: factor.detach().clone() for name, factor in layer.items()})

    def load_shards(self, shards: Iterable[bytes], source: str) -> None:
        self.load({name: value for shard in shards for name, value in safetensors.torch.load(shard).items()}, source)

    def checksum(self) -> str:
        digest = hashlib.sha256()
        for shard in self.shards():
            digest.update(shard)
        return digest.hexdigest()

    def norms(self) -> tuple[float, float]:
        """The Euclidean norms of all the As together, and of all the Bs."""
        a = dict.fromkeys(lora.a for lora in self.loras.values())
        b = [lora.b for lora in self.loras.values()]
        a_norm, b_norm = (sum(float(x.detach().float().square().sum()) for x in factors) ** 0.5 for factors in (a, b))
        return a_norm, b_norm

    @contextmanager
    def disabled(self) -> Iterator[None]:
        scales = {lora: lora.scale for lora in self.loras.values()}
        for lora in scales:
            lora.scale = 0.0
        try:
            yield
        finally:
            for lora, scale in scales.items():
                lora.scale = scale


def check_stored(base: Base, folder: Path) -> None:
    """Refuse an adapter that does not fit the base, without making room for it."""
    Adapter.of(base, ModelSettings(base=base.name, warm_start=str(folder)), torch.float32, "meta")
