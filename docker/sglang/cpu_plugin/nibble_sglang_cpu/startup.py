"""Makes the start short. None of this changes what the server computes."""

import multiprocessing
import os
from collections.abc import Callable
from typing import Any

import torch

from nibble_sglang_cpu.patching import wrap


def install() -> None:
    # Otherwise SGLang imports every model that it knows. It still does so for one that this package lacks.
    os.environ.setdefault("SGLANG_EXTERNAL_MODEL_PACKAGE", "nibble_sglang_cpu.models")
    # The router and the sampler are under torch.compile, which would build C++ during the first requests.
    torch.compiler.set_stance("force_eager")
    torch.jit._state.disable()  # Mistral 3 imports all of transformers' models, and some compile when imported.

    from sglang.srt.entrypoints import engine  # Only now, because it may import the registry of models.

    wrap(engine, "_set_envs_and_config", _fork_children)


def _fork_children(configure: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """SGLang spawns its scheduler and detokenizer because CUDA cannot be forked, and each then imports it all again."""
    configure(*args, **kwargs)
    multiprocessing.set_start_method("fork", force=True)
