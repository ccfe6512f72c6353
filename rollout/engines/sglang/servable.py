"""Refusing, before any launch, what SGLang cannot serve or would serve wrongly."""

import json

from nibble.core.errors import InputError
from nibble.policy.base.description import Description
from nibble.policy.base.source import find_description, find_source
from nibble.policy.models.family import USE_EMBEDDED
from nibble.policy.models.targets import target_of
from nibble.policy.settings import ModelChoice
from nibble.rollout.engines.sglang.formats import Served, served_of, unserved_targets
from nibble.rollout.engines.sglang.global_scales import check_global_scales
from nibble.rollout.engines.sglang.user_flags import check_user_flags, value_of
from nibble.rollout.settings import RolloutSettings

_MARLIN_HIDDEN, _MARLIN_WIDTH = 128, 64  # Its tiles.


def check_servable(model: ModelChoice, rollout: RolloutSettings, on_gpu: bool, tokens: int) -> None:
    """Weights are fetched only after all that config.json can show, and only if they are stored in NVFP4."""
    is_launched = not rollout.sglang.urls
    if is_launched:
        check_user_flags(rollout.sglang.flags)
    base = find_description(model.base, model.layers)
    served = served_of(base, model.quant)
    _check_formats(base, served)
    if rollout.routing_replay and not served.experts:
        raise InputError(f"{model.base} has no routed experts to replay: set rollout.routing_replay=false")
    _check_keys(base, served, is_launched)
    _check_family(base, tokens)
    _check_targets(model, base)

    runner = value_of(rollout.sglang.flags, "--moe-runner-backend") or "lora_marlin"
    on_marlin = "nvfp4" in served.experts and "marlin" in runner
    if is_launched and on_gpu:
        _check_division(base, rollout.gpus)
        base.family.serving.check_on_gpu(model.base, base.config)
        has_delta_nets = any(mixer.kind == "delta_net" for mixer in base.anatomy().mixers)
        if model.dtype == "fp32" and (served.experts or served.dense or has_delta_nets):
            raise InputError(
                f"on a GPU, SGLang runs {model.base} with LoRA only in bf16: set model.dtype=bf16, or {USE_EMBEDDED}"
            )
        if on_marlin or "int4" in served.experts:
            _check_marlin_tiles(base, rollout.gpus)
        if served.kind == "fp8":
            _check_fp8_blocks(base, rollout.gpus)
    elif is_launched and (unread := _unread_on_cpu(served)):
        raise InputError(
            f"on a CPU, SGLang reads only floats, MXFP4 and ModelOpt's formats, and {model.base} is stored as "
            f"{unread}: name another checkpoint, or {USE_EMBEDDED}"
        )
    if (on_marlin or "nvfp4" in served.dense) and not served.is_quantized_here:
        check_global_scales(find_source(model.base, model.layers), with_experts=on_marlin)


def _unread_on_cpu(served: Served) -> str | None:
    if served.kind in ("float", "modelopt", "mxfp4"):
        return "FP8 experts" if "fp8" in served.experts else None
    return served.kind


def _check_formats(base: Description, served: Served) -> None:
    if served.kind == "nf4":
        mend = "set model.quant=nvfp4" if served.is_quantized_here else "name the checkpoint that it was made from"
        raise InputError(f"SGLang cannot serve {base.name} in NF4: {mend}, or {USE_EMBEDDED}")
    if base.family.interleaves_experts and (others := served.experts - {"float", "mxfp4"}):
        raise InputError(
            f"SGLang cannot load the experts of {base.family.title} in {min(others).upper()}: name the published "
            f"checkpoint in MXFP4, or an unquantized one with model.quant=none, or {USE_EMBEDDED}"
        )


def _check_keys(base: Description, served: Served, is_launched: bool) -> None:
    serving, config = base.family.serving, base.config
    if not base.stored_config.get("architectures"):
        raise InputError(
            f'the config.json of {base.name} has no "architectures", by which SGLang picks a model: add it'
        )
    if served.is_quantized_here or base.is_truncated:  # The copy that is served gets the keys.
        config = serving.keys | config
    if is_launched:
        config = config | serving.overrides(base.anatomy().config)
    if wrong := {key: value for key, value in serving.keys.items() if config.get(key) != value}:
        lines = json.dumps(wrong)[1:-1]
        raise InputError(
            f"SGLang needs keys that transformers does not write: put {lines} in the config.json of {base.name}"
        )


