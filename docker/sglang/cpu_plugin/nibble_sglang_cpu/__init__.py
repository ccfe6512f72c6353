"""Lets SGLang's own server run on a plain CPU, by putting torch in place of the GPU kernels that it would call."""

import importlib
import os
import traceback

# `startup` is first, because it decides what the others' imports will load.
_PARTS = (
    *("startup", "models", "arguments", "ranks", "host_memory", "memory_saver"),
    *("products", "sampling", "attention", "windows", "kv_b_lora", "experts", "linears"),
)


def install() -> None:
    """SGLang calls this in each of its processes. Off its CPU engine, nothing is patched or even imported."""
    if os.environ.get("SGLANG_USE_CPU_ENGINE") != "1":
        return
    try:
        for part in _PARTS:
            importlib.import_module(f"{__name__}.{part}").install()
    except Exception as error:
        # SGLang would log an Exception and go on to serve with half of the patches.
        traceback.print_exc()
        raise SystemExit(f"nibble's CPU plugin does not fit this SGLang: {error}. Run `make sglang`") from error
