"""Refusing an NVFP4 checkpoint in which projections that SGLang multiplies as one matrix have unequal global scales."""

import math

from nibble.core.errors import InputError
from nibble.policy.base.source import Source
from nibble.policy.models.family import USE_EMBEDDED
from nibble.policy.tensor_files import open_tensors

_ENDINGS = {"modelopt": "weight_scale_2", "compressed-tensors": "weight_global_scale"}
_FUSED_WITH = {
    **{"k_proj": "q_proj", "v_proj": "q_proj", "kv_a_proj_with_mqa": "q_a_proj", "up_proj": "gate_proj", "w3": "w1"},
    **{"in_proj_z": "in_proj_qkv", "in_proj_a": "in_proj_b"},
}


def check_global_scales(source: Source, with_experts: bool) -> None:
    """Marlin takes one scale for the whole matrix, and at most warns of the others."""
    ending = _ENDINGS[source.scheme.kind]
    names = {
        name for name in source.tensor_names if name.endswith(ending) and (with_experts or ".experts." not in name)
    }
    scales, pairs = _read_scalars(source, names), {}
    for name in sorted(scales):
        parent, _, projection = name.removesuffix(f".{ending}").rpartition(".")
        # A scale that is missing is the base reader's to report.
        if (first := f"{parent}.{_FUSED_WITH.get(projection)}.{ending}") in scales:
            pairs[name] = first
    if unequal := [
        name for name, first in pairs.items() if not math.isclose(scales[name], scales[first], rel_tol=1e-5)
    ]:
        name = unequal[0]
        raise InputError(
            f"global scales are unequal in {len(unequal)} of the {len(pairs)} pairs of projections that SGLang fuses "
            f"in {source.name}, such as {name} ({scales[name]:.6g}, beside {scales[pairs[name]]:.6g}). Its Marlin "
            "kernel would use one for both: make the base with `nibble quantize` from the unquantized checkpoint, or "
            f"{USE_EMBEDDED}"
        )


def _read_scalars(source: Source, names: set[str]) -> dict[str, float]:
    scalars: dict[str, float] = {}
    for path in source.files:
        with open_tensors(path, "numpy") as file:
            headers = {name: file.get_slice(name) for name in names.intersection(file.keys())}
            wanted = [name for name, header in headers.items() if math.prod(header.get_shape()) == 1]
            needs_torch = any(headers[name].get_dtype() not in ("F32", "F16") for name in wanted)  # NumPy has no bf16.
        with open_tensors(path, "pt" if needs_torch else "numpy") as file:
            scalars |= {name: file.get_tensor(name).item() for name in wanted}
    return scalars
