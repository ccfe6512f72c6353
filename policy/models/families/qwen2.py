"""Qwen2 and Qwen2.5: dense, with biases on queries, keys and values."""

from nibble.policy.models.family import Family

FAMILIES = (Family("qwen2", "Qwen2.5", windows="by_layer_type"),)
