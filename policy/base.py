"""Reading a ModelOpt NVFP4 checkpoint, a tensor at a time. The 4-bit bytes are taken as they are."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from policy.errors import InputError
from policy.experts import PROJECTIONS, RoutedExperts
from policy.files import open_tensors
from policy.locate import locate_base, weight_files
from policy.nvfp4 import BLOCK, Nvfp4Stack

Shape = tuple[int, ...]
_FLOATS = ("BF16", "F16", "F32")


def empty_model(config: Any) -> Any:
    """transformers' model on the meta device."""
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config)


def logical_shapes(config: Any) -> dict[str, Shape]:
    """Every tensor of the model. A routed projection is one `[experts, out, in]` stack, with gate and up apart."""
    shapes: dict[str, Shape] = {}
    for name, tensor in empty_model(config).state_dict().items():
        if name.endswith("experts.gate_up_proj"):
            for half in ("gate_proj", "up_proj"):
                shapes[name.replace("gate_up_proj", f"{half}.weight")] = tuple(tensor.chunk(2, dim=1)[0].shape)
        else:
            shapes[f"{name}.weight" if tensor.ndim == 3 else name] = tuple(tensor.shape)
    return shapes


def expert_name(stack: str, expert: int) -> str:
    """The stored name of one expert's weight, from `...experts.gate_proj.weight`."""
    return stack.replace(".experts.", f".experts.{expert}.")


class Base:
    """A checkpoint whose headers have been checked against its config."""

    def __init__(self, name: str, layers: int | None = None) -> None:
        self.name = name
        self.folder = locate_base(name)
        self.config: Any = AutoConfig.from_pretrained(self.folder)
        del self.config.quantization_config  # We read the bytes ourselves, and transformers must not try.
        if layers is not None:
            self._truncate(layers)
        self.shapes = logical_shapes(self.config)
        files = [open_tensors(path) for path in weight_files(self.folder)]
        self._files = {name: file for file in files for name in file.keys() if self._is_used(name)}
        self._check_headers()

    def matrices(self) -> dict[str, Shape]:
        """The shape of each module that is a matrix, or a stack of them."""
        return {name.removesuffix(".weight"): shape for name, shape in self.shapes.items() if len(shape) > 1}

    def read(self, name: str) -> Tensor:
        """An unquantized tensor. It may map the file, so the caller copies it."""
        tensor = self._files[name].get_tensor(name)
        if not tensor.isfinite().all():
            raise InputError(f"{self.name}: {name} holds NaN or infinity: copy or download the base again")
        return tensor

    def read_experts(self, module: str, experts: Sequence[int]) -> RoutedExperts:
        """Some of the experts of `model.layers.N.mlp.experts`."""
        return RoutedExperts({name: self._read_stack(f"{module}.{name}.weight", experts) for name in PROJECTIONS})

    def _read_stack(self, stack: str, experts: Sequence[int]) -> Nvfp4Stack:
        def read_all(suffix: str) -> Tensor:
            names = [expert_name(stack, expert) + suffix for expert in experts]
            return torch.stack([self._files[name].get_tensor(name) for name in names])

        scales, global_scales = read_all("_scale").view(torch.uint8), read_all("_scale_2").flatten()
        if scales.max() >= 0x7F or not global_scales.isfinite().all():  # 0x7F is NaN, and the rest are negative.
            raise InputError(f"{self.name}: {stack} has a NaN or negative scale: quantize or download the base again")
        return Nvfp4Stack(read_all(""), scales, global_scales)

    def _truncate(self, layers: int) -> None:
        if layers > self.config.num_hidden_layers:
            raise InputError(f"model.layers is {layers}, but {self.name} has {self.config.num_hidden_layers}: lower it")
        self.config.num_hidden_layers = layers
        for key in ("layer_types", "mlp_layer_types", "indexer_types"):
            setattr(self.config, key, getattr(self.config, key)[:layers])

    def _is_used(self, name: str) -> bool:
        """Layers past the last are MTP's, or truncated. Activations are not quantized, so they need no scale."""
        layer = re.match(r"model\.layers\.(\d+)\.", name)
        return not name.endswith(".input_scale") and (layer is None or int(layer[1]) < self.config.num_hidden_layers)

    def _check_headers(self) -> None:
        expected: dict[str, tuple[Shape, tuple[str, ...]]] = {}
        for name, shape in self.shapes.items():
            if len(shape) < 3:
                expected[name] = shape, _FLOATS
                continue
            experts, n_out, n_in = shape
            if n_in % BLOCK:
                raise InputError(f"{self.name}: {name} has rows of {n_in}, and NVFP4 needs a multiple of {BLOCK}")
            for weight in (expert_name(name, expert) for expert in range(experts)):
                expected[weight] = (n_out, n_in // 2), ("U8",)
                expected[f"{weight}_scale"] = (n_out, n_in // BLOCK), ("F8_E4M3",)
                expected[f"{weight}_scale_2"] = (), ("F32",)

        mend = "use a whole checkpoint that matches its config.json and quantizes only the routed experts"
        if missing := expected.keys() - self._files.keys():
            raise InputError(f"{self.name} lacks {len(missing)} tensors, such as {min(missing)}: {mend}")
        if extra := self._files.keys() - expected.keys():
            raise InputError(f"{self.name} has {len(extra)} unexpected tensors, such as {min(extra)}: {mend}")
        for name, (shape, dtypes) in expected.items():
            stored = self._files[name].get_slice(name)
            if (tuple(stored.get_shape()) or (1,)) != (shape or (1,)) or stored.get_dtype() not in dtypes:
                found = f"{stored.get_dtype()} {stored.get_shape()}"
                raise InputError(f"{self.name}: {name} is {found}, not {dtypes[0]} {list(shape)}: {mend}")
