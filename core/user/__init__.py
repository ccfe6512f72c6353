"""Users' code: finding a function, describing it as a tool, calling it, and how that fails."""
