"""Gradient training with optax."""
