"""The recipe's `model` section."""

from dataclasses import dataclass
from typing import Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field, field_validator

Target = Literal["attention", "mlp", "shared_experts", "experts"]
TARGETS: tuple[Target, ...] = get_args(Target)
Quant = Literal["auto", "nvfp4", "nf4", "none"]


class Section(BaseModel):
    """A part of a recipe: immutable, with no unknown keys and no NaN."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    @field_validator("*", mode="before")
    @classmethod
    def _read_as_meant(cls, value: Any, info: Any) -> Any:
        annotation = cls.model_fields[info.field_name].annotation
        if (value is False or value == "off") and "disabled" in get_args(annotation):
            return "disabled"
        # YAML reads `yes` and `off` as booleans, which Pydantic would take for 1 and 0.
        if isinstance(value, bool) and annotation is not bool:
            raise ValueError("this key does not take true or false, which is how YAML reads yes, no, on and off too")
        if isinstance(value, str) and "\0" in value:
            raise ValueError("no name or path holds a NUL: within double quotes, write a backslash as \\\\")
        return value


class LoraSettings(Section):
    rank: int = Field(default=16, ge=1)
    """The inner size of each pair of factors."""
    alpha: float = Field(default=32.0, gt=0)
    """The update is scaled by alpha / rank."""
    targets: tuple[Target, ...] = Field(default=TARGETS, min_length=1)
    """The kinds of module to adapt. Each must match at least one. Left out, it is every kind that the base has."""
    experts: Literal["per_expert", "shared_outer"] = "per_expert"
    """`shared_outer` shares the gate/up A and the down B among a layer's routed experts."""

    @field_validator("targets")
    @classmethod
    def _in_one_order(cls, targets: tuple[Target, ...]) -> tuple[Target, ...]:
        return tuple(target for target in TARGETS if target in targets)


@dataclass(frozen=True)
class AdapterSpec:
    """Which factors an adapter has. A recipe gives the settings, and an imported adapter may depart from them."""

    settings: LoraSettings
    modules: dict[str, tuple[int, float]] | None = None
    """Each adapted module's rank and alpha. None is every module of the targets, with those of the settings."""
    shares_gate_up_a: bool = True
    """Whether routed experts train one A for gate and up, as PEFT does."""

    def rank_and_alpha(self, module: str) -> tuple[int, float]:
        return self.modules[module] if self.modules else (self.settings.rank, self.settings.alpha)


class ModelSettings(Section):
    base: str = Field(min_length=1)
    """A hub id, a folder, or `tiny-glm`."""
    layers: int | None = Field(default=None, ge=1)
    """Keep only the first N layers."""
    quant: Quant = "auto"
    """The format of the routed experts. `auto` is as stored, or NVFP4 if they are not stored in 4 bits."""
    dtype: Literal["auto", "bf16", "fp32"] = "auto"
    """`auto` is a bf16 adapter, with bf16 activations on a GPU and fp32 ones on a CPU. The others set both."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` is `cuda` if the cluster has a GPU."""
    matmul: Literal["auto", "portable", "transformer_engine"] = "auto"
    """How the 4-bit experts are multiplied on a GPU. `auto` is our Triton kernel."""
    warm_start: str | None = Field(default=None, min_length=1)
    """nibble's or PEFT's adapter folder. It supplies the `lora` keys left out, and must agree with the rest."""
    lora: LoraSettings = LoraSettings()
