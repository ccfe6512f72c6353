"""Which modules a `quantization_config` stores in which way, in each tool's own words."""

import fnmatch
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from nibble.policy.quant.formats import FORMATS

FP8 = "fp8"


class Unreadable(Exception):
    """Its text names the method or the option."""


@dataclass(frozen=True)
class Storage:
    form: str
    """`fp8`, or a key of `FORMATS`."""
    scaled_by: Literal["tensor", "channel"] | tuple[int, int] = "tensor"
    """What one scale covers, in FP8 and INT4. A pair is a block's rows and columns."""


Rules = list[tuple[re.Pattern[str], Storage | None]]
"""The first that matches a linear's whole name decides. None is plain floats."""
_ANY = re.compile(".*")
_MODELOPT = {"NVFP4": Storage("nvfp4"), "W4A16_NVFP4": Storage("nvfp4"), "FP8": Storage(FP8)}
_COMPRESSED_FORMATS = ("nvfp4-pack-quantized", "pack-quantized", "float-quantized", "naive-quantized")


def rules_of(kind: str, described: dict[str, Any]) -> Rules:
    unconverted = described.get("modules_to_not_convert") or described.get("ignored_layers") or ()
    match kind:
        case "modelopt":
            return _modelopt_rules(described)
        case "compressed-tensors":
            return _compressed_rules(described)
        case "fp8":
            block = described.get("weight_block_size")
            storage = Storage(FP8, "tensor" if block is None else _block(block))
            return [(_globs([*unconverted, "lm_head", "weights_proj"]), None), (_ANY, storage)]
        case "mxfp4":
            return [(_globs(unconverted), None), (_globs(["experts"]), Storage("mxfp4"))]
        case "nf4":
            return [(_ANY, Storage("nf4"))]
    return []


def _modelopt_rules(described: dict[str, Any]) -> Rules:
    modules: dict[str, list[str]] = {described["quant_algo"]: ["*"]}
    if described["quant_algo"] == "MIXED_PRECISION":
        modules = {}
        for module, own in (described.get("quantized_layers") or {}).items():
            modules.setdefault(own["quant_algo"], []).append(module)
    if not modules:
        raise Unreadable("ModelOpt's MIXED_PRECISION and no quantized_layers")
    if unknown := modules.keys() - _MODELOPT.keys():
        raise Unreadable(f"modelopt {min(unknown)}")
    ignored = described.get("ignore") or described.get("exclude_modules") or ()
    return [(_globs(ignored), None), *((_globs(names), _MODELOPT[algorithm]) for algorithm, names in modules.items())]


def _compressed_rules(described: dict[str, Any]) -> Rules:
    if described.get("transform_config"):
        raise Unreadable("rotated weights (transform_config)")
    if (sparse := (described.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise Unreadable(f"compressed-tensors {sparse}")
    layout = described.get("format")
    groups = [group for group in (described.get("config_groups") or {}).values() if group.get("weights")]
    targets = [
        (target, _compressed_storage(group.get("format") or layout, group["weights"]))
        for group in groups
        for target in group["targets"]
    ]
    if not groups:
        if layout != "nvfp4-pack-quantized":
            raise Unreadable(f"compressed-tensors {layout} and no config_groups")
        targets = [("Linear", Storage("nvfp4"))]
    # As compressed-tensors ranks them: a name, then a pattern, then a class.
    targets.sort(key=lambda pair: (pair[0] == "Linear", pair[0].startswith("re:")))
    ignored = [(target, None) for target in described.get("ignore") or ()]
    return [(_compressed_target(target), storage) for target, storage in (*ignored, *targets)]


def _compressed_storage(layout: str | None, weights: dict[str, Any]) -> Storage:
    number, group = f"{weights.get('type', 'int')}{weights.get('num_bits', 8)}", weights.get("group_size")
    strategy = weights.get("strategy") or ("group" if group else "tensor")
    if layout not in (*_COMPRESSED_FORMATS, "mixed-precision"):
        raise Unreadable(f"compressed-tensors {layout}")
    if not weights.get("symmetric", True):
        raise Unreadable(f"asymmetric {number}, which has zero points")
    if weights.get("actorder") not in (None, False, "weight", "static"):  # Those leave the columns in order.
        raise Unreadable(f"{number} whose columns are reordered (actorder={weights['actorder']})")
    match number, strategy:
        case "float4", _ if group == FORMATS["nvfp4"].block:
            return Storage("nvfp4")
        case "int4", "group" if group and group >= FORMATS["int4"].block and group.bit_count() == 1:
            return Storage("int4", (1, group))
        case "float8", "tensor" | "channel":
            return Storage(FP8, strategy)
        case "float8", "block":
            return Storage(FP8, _block(weights.get("block_structure")))
    scales = f"groups of {group}" if group and group > 0 else f"a scale for each {strategy}"
    raise Unreadable(f"compressed-tensors {layout}, as {number} with {scales}")


def _compressed_target(target: str) -> re.Pattern[str]:
    if target.startswith("re:"):
        return re.compile(f"(?:{target.removeprefix('re:')}).*")
    return _ANY if target == "Linear" else re.compile(re.escape(target))


def _block(sides: Any) -> tuple[int, int]:
    match sides:
        case [int(rows), int(columns)] if min(rows, columns) > 0:
            return rows, columns
    raise Unreadable(f"fp8 in blocks of {sides}")


def _globs(patterns: Iterable[str]) -> re.Pattern[str]:
    """Each names a module with all that is inside it, and may leave out the modules around it."""
    choices = "|".join(re.sub(r"\\[Zz]$", "", fnmatch.translate(pattern)) for pattern in patterns) or "(?!)"
    return re.compile(rf"(?:.*\.)?(?:{choices})(?:\..*)?")
