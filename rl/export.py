"""`nibble export`: a run's newest adapter, for other tools."""

import hashlib
import logging
from pathlib import Path
from typing import Literal

from policy.adapter_files import CONFIG, WEIGHTS, read_spec
from policy.drafts import write_folder
from policy.errors import InputError
from policy.prepare import prepare_base
from policy.settings import AdapterSpec, ModelSettings
from policy.source import find_source
from rl.checkpoints import check_trained_on
from rl.recipe import load_recipe
from rl.run_folder import newest_adapter

Layout = Literal["peft", "sglang", "merged-bf16", "merged-fp8"]

log = logging.getLogger("nibble")


def export(run_dir: Path, destination: Path, layout: Layout, base: str | None = None) -> None:
    """`base` replaces the recipe's, for one that has moved."""
    run_dir = run_dir.expanduser()
    if not (run_dir / "recipe.yaml").is_file():
        raise InputError(f"{run_dir} is not a run folder, as it has no recipe.yaml: name the run_dir of a recipe")
    adapter = newest_adapter(run_dir)
    spec, model = read_spec(adapter), load_recipe(str(run_dir / "recipe.yaml")).model
    model = model.model_copy(update={"base": base or model.base, "lora": spec.settings, "warm_start": str(adapter)})
    with (adapter / WEIGHTS).open("rb") as weights:
        digest = hashlib.file_digest(weights, lambda: hashlib.sha256((adapter / CONFIG).read_bytes()))
    job = {"export": layout, "adapter": digest.hexdigest()}
    if _needs_base(layout, spec):
        check_trained_on(run_dir, model)
        job |= {"source": find_source(model.base, model.layers).stamp(), "quant": model.quant}
    write_folder(destination, job, lambda draft: _write(draft, layout, adapter, spec, model))
    if model.layers and not layout.startswith("merged"):
        log.warning(f"this adapter is for only the first {model.layers} layers of {model.base}, which `train` cached")
    if layout == "sglang" and spec.settings.experts == "shared_outer" and "experts" in spec.settings.targets:
        log.warning("start SGLang with --experts-shared-outer-loras: without it, this adapter is served wrongly")


def _needs_base(layout: Layout, spec: AdapterSpec) -> bool:
    """Otherwise it is not fetched: it may be hundreds of gigabytes."""
    return layout.startswith("merged") or (layout == "sglang" and spec.modules is not None)


def _write(draft: Path, layout: Layout, adapter: Path, spec: AdapterSpec, model: ModelSettings) -> None:
    from policy import adapter_export, merge
    from policy.adapter import check_stored
    from policy.base import Base

    if layout.startswith("merged"):
        return merge.write_merged(Base(prepare_base(model)), adapter, draft, as_fp8=layout == "merged-fp8")
    factors = adapter_export.read_factors(adapter, spec)
    if _needs_base(layout, spec):
        base = Base(find_source(model.base, model.layers))
        check_stored(base, adapter)
        spec, factors = adapter_export.regularized(base, spec, factors)
    write = adapter_export.write_for_peft if layout == "peft" else adapter_export.write_for_sglang
    write(draft, spec, factors, model.base)
