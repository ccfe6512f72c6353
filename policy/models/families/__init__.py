"""A file for each family. Each has a tuple `FAMILIES`, which the registry finds."""
