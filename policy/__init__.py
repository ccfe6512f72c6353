"""What the trainer and the engines share: 4-bit formats, kernels, the base reader and LoRA."""
