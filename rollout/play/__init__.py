"""Playing episodes in environments."""
