"""The run: command line, recipe, loop, Ray placement, run folder and tracking."""
