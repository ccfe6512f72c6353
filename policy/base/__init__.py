"""Finding, reading, quantizing and writing a base."""
