"""Engines, which turn prompts into sampled ids."""
