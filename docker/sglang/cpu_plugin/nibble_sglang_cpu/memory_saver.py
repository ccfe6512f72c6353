"""Releasing and resuming the KV cache. torch_memory_saver does it by unmapping GPU memory, whose contents are lost.

Here the contents are overwritten with NaN, or -1 in a table of integers, so that a stale read shows. The memory stays.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from sglang.srt.constants import GPU_MEMORY_TYPE_KV_CACHE, GPU_MEMORY_TYPE_WEIGHTS
from sglang.srt.utils.torch_memory_saver_adapter import TorchMemorySaverAdapter, _TorchMemorySaverAdapterNoop
from torch.overrides import TorchFunctionMode

from nibble_sglang_cpu.patching import replace, wrap


def install() -> None:
    saver = PoisoningSaver()
    replace(TorchMemorySaverAdapter, "create", lambda enable: saver if enable else _TorchMemorySaverAdapterNoop())
    # A release ends by waiting for the default device, which to a CUDA build of torch is CUDA even with no GPU.
    wrap(torch, "get_device_module", lambda module_of, device=None: module_of(device or "cpu"))


class PoisoningSaver(_TorchMemorySaverAdapterNoop):
    enabled = True

    def __init__(self) -> None:
        self._cache: list[torch.UntypedStorage] = []

    def region(self, tag: str, enable_cpu_backup: bool = False) -> AbstractContextManager[Any]:
        return _Allocations(self._cache) if tag == GPU_MEMORY_TYPE_KV_CACHE else nullcontext()

    def pause(self, tag: str) -> None:
        if tag == GPU_MEMORY_TYPE_WEIGHTS:
            raise NotImplementedError('the CPU server cannot release its weights: send {"tags": ["kv_cache"]}')
        if tag == GPU_MEMORY_TYPE_KV_CACHE:
            for storage in self._cache:
                torch.empty(0, dtype=torch.uint8).set_(storage).fill_(0xFF)


class _Allocations(TorchFunctionMode):
    """Collects the storage of each tensor that is created while it is active."""

    def __init__(self, storages: list[torch.UntypedStorage]) -> None:
        super().__init__()
        self._storages = storages

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function.__name__ in ("empty", "zeros", "ones", "full"):
            self._storages.append(result.untyped_storage())
        return result
