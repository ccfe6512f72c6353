"""The planner's arithmetic: how many bytes a rank or an engine holds. Nothing here allocates them."""
