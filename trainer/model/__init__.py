"""The model in Megatron's terms."""
