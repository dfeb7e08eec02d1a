"""Differential equations and their integrators."""
