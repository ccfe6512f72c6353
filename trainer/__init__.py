"""The Megatron trainer: model, batching, losses and optimizer."""
