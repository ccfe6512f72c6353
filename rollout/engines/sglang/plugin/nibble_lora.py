"""An SGLang plugin that lets its LoRA layers and kernels adapt every projection of the families that nibble trains.

SGLang sizes LoRA buffers by formulas that do not fit Gemma 4 or the delta nets, and has no names for some of their
projections. SGLang's interpreter finds this file on PYTHONPATH, so it imports nothing of nibble's.
"""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

EXCEPT_EXPERTS = "except_experts"
"""Among the target modules, it keeps the names of an MLP's projections from covering the routed experts too."""
_NAMES = ("in_proj_qkvz", "in_proj_ba", "out_proj", "per_layer_input_gate", "per_layer_projection", EXCEPT_EXPERTS)
_TOWER = re.compile("vision|visual|audio|projector")


def install() -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    hooks: dict[str, Callable[..., Any]] = {
        "server_args.ServerArgs.add_cli_args": _accept_names,
        "lora.lora_manager.LoRAManager.init_lora_modules": _wrap_layers,
        "lora.mem_pool.get_stacked_multiply": lambda stock, name, *model: (
            2 if name == "in_proj_ba" else stock(name, *model)
        ),
        "lora.mem_pool.get_hidden_dim": _sizes_by_config,
        "lora.mem_pool.LoRAMemoryPool.get_lora_A_shape": functools.partial(_buffer_shape, "A"),
        "lora.mem_pool.LoRAMemoryPool.get_lora_B_shape": functools.partial(_buffer_shape, "B"),
        "lora.lora.LoRAAdapter._normalize_weights": _stack_factors,
    }
    for name, hook in hooks.items():
        HookRegistry.register(f"sglang.srt.{name}", hook, HookType.AROUND)


def _accept_names(add: Callable[[Any], None], parser: Any) -> None:
    add(parser)
    option = parser._option_string_actions["--lora-target-modules"]
    option.choices = [*option.choices, *_NAMES]


def _wrap_layers(wrap: Callable[[Any], None], manager: Any) -> None:
    from sglang.srt.distributed.utils import get_group_rank_size

    model, has_experts = manager.base_model, EXCEPT_EXPERTS not in manager.target_modules
    manager.target_modules.discard(EXCEPT_EXPERTS)
    allows = getattr(model, "should_apply_lora", lambda name: True)
    model.should_apply_lora = lambda name: (
        allows(name) and not _TOWER.search(name) and (has_experts or not name.endswith(".experts"))
    )
    wrap(manager)

    for net in model.modules() if "in_proj_ba" in manager.target_modules else ():
        if not hasattr(net, "in_proj_ba"):
            continue
        net.alt_stream = None  # On two streams at once, its two input projections would share LoRA's workspace.
        if manager.base_hf_config.model_type == "qwen3_next":  # Its rows go by head, and a rank has a run of them.
            for layer in (net.in_proj_qkvz, net.in_proj_ba):
                rank, ranks = get_group_rank_size(layer.base_layer.tp_group)
                layer.slice_lora_b_weights = lambda b, rank=rank, ranks=ranks: b.chunk(ranks)[rank]


def _sizes_by_config(stock: Any, name: str, config: Any, model: Any, *others: int) -> Any:
    """Some models' own methods know no experts."""
    return stock(name, config, None if name.endswith("_moe") else model, *others)


def _buffer_shape(
    letter: str, stock: Callable[..., Any], pool: Any, name: str, model: Any, rank: int, index: int
) -> tuple[int, ...]:
    """The sizes are those of this rank's own layer. A buffer that no layer reads is empty."""
    from sglang.srt.lora.mem_pool import get_stacked_multiply

    wanted = ".experts" if pool.is_moe_module(name) else f".{name}"
    layer = next((layer for path, layer in _adapted(model).get(index, ()) if path.endswith(wanted)), None)
    if pool.is_shared_moe_module(name) or (layer is not None and pool.is_moe_module(name)):
        return tuple(stock(pool, name, model, rank, index))
    if layer is None:
        return pool.max_device_loras, 0, 0
    if letter == "A":
        inputs = getattr(layer, "input_size_per_partition", layer.input_size)
        return pool.max_device_loras, rank * get_stacked_multiply(name, model), inputs
    return pool.max_device_loras, sum(getattr(layer, "output_partition_sizes", [layer.output_size])), rank


@functools.cache
def _adapted(model: Any) -> dict[int, list[tuple[str, Any]]]:
    """By the number of their decoder layer, the layers that have LoRA, and their paths."""
    from sglang.srt.layers.utils import get_layer_id

    found: dict[int, list[tuple[str, Any]]] = {}
    for path, module in model.named_modules():
        if hasattr(module, "set_lora_info"):
            found.setdefault(get_layer_id(path), []).append((path, getattr(module, "base_layer", module)))
    return found


def _stack_factors(stack: Callable[[Any], None], adapter: Any) -> None:
    """Before SGLang stacks the factors of a fused layer, gives it those that it would miss."""
    config = adapter.base_hf_config
    for index, layer in enumerate(adapter.layers):
        for name in list(layer.weights):
            if ".in_proj_" in name:
                _stack_delta_net(layer.weights, name)
            elif ".q_proj." in name and config.model_type.startswith("gemma4"):
                _complete_gemma(layer.weights, name, adapter, index)
    stack(adapter)


def _stack_delta_net(weights: dict[str, Tensor], name: str) -> None:
    is_a = ".lora_A." in name
    if ".in_proj_qkv." in name:  # SGLang joins the three again, so it does not matter where they part.
        factor = weights.pop(name)
        for letter, part in zip("qkv", 3 * [factor] if is_a else factor.tensor_split(3), strict=True):
            weights[name.replace("in_proj_qkv", f"in_proj_{letter}")] = part
    elif ".in_proj_b." in name:
        parts = [weights.pop(name), weights.pop(name.replace("in_proj_b", "in_proj_a"))]
        weights[name.replace("in_proj_b", "in_proj_ba")] = torch.cat(parts)
    elif ".in_proj_ba." in name and is_a:
        weights[name] = weights[name].repeat(2, 1)


def _complete_gemma(weights: dict[str, Tensor], query: str, adapter: Any, index: int) -> None:
    """SGLang gives every layer keys and values, though some read an earlier layer's, or use their keys as values."""
    config, key, value = adapter.base_hf_config, query.replace("q_proj", "k_proj"), query.replace("q_proj", "v_proj")
    if index >= config.num_hidden_layers - config.num_kv_shared_layers:
        fused = next(layer for path, layer in _adapted(adapter.base_model)[index] if path.endswith(".qkv_proj"))
        rows = len(weights[query]) if ".lora_A." in query else fused.total_num_kv_heads * fused.head_size
        weights[key] = weights[value] = weights[query].new_zeros(rows, weights[query].shape[1])
    elif config.attention_k_eq_v and config.layer_types[index] == "full_attention":
        weights[value] = weights[key]
