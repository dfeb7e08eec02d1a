"""The stages of a fit, between an entry point and its result."""
