"""Spans and metrics over OTLP. Without an endpoint `start` gives `None`, and nothing is loaded."""
