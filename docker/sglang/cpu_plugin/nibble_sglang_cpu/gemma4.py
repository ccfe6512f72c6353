"""On a CPU, SGLang's Gemma 4 calls fused kernels for its norms and its routing. It has torch code for other devices."""

from sglang.srt.layers.layernorm import Gemma4RMSNorm

from nibble_sglang_cpu.patching import declare, replace, take_general_paths


def install() -> None:
    declare("gemma_qkv_rmsnorm_cpu", "gemma_rmsnorm_residual_scalar_cpu", "gemma_dual_rmsnorm_residual_scalar_cpu")
    declare("gemma4_fused_routing_cpu", "gemma_routing_post_topk_cpu")
    take_general_paths("sglang.srt.models.gemma4_causal")
    # The router folds its scale into a norm that is said to have none. The kernels apply it, and torch's code does not.
    replace(
        Gemma4RMSNorm,
        "forward_native",
        lambda norm, x: (norm._norm(x.float()) * (norm.weight + norm.scale_shift)).type_as(x),
    )
