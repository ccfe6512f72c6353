"""Episodes from a table of prompts, with tools if there are any, scored by Python functions."""
