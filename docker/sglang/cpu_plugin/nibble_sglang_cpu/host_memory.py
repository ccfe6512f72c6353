"""Pinned memory needs a CUDA driver. With no device to copy to, ordinary memory does the same job."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.mem_cache.pool_host import common as host_pools
from torch import Tensor

from nibble_sglang_cpu.patching import replace, wrap


def install() -> None:
    # The LoRA backend and pool pin their buffers on any device.
    for factory in ("tensor", "zeros", "empty"):
        wrap(torch, factory, _create_unpinned)
    wrap(Tensor, "pin_memory", _leave_unpinned)
    # So does the record of routed experts, by registering its buffer with the driver.
    replace(host_pools, "_cuda_host_register", _leave_unregistered)


def _create_unpinned(factory: Callable[..., Tensor], *args: Any, pin_memory: bool = False, **kwargs: Any) -> Tensor:
    return factory(*args, **kwargs)


def _leave_unpinned(pin: Callable[..., Tensor], tensor: Tensor) -> Tensor:
    return tensor


def _leave_unregistered(buffer: Tensor, registration_granularity_bytes: int | None = None) -> None:
    pass
