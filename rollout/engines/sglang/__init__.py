"""The engine that is an SGLang server, in its own Python environment."""
