"""The adapter, its files, and importing, exporting and merging it."""
