"""From what a recipe names to the folder that is loaded. Whatever must be converted is converted once, into a cache."""

import logging
import re
from pathlib import Path

from nibble.core.drafts import write_folder
from nibble.core.errors import InputError
from nibble.core.files import cache_folder
from nibble.policy.base.held import new_format
from nibble.policy.base.source import Source, find_description, find_source, open_source, split_revision
from nibble.policy.settings import ModelChoice

log = logging.getLogger("nibble")


def prepare_base(settings: ModelChoice) -> Source:
    """A complete checkpoint folder that holds exactly the base to train on."""
    new_form = new_format(find_description(settings.base, settings.layers), settings.quant)  # Before any download.
    source = find_source(settings.base, settings.layers)
    form = new_form or source.scheme.four_bit_format or "none"
    if form == "none" and "experts" not in source.targets:
        log.info(f"{source.name} has no routed experts, so nothing is quantized")
    if not (new_form or source.is_truncated):
        return source
    readable = re.sub(r"[^\w.-]", "-", Path(split_revision(source.name)[0]).name)[:80]
    folder = cache_folder() / f"{readable}-{source.config['num_hidden_layers']}-layers-{form}-{source.stamp()[:16]}"
    if not folder.exists():
        log.info(f"writing {source.name} to {folder}, once")
        _convert(source, folder, new_form)
    return open_source(source.name, folder)


def quantize(base: str, destination: Path, form: str, device: str | None = None) -> None:
    if stored := find_description(base).scheme.four_bit_format:
        raise InputError(f"{base} is already in {stored}, and 4-bit weights are never converted: use it as it is")
    _convert(find_source(base), destination, form, device)


def _convert(source: Source, destination: Path, form: str | None, device: str | None = None) -> None:
    """With no `form`, the tensors are copied."""
    from nibble.policy.base.checkpoint import Base
    from nibble.policy.base.quantize import usable_device, write_quantized
    from nibble.policy.base.writer import write_base

    base, place = Base(source), usable_device(device)  # First, because bad input in `fill` discards the draft.

    def fill(draft: Path) -> None:
        if form:
            write_quantized(base, draft, form, place)
        else:
            write_base(base, draft, base.stored_tensors, source.scheme, "copying")

    write_folder(destination, {"source": source.stamp(), "format": form or "as stored"}, fill)
