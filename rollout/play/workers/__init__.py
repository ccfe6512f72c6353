"""Worker processes for users' code, which runs on their main thread, and is killed when it takes too long."""
