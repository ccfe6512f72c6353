"""Tensor and sequence parallelism around transformers' modules, with Megatron's collectives.

An attention or an MLP holds only this rank's heads or channels, as `layout` cut them. It is given all the tokens, and
its output is summed over the ranks, each of which keeps its own tokens. Megatron's parallel linears would exchange
tokens inside the module, which takes their number from its input, and they could not hold 4-bit weights.
"""

from collections.abc import Callable
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor, nn

from nibble.trainer.parallel.layout import BY_COLUMNS, BY_ROWS

_Step = Callable[[Tensor], Tensor]


def own_tokens(x: Tensor) -> Tensor:
    """Of `[..., tokens, channels]`. A copy, so that what saves it does not keep the others' alive."""
    return x if _ranks() == 1 else x.chunk(_ranks(), dim=-2)[_rank()].clone()


def all_tokens(x: Tensor) -> Tensor:
    return _by_token(tensor_parallel.gather_from_sequence_parallel_region, x)


def summed_for_own_tokens(x: Tensor) -> Tensor:
    return _by_token(tensor_parallel.reduce_scatter_to_sequence_parallel_region, x)


def divide_layer(layer: nn.Module) -> None:
    """Call it once the LoRAs are attached: their terms must be added before any exchange."""
    if _ranks() == 1:
        return
    for block in layer.children():
        for part in (block, *block.children()):
            if any(name in BY_COLUMNS for name, _ in part.named_children()):
                # What wraps a recurrent module must see all the tokens too.
                _around(block if hasattr(block, "recurrent") else part, all_tokens, summed_for_own_tokens)
                _divide_block(part)


def _divide_block(block: Any) -> None:
    for name, module in block.named_children():
        if name in BY_COLUMNS:
            if module.bias is not None and _rank():
                module.bias.zero_()
        elif isinstance(module, nn.Linear) and name not in BY_ROWS:  # Every rank has it whole.
            _around(module, own_tokens, all_tokens)
        elif name in ("q_norm", "k_norm") and len(module.weight) > block.head_dim:  # One norm over all the heads.
            _around(module, _all_channels, lambda x: x.chunk(_ranks(), dim=-1)[_rank()].clone())


def divide_delta_net(net: Any) -> None:
    """Its convolution has all the queries' channels, then the keys', then the values'. A rank needs a part of each."""
    if _ranks() == 1:
        return
    weight, sizes = net.conv1d.weight, [net.key_dim, net.key_dim, net.value_dim]

    def own(x: Tensor, dim: int) -> Tensor:
        return torch.cat([part.chunk(_ranks(), dim)[_rank()] for part in x.split(sizes, dim)], dim)

    weight.data = own(weight.data, 0)
    if hasattr(net, "in_proj_qkv"):  # In that order too, and it was cut evenly.
        _around(net.in_proj_qkv, lambda x: x, lambda x: own(_all_channels(x), -1))
    for size in ("num_k_heads", "num_v_heads", "key_dim", "value_dim", "conv_dim"):
        setattr(net, size, getattr(net, size) // _ranks())


def _around(module: nn.Module, before: _Step, after: _Step) -> None:
    """transformers passes the hidden states first or by name, and some of its modules return them in a tuple."""

    def on_input(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        if args:
            return (before(args[0]), *args[1:]), kwargs
        return args, kwargs | {"hidden_states": before(kwargs["hidden_states"])}

    def on_output(module: nn.Module, args: Any, output: Any) -> Any:
        return (after(output[0]), *output[1:]) if isinstance(output, tuple) else after(output)

    module.register_forward_pre_hook(on_input, with_kwargs=True)
    module.register_forward_hook(on_output)


def _by_token(collective: _Step, x: Tensor) -> Tensor:
    """Megatron has the tokens on the first axis, and transformers has a batch of one before them."""
    return x if _ranks() == 1 else collective(x.flatten(0, -2)).view(*x.shape[:-2], -1, x.shape[-1])


def _all_channels(x: Tensor) -> Tensor:
    return tensor_parallel.all_gather_last_dim_from_tensor_parallel_region(x)


def _ranks() -> int:
    return parallel_state.get_tensor_model_parallel_world_size()


def _rank() -> int:
    return parallel_state.get_tensor_model_parallel_rank()
