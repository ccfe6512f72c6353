"""The record of a model family: plain data and small functions, so that reading one loads no torch.

transformers has the layers, and `skeleton` reads sizes from them. A record says only what they do not show.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from nibble.policy.names import PROJECTIONS

Config = dict[str, Any]
"""A config.json as it is stored, without transformers' defaults."""

USE_EMBEDDED = "set rollout.engine=embedded"


@dataclass(frozen=True)
class Logits:
    """What happens to the head's output. The trainer applies it to a part of the vocabulary at a time."""

    divisor: float = 1.0
    cap: float | None = None

    def __call__(self, raw: Any) -> Any:
        scaled = raw if self.divisor == 1 else raw / self.divisor
        return scaled if self.cap is None else (scaled / self.cap).tanh() * self.cap


@dataclass(frozen=True)
class Serving:
    """How SGLang serves a family. The checks take the base's name and config, and raise an `InputError`."""

    keys: Config = field(default_factory=dict)
    """What must be in config.json, and transformers does not write."""
    overrides: Callable[[Config], Config] = lambda config: {}
    """Keys that a server's flags supply, from the config with transformers' defaults."""
    outer_overrides: Config = field(default_factory=dict)
    """The same for the outer config of a vision checkpoint."""
    assumes: Callable[[Config], Config] = lambda config: {}
    """Options that SGLang does not read, each with the value that it computes with."""
    obeys_windows: bool = False
    """If not, it is right only for as many tokens as fit in the window."""
    divides: bool = True
    """Whether it runs on several GPUs."""
    needs_tower: bool = False
    """Whether SGLang has a class only for the vision checkpoint."""
    lora_names: Mapping[str, str] = field(default_factory=dict)
    """Projections that SGLang adapts only with nibble's plugin, and the layer of its own that holds each."""
    check: Callable[[str, Config], None] = lambda name, config: None
    check_on_gpu: Callable[[str, Config], None] = lambda name, config: None


@dataclass(frozen=True)
class Family:
    """All that nibble knows of one `model_type`. The defaults are Llama's, and `hf` is transformers' config."""

    model_type: str
    """transformers' name for the language model."""
    title: str
    aliases: tuple[str, ...] = ()
    """Other names that a published config.json has for the same model."""
    wrappers: tuple[str, ...] = ()
    """The types of vision checkpoints that hold such a model, with its config under `text_config`."""

    requires: Callable[[Any], Mapping[str, tuple[object, object]]] = lambda hf: {}
    """Options that transformers ignores, or reads unlike a server: each one's value, and the only one to train."""
    windows: Literal["none", "every_layer", "by_layer_type"] = "none"
    """Which layers obey `sliding_window`."""
    rotates_part: bool = False
    """Whether it obeys `partial_rotary_factor`."""
    has_unlike_layers: bool = False
    """Whether it obeys `per_layer_config`."""
    logits: Callable[[Any], Logits] = lambda hf: Logits()
    gate: Callable[[Any, Any, Any], Any] | None = None
    """From `hf` and an expert's gate and up outputs to the input of its down projection, if that is not SwiGLU."""
    in_fp32: tuple[str, ...] = ()
    """Parts of the names of tensors that servers keep in fp32, and transformers would round."""
    stage_starts: Callable[[Any], Sequence[int]] = lambda hf: range(hf.num_hidden_layers)
    """The layers at which a pipeline stage may begin."""

    per_layer_keys: tuple[str, ...] = ()
    """Keys of config.json that have an entry for each layer."""
    layer_number_keys: tuple[str, ...] = ()
    """Keys of config.json that list layers by number."""
    truncated: Callable[[Config, int], Config] = lambda config, count: {}
    """Other changes to config.json when only the first layers are kept. It raises an `InputError` if none would do."""
    stored_names: Mapping[str, str] = field(default_factory=dict)
    """A part of a tensor's name in transformers' model, and what published checkpoints have there."""
    expert_projections: tuple[str, ...] = PROJECTIONS
    """What one stored expert's gate, up and down are called."""
    fuses_experts: bool = False
    """Whether transformers expects to find a layer's experts in one tensor."""
    interleaves_experts: bool = False
    """Whether that tensor is `[experts, in, out]`, with gate and up in turns."""
    mtp_layers: int = 0
    """Multi-token-prediction layers after the last, where the config does not count them."""
    serving: Serving = Serving()

    def published(self, name: str) -> str:
        """A tensor's name in published checkpoints, from its name in transformers' model."""
        for part, stored in self.stored_names.items():
            name = name.replace(part, stored)
        return name

    def expert_name(self, stack: str, expert: int) -> str:
        """The stored name of one expert's weight, from that of the stack: `...experts.gate_proj.weight`."""
        module, projection, kind = stack.rsplit(".", 2)
        return self.published(f"{module}.{expert}.{self.expert_projections[PROJECTIONS.index(projection)]}.{kind}")

    def first_layers(self, config: Config, count: int) -> Config:
        """The config of a model that has only those."""
        changes: Config = {"num_hidden_layers": count}
        for key in ("layer_types", "mlp_layer_types", *self.per_layer_keys):
            if isinstance(config.get(key), list | str):
                changes[key] = config[key][:count]
        for key in filter(config.get, self.layer_number_keys):
            changes[key] = [layer for layer in config[key] if layer < count]
        if isinstance(unlike := config.get("per_layer_config"), dict):
            changes["per_layer_config"] = {layer: own for layer, own in unlike.items() if int(layer) < count}
        if config.get("num_nextn_predict_layers"):
            changes["num_nextn_predict_layers"] = 0
        return config | changes | (self.truncated(config, count) if count < config["num_hidden_layers"] else {})
