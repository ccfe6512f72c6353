"""Stands in for SGLang's compiled kernels, which it imports on every device. Any name imports, and none can run."""

from collections.abc import Callable
from typing import Any, NoReturn


def __getattr__(name: str) -> Callable[..., NoReturn]:
    if name.startswith("__"):
        raise AttributeError(name)

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            f"sgl_kernel.{name} is a compiled kernel, and this is the CPU build of SGLang: "
            "leave out the option that needs it, or run `make sglang SGLANG_BUILD=gpu` on a machine with a GPU"
        )

    return refuse
