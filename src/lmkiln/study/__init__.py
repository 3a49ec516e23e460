"""Comparing variants of a model over seeds."""
