"""Result objects, and simulation and export of a fitted model."""
