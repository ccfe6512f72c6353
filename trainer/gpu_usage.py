"""What the ranks really take of their GPUs. The driver reads the result, so torch is imported only to measure."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class GpuUsage:
    """Each is the most of any rank."""

    tensor_bytes: int
    """At their peak."""
    reserved_bytes: int
    """The peak of torch's allocator: the tensors, and the freed blocks that it keeps."""
    other_bytes: int
    """Now, outside that allocator: CUDA, NCCL, and any other process on the GPU."""


def measure_gpu_usage(device: Any) -> GpuUsage | None:
    """All ranks must call it. None on a CPU."""
    import torch

    if device.type != "cuda":
        return None
    free, total = torch.cuda.mem_get_info(device)
    peaks = torch.cuda.max_memory_allocated(device), torch.cuda.max_memory_reserved(device)
    sizes = torch.tensor([*peaks, total - free - torch.cuda.memory_reserved(device)], device=device)
    torch.distributed.all_reduce(sizes, torch.distributed.ReduceOp.MAX)
    return GpuUsage(*sizes.tolist())
