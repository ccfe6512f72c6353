"""PEFT's adapter_config.json: what it must not ask for, and which modules it adapts at what size."""

import dataclasses
import functools
import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import BaseModel, PositiveFloat, PositiveInt, ValidationError

from nibble.core.errors import InputError
from nibble.core.files import read_json

CONFIG = "adapter_config.json"

Size = tuple[int, float]
"""A rank, and the alpha that gives the same scale in plain LoRA."""

_TARGETING = ("target_modules", "target_parameters", "exclude_modules", "layers_pattern", "layers_to_transform")
_HONOURED = (*_TARGETING, "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "ensure_weight_tying")
# These do not change what a trained adapter adds to a linear.
_HARMLESS = (
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "task_type", "inference_mode"),
    *("lora_dropout", "fan_in_fan_out", "runtime_config", "megatron_config", "megatron_core", "qalora_group_size"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
)
_ALLOWED_VALUES = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    # The others rewrite the base.
    "init_lora_weights": (True, False, None, "gaussian", "orthogonal", "eva", "mica", "nora"),
}
# Listed so that they are refused before torch has loaded. `check_with_peft` finds those of a later PEFT.
_NOT_PLAIN = (
    *("use_dora", "lora_bias", "modules_to_save", "trainable_token_indices", "alora_invocation_tokens"),
    *("layer_replication", "use_qalora", "use_bdlora", "arrow_config", "kasa_config", "monteclora_config"),
    "velora_config",
)


class _Sizes(BaseModel, strict=True):
    r: PositiveInt
    lora_alpha: PositiveFloat
    rank_pattern: dict[re.Pattern[str], PositiveInt] | None = None
    alpha_pattern: dict[re.Pattern[str], PositiveFloat] | None = None


class PeftConfig:
    """Modules are named as the adapter's tensors name them. Keys that PEFT does not know are ignored, as it does."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / CONFIG
        self.options: dict[str, Any] = read_json(self.path)
        for option, allowed in _ALLOWED_VALUES.items():
            self._allow_only(allowed, [option])
        self._allow_only((None, False, []), _NOT_PLAIN)
        try:
            _Sizes.model_validate(self.options)
        except ValidationError as error:
            problem = error.errors()[0]
            raise InputError(
                f"{self.path} has an invalid {problem['loc'][0]}, so correct it: {problem['msg']}"
            ) from None

    def check_with_peft(self) -> None:
        """An option that the installed PEFT knows, and nibble does not, must have its default."""
        from peft import LoraConfig

        defaults = LoraConfig()
        for field in dataclasses.fields(LoraConfig):
            if field.name not in (*_HONOURED, *_HARMLESS, *_ALLOWED_VALUES, *_NOT_PLAIN):
                self._allow_only((None, getattr(defaults, field.name)), [field.name])

    @property
    def is_all_linear(self) -> bool:
        """PEFT spells it out when it saves, but other tools do not."""
        return str(self.options.get("target_modules")).lower() == "all-linear"

    def targets_module(self, module: str) -> bool:
        from peft.tuners.tuners_utils import check_target_module_exists

        return bool(check_target_module_exists(self._targeting, module))

    def targets_parameter(self, parameter: str) -> bool:
        return any(f".{parameter}".endswith(f".{target}") for target in self.options.get("target_parameters") or ())

    def size_of(self, key: str) -> Size:
        """Of a module or a parameter."""
        from peft.utils.other import get_pattern_key

        ranks: Any = self.options.get("rank_pattern") or {}
        alphas: Any = self.options.get("alpha_pattern") or {}
        rank = ranks.get(get_pattern_key(ranks, key), self.options["r"])
        alpha = alphas.get(get_pattern_key(alphas, key), self.options["lora_alpha"])
        return rank, alpha * (math.sqrt(rank) if self.options.get("use_rslora") else 1.0)

    @functools.cached_property
    def _targeting(self) -> Any:
        from peft import LoraConfig
        from peft.tuners.tuners_utils import check_target_module_exists

        given = {key: self.options[key] for key in _TARGETING if self.options.get(key) is not None}
        options: dict[str, Any] = {"target_parameters": []} | given
        if self.is_all_linear:
            options["target_modules"] = ".*"
        try:
            parsed = LoraConfig(**options)
            check_target_module_exists(parsed, "model")
        except (ValueError, TypeError, re.error) as error:
            raise InputError(f"PEFT cannot read the targets in {self.path}, so correct them: {error}") from None
        return parsed

    def _allow_only(self, allowed: tuple[object, ...], options: Iterable[str]) -> None:
        for option in options:
            if option in self.options and (value := self.options[option]) not in allowed:
                raise InputError(f"{self.path} sets {option}={value!r}, which nibble cannot honour: use plain LoRA")
