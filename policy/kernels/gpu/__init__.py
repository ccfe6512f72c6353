"""Kernels for GPUs."""

import importlib
from types import ModuleType

from nibble.core.errors import InputError


def import_kernel(kernel: str, library: str, mend: str) -> ModuleType:
    try:
        return importlib.import_module(f"nibble.policy.kernels.gpu.{kernel}")
    except (ImportError, OSError, RuntimeError, AssertionError) as error:  # The others: a compiled part is missing.
        raise InputError(f"{library} cannot be imported ({error}): {mend}") from error
