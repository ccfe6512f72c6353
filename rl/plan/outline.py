"""A base as its config.json describes it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from nibble.policy.base.held import held_formats, new_format, stored_formats
from nibble.policy.base.source import find_description
from nibble.policy.cuts import Cut, shape_of
from nibble.policy.lora.factors import factor_cuts, twin_factors
from nibble.policy.lora.files import read_spec
from nibble.policy.models.family import Config
from nibble.policy.models.targets import target_of
from nibble.policy.quant.formats import FORMATS
from nibble.policy.settings import TARGETS, AdapterSpec, ModelChoice, ModelSpec, Target
from nibble.trainer.parallel.layout import ModelGeometry

_BYTES_A_WEIGHT = {"fp8": 1, **{key: form.bytes_a_weight for key, form in FORMATS.items()}}


@dataclass(frozen=True)
class Outline:
    model: ModelGeometry
    stored_config: Config
    """All of config.json, with any vision tower's."""
    in_fp8: frozenset[str]
    """As stored. The trainer and the embedded engine decode them."""
    adapter: AdapterSpec
    on_gpu: bool
    activation_size: int
    """Bytes an element, which is also that of the weights that are not in 4 bits."""
    factor_size: int

    def base_bytes(self, share: Mapping[str, Cut]) -> int:
        total = 0
        for name, cut in share.items():
            shape = shape_of(cut)
            if form := self.model.formats.get(name):
                global_scales = math.prod(shape[:-2]) * (form == "nvfp4")
                total += int(math.prod(shape) * _BYTES_A_WEIGHT[form]) + 4 * global_scales
            else:
                total += math.prod(shape) * (4 if name in self.model.anatomy.in_fp32 else self.activation_size)
        return total

    def factors(self, share: Mapping[str, Cut]) -> dict[str, Cut]:
        """Those that go with a share of the base, each once."""
        cuts = factor_cuts(self.adapter, share)
        twins = twin_factors(self.adapter, cuts)
        return {name: cut for name, cut in cuts.items() if name not in twins}


def outline_of(settings: ModelSpec, on_gpu: bool) -> Outline:
    adapter = read_spec(settings.adapter) if settings.adapter else AdapterSpec(settings.lora)
    base = find_description(settings.base, settings.layers)
    stored = {} if new_format(base, settings.quant) else stored_formats(base)  # nibble's own copy has no FP8.
    in_bf16 = settings.dtype == "bf16" or (settings.dtype == "auto" and on_gpu)
    return Outline(
        ModelGeometry(base.anatomy(), held_formats(base, settings.quant)),
        base.stored_config,
        frozenset(name for name, form in stored.items() if form == "fp8"),
        adapter,
        on_gpu,
        activation_size=2 if in_bf16 else 4,
        factor_size=4 if settings.dtype == "fp32" else 2,
    )


def targets_of(model: ModelChoice) -> tuple[Target, ...]:
    """The kinds of module that the base has."""
    names = find_description(model.base, model.layers).anatomy().shapes
    return tuple(target for target in TARGETS if target in {target_of(name.rpartition(".")[0]) for name in names})
