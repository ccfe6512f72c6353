"""Making the C allocator give freed memory back to the system."""

import ctypes

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", lambda pad: 0)  # Only glibc has it.


def release_freed_memory() -> None:
    _malloc_trim(0)
