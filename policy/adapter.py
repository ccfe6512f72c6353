"""A model's LoRA factors, under their Hugging Face names."""

import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import safetensors.torch
import torch
from torch import Tensor, nn

from policy.base import Base
from policy.errors import InputError
from policy.lora import Lora
from policy.names import target_of
from policy.seeds import derive_seed
from policy.settings import LoraSettings, Target

_CANARY_RMS = 0.5  # What a canary adds to a projection's output, for an input of RMS 1.


class Adapter:
    """Owns the factors. The trainer and the engine each place `loras` in their own wiring of the model."""

    def __init__(self, base: Base, settings: LoraSettings, dtype: torch.dtype) -> None:
        self.settings = settings
        self.loras: dict[str, Lora] = {}
        for module, shape in base.matrices().items():
            if target_of(module) in settings.targets:
                self.loras[module] = self._make_lora(module, shape, dtype)

        matched = {target_of(module) for module in self.loras}
        if unmatched := [target for target in settings.targets if target not in matched]:
            raise InputError(
                f"the LoRA target {unmatched[0]} matches no module of {base.name}: set model.lora.targets to "
                f"some of {sorted({kind for module in base.matrices() if (kind := target_of(module))})}"
            )

    def _make_lora(self, module: str, shape: tuple[int, ...], dtype: torch.dtype) -> Lora:
        *experts, n_out, n_in = shape
        a_experts = b_experts = experts
        if experts and self.settings.experts == "shared_outer":
            a_experts, b_experts = (experts, [1]) if module.endswith("down_proj") else ([1], experts)
        if experts and module.endswith("up_proj"):  # Routed experts train one A for gate and up, as PEFT does.
            a = self.loras[module.removesuffix("up_proj") + "gate_proj"].a
        else:
            a = nn.Parameter(torch.zeros(*a_experts, self.settings.rank, n_in, dtype=dtype))
        b = nn.Parameter(torch.zeros(*b_experts, n_out, self.settings.rank, dtype=dtype))
        return Lora(a, b, self.settings.alpha / self.settings.rank)

    def parameters(self) -> dict[str, nn.Parameter]:
        """The A that routed gate and up share is listed under both names."""
        return {
            f"{module}.lora_{letter}.weight": factor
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
                is_canary = target_of(name.removesuffix(".lora_B.weight")) in canary
                bound *= 3 * _CANARY_RMS * self.settings.rank / self.settings.alpha if is_canary else 0.0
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
            if tensors[name].shape != factor.shape:
                raise InputError(f"{source}: {name} is {list(tensors[name].shape)}, not {list(factor.shape)}: {mend}")
            if not tensors[name].isfinite().all():
                raise InputError(f"{source}: {name} holds NaN or infinity: use an earlier copy")
            twin = first_names.setdefault(factor, name)
            if twin != name and not torch.equal(tensors[name], tensors[twin]):
                raise InputError(f"{source}: {name} differs from {twin}: routed gate and up must share one A")

    @torch.no_grad()
    def load(self, tensors: Mapping[str, Tensor], source: str) -> None:
        self.check(tensors, source)
        for name, factor in self.parameters().items():
            factor.copy_(tensors[name])

    def shards(self) -> Iterator[bytes]:
        """The factors as safetensors, a layer at a time."""
        layers: dict[str, dict[str, Tensor]] = {}
        for name, factor in self.parameters().items():
            layers.setdefault(re.findall(r"\d+", name)[0], {})[name] = factor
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
        for lora in self.loras.values():
            lora.scale = 0.0
        try:
            yield
        finally:
            for lora in self.loras.values():
                lora.scale = self.settings.alpha / self.settings.rank
