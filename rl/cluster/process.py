"""Preparing a process to hold a model."""

import logging
import os
import warnings


def prepare_model_process(use_gpu: bool = False) -> None:
    """Call before torch is imported. Models are put on the first GPU that the process can see."""
    if not use_gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    # On import, these list the GPU libraries that they did not find.
    warnings.filterwarnings("ignore", category=UserWarning, module=r"megatron|fla\.")
    logging.getLogger("torch.utils.cpp_extension").addFilter(
        lambda record: "No CUDA runtime" not in record.getMessage()
    )


def use_threads(threads: int) -> None:
    """Call before torch is imported."""
    os.environ["OMP_NUM_THREADS"] = str(threads)
    # By default a waiting thread spins for milliseconds, on a core that another actor or an emulator may need.
    os.environ.setdefault("GOMP_SPINCOUNT", "20000")
