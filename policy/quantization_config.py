"""How a checkpoint says that it is quantized: reading other tools' descriptions, and writing ours."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from policy.errors import InputError
from policy.files import read_json

MODELOPT_FILE = "hf_quant_config.json"
NF4 = {"quant_method": "nibble", "format": "nf4", "format_version": 1, "block_size": 64}
FP8_BLOCK = (128, 128)
_MODELOPT_ALGORITHMS = ("NVFP4", "W4A16_NVFP4")

Kind = Literal["float", "modelopt", "compressed-tensors", "nf4", "fp8"]


@dataclass(frozen=True)
class Scheme:
    """A checkpoint holds each matrix either in this way, or in plain floats."""

    kind: Kind
    described: dict[str, Any]
    """The `quantization_config` of config.json."""

    @property
    def four_bit_format(self) -> str | None:
        return {"modelopt": "nvfp4", "compressed-tensors": "nvfp4", "nf4": "nf4"}.get(self.kind)


UNQUANTIZED = Scheme("float", {})


def read_scheme(name: str, folder: Path, described: Any) -> Scheme:
    if not described and (folder / MODELOPT_FILE).exists():  # Older exports have only this file.
        older = read_json(folder / MODELOPT_FILE).get("quantization", {})
        described = {"quant_method": "modelopt", **older, "ignore": older.get("exclude_modules", [])}
    match described:
        case _ if not described:
            return UNQUANTIZED
        case {"quant_algo": algorithm} if algorithm in _MODELOPT_ALGORITHMS:
            return Scheme("modelopt", described)
        case {"quant_method": "compressed-tensors", "transform_config": transforms} if transforms:
            found = "rotated weights (transform_config)"
        case {"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized" | "mixed-precision"}:
            return Scheme("compressed-tensors", described)
        case {"quant_method": "fp8", "weight_block_size": [int(rows), int(columns)]} if min(rows, columns) > 0:
            return Scheme("fp8", described)
        case {"quant_method": "nibble"}:
            if any(described.get(key) != value for key, value in NF4.items()):
                raise InputError(f"{name} is stored as {described}, and this nibble reads {NF4}: upgrade nibble")
            return Scheme("nf4", described)
        case dict():
            found = " ".join(
                str(described[key]) for key in ("quant_method", "quant_algo", "format") if key in described
            )
        case _:
            found = repr(described)
    raise InputError(
        f"{name} is stored with {found or 'an unnamed quantization'}: use a checkpoint in NVFP4 (ModelOpt's or "
        "compressed-tensors'), nibble's NF4, block-scaled FP8, bf16, fp16 or fp32"
    )


def modelopt_scheme(ignored: list[str]) -> Scheme:
    weights = {"dynamic": False, "num_bits": 4, "type": "float", "group_size": 16}
    groups = {"group_0": {"weights": weights, "targets": ["Linear"]}}
    described = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16, "config_groups": groups}
    return Scheme("modelopt", described | {"ignore": ignored})


def modelopt_file(described: dict[str, Any]) -> dict[str, Any]:
    """The same description in the form that ModelOpt also writes beside config.json."""
    scheme = {"quant_algo": described["quant_algo"], "kv_cache_quant_algo": None, "group_size": 16}
    return {"quantization": scheme | {"exclude_modules": described.get("ignore", [])}}


def fp8_scheme(ignored: list[str]) -> Scheme:
    described = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
    return Scheme("fp8", described | {"weight_block_size": list(FP8_BLOCK), "modules_to_not_convert": ignored})
