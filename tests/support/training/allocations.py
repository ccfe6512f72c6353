"""Watching the tensors that torch's operators make, in backward too."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def storages_of(values):
    return {value.untyped_storage(): value for value in tree_leaves(values) if isinstance(value, torch.Tensor)}


class Allocations(TorchDispatchMode):
    def __init__(self, device=None):
        """With a type of `device`, those elsewhere do not count."""
        super().__init__()
        self._device = device
        self.most_elements = self.peak_bytes = self._live_bytes = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result, given = operator(*args, **kwargs or {}), storages_of((args, kwargs))
        for storage, tensor in storages_of(result).items():
            if storage not in given and self._device in (None, tensor.device.type):
                self.most_elements = max(self.most_elements, tensor.numel())
                self._count(storage.nbytes())
                weakref.finalize(storage, self._count, -storage.nbytes())
        return result

    def _count(self, size):
        self._live_bytes += size
        self.peak_bytes = max(self.peak_bytes, self._live_bytes)
