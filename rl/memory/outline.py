"""A base as its config.json describes it."""

import contextlib
import hashlib
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from policy.adapter_files import read_spec, with_warm_start_settings
from policy.cuts import Cut, shape_of
from policy.factors import factor_cuts, twin_factors
from policy.prepare import held_format
from policy.settings import AdapterSpec, ModelSettings
from policy.source import cache_folder, find_config
from trainer.layout import Divisible

_CACHE_VERSION = 1
_BYTES_A_WEIGHT = {"nvfp4": 1 / 2 + 1 / 16, "nf4": 1 / 2 + 4 / 64}  # A code, and its part of a block's scale.


@dataclass(frozen=True)
class Outline:
    model: Divisible
    parameters: int
    in_fp32: frozenset[str]
    adapter: AdapterSpec
    on_gpu: bool
    activation_size: int
    """Bytes an element, which is also that of the weights that are not in 4 bits."""
    factor_size: int

    def base_bytes(self, share: Mapping[str, Cut]) -> int:
        total, form = 0, self.model.expert_format
        for name, cut in share.items():
            shape = shape_of(cut)
            if len(shape) == 3 and form != "none":
                total += int(math.prod(shape) * _BYTES_A_WEIGHT[form]) + 4 * shape[0] * (form == "nvfp4")
            else:
                total += math.prod(shape) * (4 if name in self.in_fp32 else self.activation_size)
        return total

    def factors(self, share: Mapping[str, Cut]) -> dict[str, Cut]:
        """Those that go with a share of the base, each once."""
        cuts = factor_cuts(self.adapter, share)
        twins = twin_factors(self.adapter, cuts)
        return {name: cut for name, cut in cuts.items() if name not in twins}


def outline_of(settings: ModelSettings, on_gpu: bool) -> Outline:
    adapter = AdapterSpec(with_warm_start_settings(settings).lora)
    if settings.warm_start:
        adapter = read_spec(Path(settings.warm_start))
    config, scheme = find_config(settings.base, settings.layers)
    described = _remembered(config, settings.base)
    shapes = {name: tuple(shape) for name, shape in described["shapes"].items()}
    has_experts = any(len(shape) == 3 for shape in shapes.values())
    form = held_format(settings.base, scheme, settings.quant) if has_experts else "none"
    in_bf16 = settings.dtype == "bf16" or (settings.dtype == "auto" and on_gpu)
    return Outline(
        Divisible(SimpleNamespace(**described["config"]), shapes, form),
        described["parameters"],
        frozenset(described["in_fp32"]),
        adapter,
        on_gpu,
        activation_size=2 if in_bf16 else 4,
        factor_size=4 if settings.dtype == "fp32" else 2,
    )


def _remembered(config: dict[str, Any], name: str) -> dict[str, Any]:
    """Describing a model takes torch and transformers, whose import the driver is otherwise spared."""
    key = json.dumps([_CACHE_VERSION, version("transformers"), config])
    path = cache_folder() / f"outline-{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"
    with contextlib.suppress(OSError, ValueError):
        return json.loads(path.read_text())
    described = _describe(config, name)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(described))  # One that is cut short is no JSON, and is written again.
    return described


def _describe(config: dict[str, Any], name: str) -> dict[str, Any]:
    from policy.skeleton import empty_model, logical_shapes, make_config, names_kept_in_fp32

    model = empty_model(make_config(config, name))
    return {
        "config": json.loads(model.config.to_json_string(use_diff=False)),
        "shapes": logical_shapes(model),
        "in_fp32": sorted(names_kept_in_fp32(model)),
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
    }
