"""Which of SGLang's kernels compute on a base's formats, and so which LoRA targets it can apply."""

from dataclasses import dataclass

from nibble.policy.base.description import Description
from nibble.policy.base.held import held_formats, new_format, stored_formats
from nibble.policy.base.source import find_description
from nibble.policy.names import is_stack
from nibble.policy.quant.quantization_config import Kind
from nibble.policy.settings import EXTRA_TARGETS, ModelChoice, Quant, Target


@dataclass(frozen=True)
class Kernels:
    runner: str | None = None
    """For the routed experts. Marlin keeps activations in bf16, as the trainer does."""
    lora_backend: str = "triton_v2"
    """It goes with the `lora_*` runners. The older runners need the older `triton`."""
    lacking: str | None = None
    """What kind of experts these are, if no runner applies LoRA to them."""


@dataclass(frozen=True)
class Served:
    """The folder that a server is given, which is a copy if nibble quantizes the base."""

    kind: Kind
    experts: frozenset[str]
    """The formats of the routed experts, among which may be `float`."""
    dense: frozenset[str]
    """The formats of the other linears that are quantized."""
    is_quantized_here: bool
    kernels: Kernels


def served_of(base: Description, quant: Quant) -> Served:
    form = new_format(base, quant)
    kind: Kind = base.scheme.kind if form is None else "nf4" if form == "nf4" else "modelopt"
    formats = held_formats(base, quant) if form else stored_formats(base)
    experts = frozenset(formats.get(name, "float") for name in base.anatomy().shapes if is_stack(name))
    dense = frozenset(one for name, one in formats.items() if not is_stack(name))
    return Served(kind, experts, dense, form is not None, _kernels(base, kind, experts - {"float"}, bool(experts)))


def unserved_targets(model: ModelChoice) -> dict[Target, str]:
    """Each with the cause. They are the same on every device, so a recipe means one thing everywhere."""
    base = find_description(model.base, model.layers)
    causes = {target: f"nibble has no LoRA on {target} in SGLang" for target in EXTRA_TARGETS}
    if lacking := served_of(base, model.quant).kernels.lacking:
        causes["experts"] = f"SGLang has no LoRA for {lacking}"
    anatomy = base.anatomy()
    if anatomy.mixers[0].kind == "latent" and not anatomy.config["q_lora_rank"]:
        causes["attention"] = "SGLang has no LoRA for latent attention without a q_lora_rank"
    return causes


def _kernels(base: Description, kind: Kind, quantized: frozenset[str], has_experts: bool) -> Kernels:
    if not has_experts:
        return Kernels()
    is_swiglu = base.family.gate is None
    if not quantized:
        return Kernels("lora_triton") if is_swiglu else Kernels("triton", "triton")
    plain = "triton" if quantized == {"fp8"} else "marlin"
    if not is_swiglu:
        return Kernels(plain, lacking=f"the quantized experts of {base.family.title}, which are not plain SwiGLU")
    in_blocks = any(storage.scaled_by == (128, 128) for storage in base.scheme.storages)
    match kind, sorted(quantized):
        case ("modelopt", ["nvfp4"]) | ("compressed-tensors", ["fp8"]):
            return Kernels("lora_marlin")
        case "fp8", _ if in_blocks:
            return Kernels("lora_marlin")
        case "compressed-tensors", ["int4"]:
            return Kernels("marlin", "triton")
    forms = " and ".join(sorted(quantized)).upper()
    return Kernels(plain, lacking=f"{forms} experts as this {kind} checkpoint stores them")
