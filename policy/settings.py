"""The recipe's `model` section."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self, get_args

from pydantic import Field, field_validator

from nibble.core.section import Section

Target = Literal["attention", "mlp", "shared_experts", "experts", "routers", "head", "embeddings", "indexer"]
ALL_TARGETS: tuple[Target, ...] = get_args(Target)
TARGETS, EXTRA_TARGETS = ALL_TARGETS[:4], ALL_TARGETS[4:]
"""The defaults, and those that only a recipe or an imported adapter can ask for."""
Quant = Literal["auto", "nvfp4", "nf4", "mxfp4", "int4", "none"]


class LoraSettings(Section):
    rank: int = Field(default=16, ge=1)
    """The inner size of each pair of factors."""
    alpha: float = Field(default=32.0, gt=0)
    """The update is scaled by alpha / rank."""
    targets: tuple[Target, ...] = Field(default=TARGETS, min_length=1)
    """The kinds of module to adapt. Each must match at least one. Left out, it is those of the four defaults that the
    base has and the engine can apply. `routers`, `head` and `embeddings` can be added."""
    experts: Literal["per_expert", "shared_outer"] = "per_expert"
    """`shared_outer` shares the gate/up A and the down B among a layer's routed experts."""

    @field_validator("targets")
    @classmethod
    def _in_one_order(cls, targets: tuple[Target, ...]) -> tuple[Target, ...]:
        return tuple(target for target in ALL_TARGETS if target in targets)


@dataclass(frozen=True)
class AdapterSpec:
    """Which factors an adapter has. A recipe gives the settings, and an imported adapter may depart from them."""

    settings: LoraSettings
    modules: dict[str, tuple[int, float]] | None = None
    """Each adapted module's rank and alpha. None is every module of the targets, with those of the settings."""
    shares_gate_up_a: bool = True
    """Whether routed experts train one A for gate and up, as PEFT does."""
    model_type: str | None = None
    """Of the language model that it was trained on, so that an export need not fetch the base."""

    def rank_and_alpha(self, module: str) -> tuple[int, float]:
        return self.modules[module] if self.modules else (self.settings.rank, self.settings.alpha)


class ModelChoice(Section):
    base: str = Field(min_length=1)
    """A hub id, a folder, `tiny-glm` or `tiny-map`. `owner/name@revision` names a branch, a tag or a commit."""
    layers: int | None = Field(default=None, ge=1)
    """Keep only the first N layers."""
    quant: Quant = "auto"
    """The format of the routed experts, or of a dense model's layers. `auto` keeps what is stored in 4 bits, makes
    other experts NVFP4, and leaves a dense model alone. Only a base that is stored so can be `mxfp4` or `int4`."""
    dtype: Literal["auto", "bf16", "fp32"] = "auto"
    """`auto` is a bf16 adapter, with bf16 activations on a GPU and fp32 ones on a CPU. The others set both."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` is `cuda` if the cluster has a GPU."""
    matmul: Literal["auto", "portable", "transformer_engine"] = "auto"
    """The kernels for 4-bit weights. On a GPU, `auto` is our Triton kernel, and all but `portable` also fuse sparse
    attention in bf16."""
    lora: LoraSettings = LoraSettings()


class ModelSettings(ModelChoice):
    warm_start: str | None = Field(default=None, min_length=1)
    """nibble's or PEFT's adapter folder. It supplies the `lora` keys left out, and must agree with the rest."""


class ModelSpec(ModelChoice):
    """The model that an actor builds. No `lora` key is left open."""

    adapter: Path | None = None
    """A stored adapter, such as a warm start or a checkpoint's, that says which factors there are."""

    @classmethod
    def of(cls, model: ModelChoice, **keys: Any) -> Self:
        return cls.model_validate({name: getattr(model, name) for name in ModelChoice.model_fields} | keys)
