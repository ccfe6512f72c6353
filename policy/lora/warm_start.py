"""From the recipe's `model` section to the model that actors build, and checking the adapter that it begins with."""

import logging
from collections.abc import Callable
from pathlib import Path

from nibble.core.errors import InputError
from nibble.policy.base.source import find_source
from nibble.policy.lora.files import read_adapter, read_spec
from nibble.policy.models.targets import learns
from nibble.policy.settings import LoraSettings, ModelChoice, ModelSpec, Target

log = logging.getLogger("nibble")


def _stored_targets(model: ModelChoice) -> tuple[Target, ...]:
    return find_source(model.base, model.layers).targets


def resolve_model(
    model: ModelChoice,
    adapter: Path | None = None,
    targets_of: Callable[[ModelChoice], tuple[Target, ...]] = _stored_targets,
) -> ModelSpec:
    """The `lora` keys that are left out come from `adapter`. With none, the targets are all that the base has."""
    lora = model.lora
    if adapter:
        lora = _agreed(lora, adapter)
    elif not all(map(learns, lora.targets)):
        raise InputError(
            "the indexer gets no gradient, so a new LoRA on it would never learn: leave it out of model.lora.targets"
        )
    elif "targets" not in lora.model_fields_set:
        lora = lora.changed(targets=targets_of(model))
    return ModelSpec.of(model, lora=lora, adapter=adapter)


def check_adapter(model: ModelSpec) -> None:
    """Needs only the base's headers, so a wrong adapter shows before any conversion."""
    if model.adapter:
        from nibble.policy.base.checkpoint import Base
        from nibble.policy.lora.adapter import check_stored

        check_stored(Base(find_source(model.base, model.layers)), model.adapter)
        tensors = read_adapter(model.adapter).values()
        if model.dtype != "fp32" and not all(tensor.bfloat16().to(tensor.dtype).equal(tensor) for tensor in tensors):
            log.warning(f"adapter {model.adapter} is rounded to bf16: model.dtype=fp32 would keep its values")


def _agreed(asked: LoraSettings, adapter: Path) -> LoraSettings:
    stored = read_spec(adapter).settings
    for key, found in stored.model_dump(mode="json").items():
        if key in asked.model_fields_set and (value := asked.model_dump(mode="json")[key]) != found:
            spelled = str(found).replace("'", "").replace(" ", "")
            raise InputError(
                f"adapter {adapter} has {key} {found}, but model.lora.{key} is {value}: set model.lora.{key}={spelled}"
            )
    return stored
