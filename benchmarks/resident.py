"""This process's resident set, on Linux."""

from pathlib import Path


def resident_bytes(field: str) -> int:
    """`VmRSS` is the present size and `VmHWM` the peak. Pages of mapped files count too.

    `getrusage` would not do, as a new process inherits its parent's peak.
    """
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])
