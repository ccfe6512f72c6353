"""The page's browser of episodes."""