def _check_family(base: Description, tokens: int) -> None:
    serving, title, anatomy = base.family.serving, base.family.title, base.anatomy()
    serving.check(base.name, base.config)
    if serving.needs_tower and not base.has_tower:
        raise InputError(f"SGLang loads {title} only with its vision part: name that checkpoint, or {USE_EMBEDDED}")
    for key, assumed in serving.assumes(anatomy.config).items():
        if (found := anatomy.config.get(key)) != assumed:
            raise InputError(
                f"{key} is {found} in {base.name}, and SGLang's {title} would use {assumed}: {USE_EMBEDDED}"
            )
    window = min((mixer.window for mixer in anatomy.mixers if mixer.window), default=tokens)
    if window < tokens and not serving.obeys_windows:
        raise InputError(
            f"SGLang's {title} ignores the sliding window of {window} tokens in {base.name}, and an episode may have "
            f"{tokens}: set trainer.token_budget={window}, or {USE_EMBEDDED}"
        )


def _check_targets(model: ModelChoice, base: Description) -> None:
    """Targets that are left to the default lack these already."""
    causes = unserved_targets(model)
    asked = model.lora.targets if "targets" in model.lora.model_fields_set else ()
    if refused := [target for target in asked if target in causes]:
        present = {target_of(name.rpartition(".")[0]) for name in base.anatomy().shapes}
        kept = ",".join(target for target in asked if target not in causes and target in present)
        mend = f"set model.lora.targets=[{kept}]" if kept else "leave out model.lora.targets"
        if getattr(model, "adapter", None):
            mend = f"merge the adapter into the base with `nibble export`, or use one without {refused[0]}"
        raise InputError(f"the LoRA targets include {refused[0]}, and {causes[refused[0]]}: {mend}, or {USE_EMBEDDED}")


def _expert_width(base: Description) -> int:
    """0 where there are none."""
    return max((shape[1] for shape in base.anatomy().routed.values()), default=0)


def _check_division(base: Description, gpus: int) -> None:
    """Tensor parallelism cuts heads and MLPs evenly. It repeats attention's key heads if there are too few."""
    anatomy = base.anatomy()
    if gpus > 1 and not base.family.serving.divides:
        raise InputError(f"SGLang runs {base.family.title} on one GPU: set rollout.gpus=1, and raise rollout.replicas")
    sizes = [("num_attention_heads", mixer.heads) for mixer in anatomy.mixers if mixer.kind != "delta_net"]
    for mixer in anatomy.mixers:
        if mixer.kind == "delta_net":
            sizes.append(("linear_num_key_heads", mixer.key_heads))
        elif gpus % mixer.key_heads:
            sizes.append(("num_key_value_heads", mixer.key_heads))
    sizes += [
        ("an MLP's width", shape[0]) for name, shape in anatomy.shapes.items() if name.endswith("mlp.up_proj.weight")
    ]
    for key, size in (*sizes, ("the experts' width", _expert_width(base))):
        if size % gpus:
            raise InputError(
                f"rollout.gpus is {gpus}, and {key} of {base.name} is {size}: choose a number that divides it"
            )


def _check_marlin_tiles(base: Description, gpus: int) -> None:
    if (hidden := base.anatomy().config["hidden_size"]) % _MARLIN_HIDDEN:
        raise InputError(
            f"SGLang's Marlin kernel needs a hidden_size that is a multiple of {_MARLIN_HIDDEN}, and {base.name} has "
            f"{hidden}: {USE_EMBEDDED}"
        )
    if (width := _expert_width(base)) // gpus % _MARLIN_WIDTH:
        raise InputError(
            f"SGLang's Marlin kernel needs a multiple of {_MARLIN_WIDTH} of an expert's width on each GPU, and "
            f"{base.name} has {width} over {gpus}: {USE_EMBEDDED if width % _MARLIN_WIDTH else 'lower rollout.gpus'}"
        )


def _check_fp8_blocks(base: Description, gpus: int) -> None:
    rows, width = (base.scheme.described.get("weight_block_size") or [1])[0], _expert_width(base)
    if width // gpus % rows:
        raise InputError(
            f"SGLang needs whole FP8 blocks of {rows} rows on each GPU, and the experts of {base.name} have {width} "
            f"over {gpus}: set model.quant=nvfp4{'' if width % rows else ', or lower rollout.gpus'}"
        )
