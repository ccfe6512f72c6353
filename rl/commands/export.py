"""`nibble export`: a checkpoint's adapter, for other tools."""

import hashlib
from pathlib import Path
from typing import Literal

from nibble.core.drafts import write_folder
from nibble.core.errors import InputError
from nibble.core.files import read_json, write_json
from nibble.core.progress import log
from nibble.policy.base.prepare import prepare_base
from nibble.policy.base.source import find_description, find_source, split_revision
from nibble.policy.lora.files import CONFIG, WEIGHTS, read_spec
from nibble.policy.lora.peft_config import CONFIG as PEFT_CONFIG
from nibble.policy.models.registry import family_of
from nibble.policy.settings import EXTRA_TARGETS, AdapterSpec, ModelSpec
from nibble.rl.recipe.stored import read_stored_recipe
from nibble.rl.store.checkpoints import checkpoint_in, model_identity
from nibble.rl.store.chosen_adapter import choose_adapter
from nibble.rl.store.pins import as_trained

Layout = Literal["peft", "sglang", "merged-bf16", "merged-fp8"]


def export(
    run_dir: Path, destination: Path, layout: Layout, base: str | None = None, checkpoint: str | None = None
) -> None:
    """`run_dir` may also be a checkpoint's folder. `base` replaces the recipe's, for one that has moved."""
    run_dir = run_dir.expanduser()
    if checkpoint_in(run_dir):
        if checkpoint:
            raise InputError(f"{run_dir} is a checkpoint already: leave out --checkpoint, or name its run's folder")
        run_dir, checkpoint = run_dir.resolve().parent.parent, str(run_dir.absolute())
    if not (run_dir / "recipe.yaml").is_file():
        raise InputError(f"{run_dir} is not a run folder, as it has no recipe.yaml: name the run_dir of a recipe")
    chosen = choose_adapter(run_dir, checkpoint or "last")
    if chosen.run_dir is None:
        raise InputError(f"{chosen.folder} is no checkpoint of a run: give --checkpoint last, best, or one's name")
    adapter = chosen.folder
    log.info(f"exporting {adapter}")
    spec, recipe = read_spec(adapter), read_stored_recipe(chosen.run_dir)
    stored = recipe.model
    if layout == "sglang" and (extra := [target for target in spec.settings.targets if target in EXTRA_TARGETS]):
        raise InputError(
            f"{adapter} has LoRA on {', '.join(extra)}, which an export for SGLang cannot hold: "
            "use --as merged-bf16, and serve that"
        )
    model = ModelSpec.of(stored, base=base or stored.base, lora=spec.settings, adapter=adapter)
    with (adapter / WEIGHTS).open("rb") as weights:
        digest = hashlib.file_digest(weights, lambda: hashlib.sha256((adapter / CONFIG).read_bytes()))
    job = {"export": layout, "adapter": digest.hexdigest()}
    if _needs_base(layout, spec):
        model = as_trained(model, chosen.run_dir)
        if chosen.checkpoint:
            chosen.checkpoint.check_identity(model_identity(model))
        job |= {"source": find_source(model.base, model.layers).stamp(), "quant": model.quant}
    if wrapper := _wrapper_of(model.base, spec) if layout == "peft" else None:
        job["wrapper"] = wrapper
    if template := recipe.chat.template_text() if layout.startswith("merged") else None:
        job["template"] = template

    def fill(draft: Path) -> None:
        _write(draft, layout, adapter, spec, model, wrapper)
        if template:  # transformers prefers this file to any other template.
            (draft / "chat_template.jinja").write_text(template, encoding="utf-8")

    write_folder(destination, job, fill)
    if model.layers and not layout.startswith("merged"):
        log.warning(f"this adapter is for only the first {model.layers} layers of {model.base}, which `train` cached")
    if layout == "sglang" and spec.settings.experts == "shared_outer" and "experts" in spec.settings.targets:
        log.warning("start SGLang with --experts-shared-outer-loras: without it, this adapter is served wrongly")
    if layout == "sglang" and spec.model_type and family_of(spec.model_type).serving.lora_names:
        log.warning("start SGLang with nibble's plugins, as docs/scaling.md shows: alone, it cannot load this adapter")


def _needs_base(layout: Layout, spec: AdapterSpec) -> bool:
    """Otherwise it is not fetched: it may be hundreds of gigabytes."""
    return layout.startswith("merged") or (layout == "sglang" and spec.modules is not None)


def _wrapper_of(base: str, spec: AdapterSpec) -> str | None:
    """The model type of a base that has a vision tower. Only its config is read, and only if it may have one."""
    if spec.model_type and family_of(spec.model_type).wrappers and (found := find_description(base)).has_tower:
        return found.stored_config["model_type"]
    return None


def _write(
    draft: Path, layout: Layout, adapter: Path, spec: AdapterSpec, model: ModelSpec, wrapper: str | None
) -> None:
    from nibble.policy.base.checkpoint import Base
    from nibble.policy.lora import export as adapter_export
    from nibble.policy.lora import merge
    from nibble.policy.lora.adapter import check_stored

    if layout.startswith("merged"):
        return merge.write_merged(Base(prepare_base(model)), adapter, draft, as_fp8=layout == "merged-fp8")
    factors = adapter_export.read_factors(adapter, spec)
    if _needs_base(layout, spec):
        base = Base(find_source(model.base, model.layers))
        check_stored(base, adapter)
        spec, factors = adapter_export.regularized(base, spec, factors)
    name, revision = split_revision(model.base)
    if layout == "peft":
        adapter_export.write_for_peft(draft, spec, factors, name, wrapper)
    else:
        adapter_export.write_for_sglang(draft, spec, factors, name)
    if revision:
        write_json(draft / PEFT_CONFIG, read_json(draft / PEFT_CONFIG) | {"revision": revision})
