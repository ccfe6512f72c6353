"""What the quantized formats are built from: Numba kernels for a CPU, and plain torch for any device."""
