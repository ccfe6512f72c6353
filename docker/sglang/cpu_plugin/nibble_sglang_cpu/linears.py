"""ModelOpt's dense layers, in NVFP4 and FP8. They are decoded once, to what Marlin would multiply by."""

from typing import Any

import torch
import torch.nn.functional as F
from sglang.srt.layers.quantization import modelopt_quant as modelopt
from torch import nn

from nibble_sglang_cpu.experts import decode_nvfp4
from nibble_sglang_cpu.patching import replace


def install() -> None:
    for method in (
        modelopt.ModelOptFp4LinearMethod,
        modelopt.ModelOptNvFp4A16LinearMethod,
        modelopt.ModelOptFp8LinearMethod,
    ):
        replace(method, "process_weights_after_loading", _decode)
        replace(method, "apply", lambda method, layer, x, bias=None: F.linear(x, layer.weight, bias))
    dtypes = [*modelopt.ModelOptMixedPrecisionConfig.get_supported_act_dtypes(), torch.float32]
    for config in (modelopt.ModelOptMixedPrecisionConfig, modelopt.ModelOptFp8Config):
        replace(config, "get_supported_act_dtypes", lambda *config: dtypes)


def _decode(method: Any, layer: Any) -> None:
    if layer.weight.dtype == torch.uint8:
        weight = decode_nvfp4(layer.weight[None], layer.weight_scale[None], layer.weight_scale_2.max())[0]
    else:
        weight = (
            layer.weight.float() * layer.weight_scale.repeat_interleave(torch.tensor(layer.logical_widths))[:, None]
        )
    layer.weight = nn.Parameter(weight.to(layer.params_dtype), requires_grad=False)
