"""Super Mario Bros. as a text environment."""
