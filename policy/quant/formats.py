"""The sizes of the formats that stay in 4 bits once loaded. The planner reads them, so this needs no torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Format:
    title: str
    block: int
    """How many neighbours in a row a cut must not split."""
    bytes_a_weight: float
    """With the scales."""


FORMATS = {
    "nvfp4": Format("NVFP4", 16, 1 / 2 + 1 / 16),
    "nf4": Format("NF4", 64, 1 / 2 + 4 / 64),
    "mxfp4": Format("MXFP4", 32, 1 / 2 + 1 / 32),
    "int4": Format("INT4", 32, 1 / 2 + 2 / 32),  # Kimi's: a bf16 scale for 32 weights.
}
