"""Equation parsing and validation, and analysis of parameter scales, linearity and symmetries."""
