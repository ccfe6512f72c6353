"""One-turn episodes from a JSONL file of prompts, scored by a Python function."""
