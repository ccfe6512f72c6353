"""Conversations to token ids and back, as the base's own chat template has them. SFT and episodes both use it."""
