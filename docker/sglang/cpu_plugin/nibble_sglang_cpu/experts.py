"""Routed experts in 4 bits, and with LoRA. SGLang has torch code only for those that are unquantized and have none."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from sglang.srt.layers.moe import MoeRunnerBackend
from sglang.srt.layers.moe.moe_runner.runner import MoeRunner
from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput
from sglang.srt.layers.quantization.modelopt_quant import ModelOptFp4Config, ModelOptNvFp4FusedMoEMethod
from sglang.srt.layers.quantization.mxfp4 import Mxfp4MoEMethod
from sglang.srt.layers.quantization.unquant import UnquantizedFusedMoEMethod
from sglang.srt.lora.backend import base_backend
from sglang.srt.model_executor import model_runner
from torch import Tensor, nn

from nibble_sglang_cpu.patching import replace, wrap

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
# SGLang's own code for a CPU also takes GELU with tanh.
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"silu": F.silu, "gelu": partial(F.gelu, approximate="tanh")}


def install() -> None:
    # The stock method refuses any device but a recent GPU, and repacks the loaded bytes for that GPU's kernel.
    replace(ModelOptNvFp4FusedMoEMethod, "__init__", _load_as_for_marlin)
    replace(ModelOptNvFp4FusedMoEMethod, "create_moe_runner", _postpone_runner)
    replace(ModelOptNvFp4FusedMoEMethod, "process_weights_after_loading", _decode_experts)
    replace(Mxfp4MoEMethod, "process_weights_after_loading", _decode_mxfp4_experts)
    # The GPU's kernels have no fp32, in which alone the server can be compared closely with the trainer.
    dtypes = [*ModelOptFp4Config.get_supported_act_dtypes(), torch.float32]
    replace(ModelOptFp4Config, "get_supported_act_dtypes", lambda *config: dtypes)
    # On a CPU only a layer with LoRA calls its runner, which launches Triton kernels.
    replace(MoeRunner, "run", _run_with_lora)
    wrap(base_backend, "_compute_moe_lora_info", _map_tokens_to_adapters)
    # For its AMX kernels, SGLang pads an MLP's width to a multiple of 32 on any CPU. No adapter would then fit.
    replace(model_runner, "adjust_config_with_unaligned_cpu_tp", _leave_unpadded)


def _leave_unpadded(model: Any, load_config: Any, tp_size: int) -> Any:
    for key in ("linear_num_key_heads", "linear_num_value_heads"):  # The delta nets read the padded counts.
        if count := getattr(model.hf_text_config, key, None):
            setattr(model.hf_text_config, f"{key}_cpu", count)
    return model


def _load_as_for_marlin(method: Any, quant_config: Any) -> None:
    """For Marlin, SGLang's loader leaves the checkpoint's layout as it is: gate above up, and no padding."""
    method.quant_config, method._moe_runner_backend = quant_config, MoeRunnerBackend.MARLIN
    method._implicit_cutlass = method.enable_flashinfer_trtllm_moe = method.use_flashinfer_trtllm_weight_layout = False


def _postpone_runner(method: Any, layer: Any, moe_runner_config: Any) -> None:
    method.moe_runner_config = moe_runner_config


def _decode_experts(method: Any, layer: Any) -> None:
    """From here on it is an unquantized layer. As under Marlin, activations are not quantized."""
    for stack in ("w13_weight", "w2_weight"):
        weights = decode_nvfp4(*(getattr(layer, stack + suffix).data for suffix in ("", "_scale", "_scale_2")))
        setattr(layer, stack, nn.Parameter(weights.to(layer.params_dtype), requires_grad=False))
    _make_unquantized(layer)


def _decode_mxfp4_experts(method: Any, layer: Any) -> None:
    for stack in ("w13_weight", "w2_weight"):
        codes, exponents = getattr(layer, stack).data, getattr(layer, f"{stack}_scale").data
        weights = decode_nvfp4(codes, (exponents.float() - 127).exp2(), torch.ones(len(codes)))
        setattr(layer, stack, nn.Parameter(weights.to(layer.params_dtype), requires_grad=False))
    _make_unquantized(layer)


def _make_unquantized(layer: Any) -> None:
    layer.quant_method = UnquantizedFusedMoEMethod()
    layer.quant_method.create_moe_runner(layer, layer.moe_runner_config)


def decode_nvfp4(codes: Tensor, block_scales: Tensor, global_scales: Tensor) -> Tensor:
    """`codes` are `[experts, out, in / 2]`. An expert has one global scale, or one each for gate and up."""
    experts, rows, blocks = block_scales.shape
    table = torch.tensor([*_E2M1, *(-value for value in _E2M1)], dtype=torch.float32)
    values = table[torch.stack([codes & 15, codes >> 4], dim=-1).int()].view(experts, rows, blocks, -1)
    by_matrix = global_scales.view(experts, -1)
    by_row = by_matrix.repeat_interleave(rows // by_matrix.shape[1], dim=1)
    return (values * (block_scales.float() * by_row[..., None])[..., None]).flatten(2)


def _map_tokens_to_adapters(compute: Callable[..., Any], tokens: int, *args: Any, max_len: int) -> Any:
    """SGLang asserts that a kernel's grid would cover the batch, taking the longest request for the longest segment.

    The torch backend merges an adapter's requests into one segment, so a batch of over 256 tokens would fail that.
    """
    return compute(tokens, *args, max_len=tokens)


def _run_with_lora(runner: Any, dispatch_output: Any, quant_info: Any, lora_info: Any) -> Any:
    """The result lacks `routed_scaling_factor`, which off CUDA the model applies itself."""
    _check_is_known(runner.config, quant_info)
    hidden, routing = dispatch_output.hidden_states, dispatch_output.topk_output
    experts, top_k = len(quant_info.w2_weight), routing.topk_ids.shape[1]
    # One group for each pair of adapter and expert. The slot of a token with no adapter is -1.
    slots = lora_info.token_lora_mapping[: len(hidden), None]
    pairs, order = (slots * experts + routing.topk_ids).flatten().sort()
    groups, sizes = pairs.unique_consecutive(return_counts=True)
    tokens = order // top_k
    outputs = [
        _run_expert(inputs, group // experts, group % experts, quant_info, lora_info, runner.config)
        for group, inputs in zip(groups.tolist(), hidden[tokens].split(sizes.tolist()), strict=True)
    ]
    weighted = torch.cat(outputs).float() * routing.topk_weights.flatten()[order, None]
    total = weighted.new_zeros(hidden.shape).index_add_(0, tokens, weighted)
    return StandardCombineInput(hidden_states=total.to(hidden.dtype))


def _run_expert(inputs: Tensor, slot: int, expert: int, base: Any, lora: Any, config: Any) -> Tensor:
    """The pool has multiplied B by the adapter's scale. A factor is as wide as the largest rank that it may hold."""
    rank = int(lora.lora_ranks[slot]) if slot >= 0 else 0
    is_clamped = config.gemm1_alpha is not None  # As in gpt-oss, whose gate and up also take turns.

    def halves(rows: Tensor) -> tuple[Tensor, ...]:
        return (rows[::2], rows[1::2]) if is_clamped else rows.chunk(2)

    def factor(pool: Tensor, is_outer: bool) -> Tensor:
        return pool[slot, 0 if is_outer and lora.experts_shared_outer_loras else expert]

    def project(x: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
        y = F.linear(x, weight, None if bias is None else bias.to(x.dtype))
        return y + F.linear(F.linear(x, a[:rank]), b[:, :rank]) if rank else y

    gate, up = (
        project(inputs, *operands)
        for operands in zip(
            halves(base.w13_weight[expert]),
            (None, None) if base.b13 is None else halves(base.b13[expert]),
            factor(lora.gate_up_lora_a_weights, is_outer=True).chunk(2),
            halves(factor(lora.gate_up_lora_b_weights, is_outer=False)),
            strict=True,
        )
    )
    if is_clamped:
        gate, up = gate.clamp(max=(limit := config.gemm1_clamp_limit)), up.clamp(-limit, limit)
        inner = gate * (gate * config.gemm1_alpha).sigmoid() * (up + 1)
    else:
        inner = _ACTIVATIONS[config.activation](gate) * up
    down_a, down_b = factor(lora.down_lora_a_weights, is_outer=False), factor(lora.down_lora_b_weights, is_outer=True)
    return project(inner, base.w2_weight[expert], None if base.b2 is None else base.b2[expert], down_a, down_b)


def _check_is_known(config: Any, base: Any) -> None:
    variations = {
        f"the activation {config.activation}": config.activation not in _ACTIVATIONS,
        "no gate": not config.is_gated,
        "a clamp other than gpt-oss's": config.swiglu_limit is not None,
        "routing weights on their inputs": config.apply_router_weight_on_input,
        "outputs that are not summed": config.no_combine,
        "quantized weights other than NVFP4": base.w2_weight.element_size() == 1,
    }
    for variation, is_present in variations.items():
        if is_present:
            raise NotImplementedError(f"the CPU server has no LoRA for experts that have {variation}")
