"""Every patch of megatron-core. It assumes CUDA and NCCL, and most of these make it run on a CPU, over gloo.

For that, Megatron's modules are given a stand-in for `torch`, so the rest of the process sees the real one.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from megatron.core import optimizer, parallel_state, utils
from megatron.core.distributed import param_and_grad_buffer
from megatron.core.optimizer import clip_grads
from megatron.core.transformer.moe import token_dispatcher

from nibble.core.errors import InputError
from nibble.policy.layers.experts import sum_by_token


class _Overlay:
    """A module with some attributes replaced."""

    def __init__(self, module: Any, **replacements: Any) -> None:
        self._module = module
        self.__dict__.update(replacements)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


class _NoStream:
    def __init__(self, *args: Any, **kwargs: Any) -> None: ...
    def wait_stream(self, other: object) -> None: ...
    def synchronize(self) -> None: ...
    def record_event(self) -> "_NoStream":
        return self


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def make(*args: Any, **kwargs: Any) -> torch.Tensor:
        return factory(*args, **kwargs | {"device": "cpu"})

    return make


def _all_gather_unevenly(outputs: list[torch.Tensor], tensor: torch.Tensor, group: Any) -> None:
    """gloo wants equal sizes, and expert-tensor parallelism gathers whatever rows each rank was sent."""
    padded = tensor.new_zeros(len(outputs) + 1, max(map(len, outputs)), *tensor.shape[1:])
    padded[-1, : len(tensor)] = tensor
    torch.distributed.all_gather(list(padded[:-1]), padded[-1], group=group)
    for output, received in zip(outputs, padded, strict=False):
        output.copy_(received[: len(output)])


def _to_host(value: Any, as_numpy: bool = False, record_stream: bool = False) -> Any:
    return value.numpy() if as_numpy and torch.is_tensor(value) else value


FUNCTIONS: dict[tuple[Any, str], Callable[..., Any]] = {
    (token_dispatcher, "maybe_move_tensor_to_cpu"): _to_host,  # It honours as_numpy only for a CUDA tensor.
}
CUDA = _Overlay(
    torch.cuda,
    current_device=lambda: "cpu",  # Where buffers are allocated.
    Stream=_NoStream,  # The token dispatcher copies its counts to the host on a side stream.
    current_stream=_NoStream,
    is_current_stream_capturing=lambda: False,  # These two after each exchange between pipeline stages.
    synchronize=lambda: None,
)
DISTRIBUTED = _Overlay(torch.distributed, all_gather=_all_gather_unevenly)
TORCH = _Overlay(
    torch,
    cuda=CUDA,
    distributed=DISTRIBUTED,
    zeros=_on_cpu(torch.zeros),  # The schedule and the gradient norm write device="cuda".
    tensor=_on_cpu(torch.tensor),
)


def _unpermute(rows: torch.Tensor, tokens: torch.Tensor, restore_shape: torch.Size, **unused: Any) -> torch.Tensor:
    """Megatron's adds with atomics, so a forward pass would not repeat, and a recomputed layer would differ."""
    return sum_by_token(rows, tokens, restore_shape[0])


def _l2_norm(chunk: int, flag: torch.Tensor, lists: list[list[torch.Tensor]], each: bool) -> tuple[torch.Tensor, None]:
    """Without Transformer Engine or Apex, Megatron's waits for the GPU once for each gradient."""
    return torch.nn.utils.get_total_norm(lists[0]).reshape(1), None


def _unless_alone(collective: Callable[..., Any]) -> Callable[..., Any]:
    """Alone, gloo would copy a buffer onto itself, with a second team of OpenMP threads.

    Once there are more of those than cores, none spins, and every small product pays 0.1 ms to wake one.
    """

    @functools.wraps(collective)
    def run(output: torch.Tensor, given: torch.Tensor, *, group: Any, **options: Any) -> Any:
        is_idle = group.size() == 1 and output.data_ptr() == given.data_ptr()
        return None if is_idle else collective(output, given, group=group, **options)

    return run


def has_lazy_nccl_option() -> bool:
    """A torch that lacks it makes communicators lazily as long as no device is bound to the groups."""
    return hasattr(torch.distributed.ProcessGroupNCCL.Options, "lazy_init")


def _lazy_nccl_options(name: str, configs: object) -> Any:
    """Megatron makes some twenty groups, and few are used. Each one's communicator would take GPU memory."""
    options = torch.distributed.ProcessGroupNCCL.Options()
    options.lazy_init = True
    return options


def patch_for(device: torch.device) -> None:
    """Call before Megatron's groups are made, and once every Megatron module that will be used has been imported."""
    token_dispatcher.unpermute = _unpermute
    if clip_grads.l2_norm_impl is utils.local_multi_tensor_l2_norm:
        clip_grads.l2_norm_impl = _l2_norm
    # Megatron's small fused functions would need a C++ compiler, and be compiled again as the packs' shapes change.
    torch.compiler.set_stance("force_eager")
    if device.type == "cpu":
        _patch_for_cpu()
    elif has_lazy_nccl_option():
        parallel_state.get_nccl_options = _lazy_nccl_options


@functools.cache
def _patch_for_cpu() -> None:
    if not optimizer.USING_PYTORCH_OPTIMIZER:
        raise InputError(
            "Megatron found the Adam of Transformer Engine or Apex, which needs a GPU: "
            "train on one, or in an environment without them"
        )
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.") and vars(module).get("torch") is torch:
            vars(module)["torch"] = TORCH
    for (owner, name), replacement in FUNCTIONS.items():
        setattr(owner, name, replacement)
    for name in ("dist_all_gather_func", "dist_reduce_scatter_func"):
        setattr(param_and_grad_buffer, name, _unless_alone(getattr(param_and_grad_buffer, name)))


@contextmanager
def cuda_type_names() -> Iterator[None]:
    """The mixed-precision optimizer recognises bf16 by comparing `type()` with "torch.cuda.BFloat16Tensor"."""

    def as_on_a_gpu(self: torch.Tensor) -> str:
        return "torch.cuda." + torch.Tensor.type(self).rpartition(".")[2]

    torch.nn.Parameter.type = as_on_a_gpu  # type: ignore
    try:
        yield
    finally:
        del torch.nn.Parameter.type
