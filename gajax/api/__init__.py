"""The public entry points, one module for each."""
