"""Converts equations and Python functions into the `System` interface."""
