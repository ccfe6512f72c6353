"""The plan against what the trainer's GPUs really hold."""

import logging
from collections.abc import Callable

from rl.memory.machine import GB
from rl.memory.ranks import CUDA_BYTES, RankMemory
from trainer.gpu_usage import GpuUsage

log = logging.getLogger("nibble")


def log_usage(planned: RankMemory, measure: Callable[[], GpuUsage | None]) -> None:
    if (used := measure()) is None:
        return
    other = CUDA_BYTES + planned.nccl_bytes
    tensors = planned.total_bytes - planned.allowance_bytes - planned.nccl_bytes
    log.info(
        "GPU memory of the fullest trainer rank so far, against the plan for a whole trainer.token_budget:\n"
        f"  tensors at their peak: {used.tensor_bytes / GB:.1f} GB used, {tensors / GB:.1f} planned\n"
        f"  with torch's freed blocks: {used.reserved_bytes / GB:.1f} GB used, "
        f"{(planned.total_bytes - other) / GB:.1f} planned\n"
        f"  CUDA, NCCL and any engine on that GPU: {used.other_bytes / GB:.1f} GB used, "
        f"{other / GB:.1f} planned without an engine"
    )
