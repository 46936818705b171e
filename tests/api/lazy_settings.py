"""A module that a step imports as it runs."""

MODEL = None
