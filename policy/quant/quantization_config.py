"""How a checkpoint says that it is quantized: reading other tools' descriptions, and writing ours."""

import functools
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from nibble.core.errors import InputError
from nibble.core.files import read_json
from nibble.policy.quant.formats import FORMATS
from nibble.policy.quant.storage import Rules, Storage, Unreadable, rules_of

MODELOPT_FILE = "hf_quant_config.json"
NF4 = {"quant_method": "nibble", "format": "nf4", "format_version": 1, "block_size": 64}
FP8_BLOCK = (128, 128)

Kind = Literal["float", "modelopt", "compressed-tensors", "nf4", "fp8", "mxfp4"]


@dataclass(frozen=True)
class Scheme:
    """A checkpoint holds each matrix in one of its `storages`, or in plain floats."""

    kind: Kind
    """Whose names the tensors have."""
    described: dict[str, Any]
    """The `quantization_config` of config.json."""

    @functools.cached_property
    def rules(self) -> Rules:
        return rules_of(self.kind, self.described)

    @property
    def storages(self) -> list[Storage]:
        return list(dict.fromkeys(storage for _, storage in self.rules if storage))

    @property
    def four_bit_format(self) -> str | None:
        """The first, if it has several."""
        return next((storage.form for storage in self.storages if storage.form in FORMATS), None)

    def storage_of(self, names: Collection[str]) -> Storage | None:
        """Of a linear that goes by any of those names."""
        return next((storage for pattern, storage in self.rules if any(map(pattern.fullmatch, names))), None)


UNQUANTIZED = Scheme("float", {})


def read_scheme(name: str, folder: Path, described: Any) -> Scheme:
    if not described and (folder / MODELOPT_FILE).exists():  # Older exports have only this file.
        older = read_json(folder / MODELOPT_FILE).get("quantization", {})
        described = {"quant_method": "modelopt", **older, "ignore": older.get("exclude_modules", [])}
    if not described:
        return UNQUANTIZED
    try:
        scheme = Scheme(_kind_of(name, described), described)
        if not scheme.storages:
            raise Unreadable("a quantization that names no weights")
    except Unreadable as found:
        raise InputError(
            f"{name} is stored with {found}: use a checkpoint in NVFP4 (ModelOpt's or compressed-tensors'), gpt-oss's "
            "MXFP4, compressed-tensors' symmetric INT4, nibble's NF4, FP8, bf16, fp16 or fp32"
        ) from None
    except (KeyError, TypeError, AttributeError, re.error) as error:
        raise InputError(f"the quantization_config of {name} is malformed ({error!r}): restore the file") from None
    return scheme


def _kind_of(name: str, described: Any) -> Kind:
    match described:
        case {"quant_algo": str()}:
            return "modelopt"
        case {"quant_method": "compressed-tensors" | "fp8" | "mxfp4" as method}:
            return method
        case {"quant_method": "nibble"}:
            if any(described.get(key) != value for key, value in NF4.items()):
                raise InputError(f"{name} is stored as {described}, and this nibble reads {NF4}: upgrade nibble")
            return "nf4"
        case dict():
            found = " ".join(str(described[key]) for key in ("quant_method", "format") if key in described)
            raise Unreadable(found or "an unnamed quantization")
    raise Unreadable(repr(described))


def modelopt_scheme(ignored: list[str]) -> Scheme:
    weights = {"dynamic": False, "num_bits": 4, "type": "float", "group_size": 16}
    groups = {"group_0": {"weights": weights, "targets": ["Linear"]}}
    described = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16, "config_groups": groups}
    return Scheme("modelopt", described | {"ignore": ignored})


def modelopt_file(described: dict[str, Any]) -> dict[str, Any]:
    """The same description in the form that ModelOpt also writes beside config.json."""
    scheme = {"quant_algo": described["quant_algo"], "kv_cache_quant_algo": None, "group_size": 16}
    mixed = {key: described[key] for key in ("quantized_layers",) if key in described}
    return {"quantization": scheme | mixed | {"exclude_modules": described.get("ignore", [])}}


def fp8_scheme(ignored: list[str]) -> Scheme:
    described = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
    return Scheme("fp8", described | {"weight_block_size": list(FP8_BLOCK), "modules_to_not_convert": ignored})
