"""Preparing a process to hold a model."""

import logging
import os
import warnings


def prepare_model_process() -> None:
    """Call before torch is imported."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # The models run on the CPU, and Megatron would use a GPU that it saw.
    # On import, these list the GPU libraries that they did not find.
    warnings.filterwarnings("ignore", category=UserWarning, module="megatron")
    logging.getLogger("torch.utils.cpp_extension").addFilter(
        lambda record: "No CUDA runtime" not in record.getMessage()
    )
