"""Speculative branch-and-merge work for agents, on Ray."""
