"""From what a recipe names to the folder that is loaded. Whatever must be converted is converted once, into a cache."""

import logging
import re
from pathlib import Path

from policy.adapter_files import read_adapter, with_warm_start_settings
from policy.drafts import write_folder
from policy.errors import InputError
from policy.quantization_config import Scheme
from policy.settings import ModelSettings, Quant
from policy.source import Source, cache_folder, find_source, open_source

log = logging.getLogger("nibble")


def expert_format(source: Source, quant: Quant) -> str:
    """`nvfp4`, `nf4` or `none`: what the routed experts will be held in."""
    return held_format(source.name, source.scheme, quant) if "experts" in source.targets else "none"


def held_format(name: str, scheme: Scheme, quant: Quant) -> str:
    """As `expert_format`, for a base that has routed experts."""
    stored = scheme.four_bit_format
    if stored and quant not in ("auto", stored):
        raise InputError(
            f"{name} is stored in {stored}, and 4-bit weights are never converted, so it cannot be used with "
            f"quant={quant}: leave that at auto, or name the unquantized checkpoint"
        )
    return stored or ("nvfp4" if quant == "auto" else quant)


def prepare_base(settings: ModelSettings) -> Source:
    """A complete checkpoint folder that holds exactly the base to train on."""
    source = find_source(settings.base, settings.layers)
    form = expert_format(source, settings.quant)
    if "experts" not in source.targets:
        log.info(f"{source.name} has no routed experts, so nothing is quantized")
    new_form = None if form in ("none", source.scheme.four_bit_format) else form
    if not (new_form or source.is_truncated):
        return source
    readable = re.sub(r"[^\w.-]", "-", Path(source.name).name)[:80]
    folder = cache_folder() / f"{readable}-{source.config['num_hidden_layers']}-layers-{form}-{source.stamp()[:16]}"
    if not folder.exists():
        log.info(f"writing {source.name} to {folder}, once")
        _convert(source, folder, new_form)
    return open_source(source.name, folder)


def quantize(base: str, destination: Path, form: str, device: str | None = None) -> None:
    source = find_source(base)
    if "experts" not in source.targets:
        raise InputError(f"{base} has no routed experts, and nibble quantizes nothing else: use it as it is")
    if stored := source.scheme.four_bit_format:
        raise InputError(f"{base} is already in {stored}, and 4-bit weights are never converted: use it as it is")
    _convert(source, destination, form, device)


def with_lora_resolved(model: ModelSettings) -> ModelSettings:
    """Fill in the `lora` keys that the recipe leaves to the warm start, or to the base."""
    if model.warm_start or "targets" in model.lora.model_fields_set:
        return with_warm_start_settings(model)
    lora = model.lora.model_copy(update={"targets": find_source(model.base, model.layers).targets})
    return model.model_copy(update={"lora": lora})


def check_warm_start(model: ModelSettings) -> None:
    """Needs only the base's headers, so a wrong adapter shows before any conversion."""
    if model.warm_start:
        from policy.adapter import check_stored
        from policy.base import Base

        check_stored(Base(find_source(model.base, model.layers)), Path(model.warm_start))
        tensors = read_adapter(Path(model.warm_start)).values()
        if model.dtype != "fp32" and not all(tensor.bfloat16().to(tensor.dtype).equal(tensor) for tensor in tensors):
            log.warning(f"adapter {model.warm_start} is rounded to bf16: model.dtype=fp32 would keep its values")


def _convert(source: Source, destination: Path, form: str | None, device: str | None = None) -> None:
    """With no `form`, the tensors are copied."""
    from policy.base import Base
    from policy.base_writer import write_base
    from policy.quantize import usable_device, write_quantized

    base, place = Base(source), usable_device(device)  # First, because bad input in `fill` discards the draft.

    def fill(draft: Path) -> None:
        if form:
            write_quantized(base, draft, form, place)
        else:
            write_base(base, draft, base.stored_tensors, source.scheme, "copying")

    write_folder(destination, {"source": source.stamp(), "format": form or "as stored"}, fill)
