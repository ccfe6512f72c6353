"""Ray: the cluster, and the actors on it."""
