"""The replicas: scheduling, syncing and restarting them."""
