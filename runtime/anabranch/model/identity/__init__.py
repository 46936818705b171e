"""Digests that say whether two calls of a step have the same inputs."""
