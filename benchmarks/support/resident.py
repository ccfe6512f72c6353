"""A process's resident set, on Linux."""

from pathlib import Path


def resident_bytes(field: str, process: int | str = "self") -> int:
    """`VmRSS` is the present size and `VmHWM` the peak. Pages of mapped files count too.

    `getrusage` would not do, as a new process inherits its parent's peak.
    """
    return 1024 * int(Path(f"/proc/{process}/status").read_text().split(f"{field}:")[1].split()[0])


def reset_peak() -> int:
    """Lower `VmHWM` to the present size, which is returned."""
    Path("/proc/self/clear_refs").write_text("5")
    return resident_bytes("VmRSS")
