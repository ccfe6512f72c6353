"""Dividing the model among ranks."""
