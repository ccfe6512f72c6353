"""Reading a recipe, and resolving it into a job."""
