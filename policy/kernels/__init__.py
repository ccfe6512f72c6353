"""CPU kernels that work on NVFP4 bytes."""
