"""What the ranks really take of their GPUs."""

from dataclasses import dataclass


@dataclass(frozen=True)
class GpuUsage:
    """Each is the most of any rank."""

    tensor_bytes: int
    """At their peak."""
    reserved_bytes: int
    """The peak of torch's allocator: the tensors, and the freed blocks that it keeps."""
    other_bytes: int
    """Now, outside that allocator: CUDA, NCCL, and any other process on the GPU."""
