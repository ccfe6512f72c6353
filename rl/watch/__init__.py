"""Watching a run: the guard, wandb, and the terminal."""
