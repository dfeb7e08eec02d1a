"""Model-independent solvers: Levenberg-Marquardt, bounded least squares, quasi-Newton, CMA-ES."""
