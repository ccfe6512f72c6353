"""Lets a server have several tensor-parallel ranks, which talk over gloo."""

from collections.abc import Callable
from typing import Any

from sglang.srt.distributed import bootstrap, parallel_state

from nibble_sglang_cpu.patching import replace, wrap


def install() -> None:
    # SGLang wants a NUMA node for each rank.
    replace(bootstrap, "_bind_threads_if_cpu", lambda *, device: None)
    wrap(parallel_state.GroupCoordinator, "__init__", _without_gpu_communicators)


def _without_gpu_communicators(build: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """A CUDA build of torch brings NCCL, which SGLang then tries on any device."""
    build(*args, **kwargs | {"use_pynccl": False, "use_custom_allreduce": False})
