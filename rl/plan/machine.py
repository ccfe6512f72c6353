"""What a plan is for: a named GPU, or else this host."""

import os
import subprocess
from dataclasses import dataclass

from nibble.core.host_memory import host_ram
from nibble.rl.recipe.schema import GPU_GB

GB = 10**9


@dataclass(frozen=True)
class Machine:
    name: str
    capacity: int
    """Bytes of one GPU, or of the RAM that all actors share."""
    on_gpu: bool = True
    gpus: int | None = None
    """None is as many as the recipe needs."""
    is_named: bool = False


def machine_for(gpu: str | float | None, device: str) -> Machine:
    """From the recipe's `plan.gpu` and `model.device`."""
    if device != "cpu":
        if isinstance(gpu, str):
            return Machine(gpu, GPU_GB[gpu] * GB, is_named=True)
        if gpu is not None:
            return Machine("a GPU", int(gpu * GB), is_named=True)
        if found := _host_gpus():
            size, name = min(found)
            return Machine(f"this host's {name}", size, gpus=len(found))
        if device == "cuda":
            return Machine("this host, which has no GPU", 0)
    return Machine("this host's RAM", host_ram(), on_gpu=False)


def _host_gpus() -> list[tuple[int, str]]:
    """Asking torch would cost its import, and a CUDA context in the driver."""
    command = ["nvidia-smi", "--query-gpu=index,uuid,memory.total,name", "--format=csv,noheader,nounits"]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    try:
        lines = subprocess.run(command, capture_output=True, text=True, check=True, timeout=30).stdout.splitlines()
        return [
            (int(mebibytes) * 2**20, name)
            for index, uuid, mebibytes, name in (line.split(", ", 3) for line in lines)
            if visible is None or {index, uuid} & set(visible.split(","))
        ]
    except (OSError, ValueError, subprocess.SubprocessError):
        return []
