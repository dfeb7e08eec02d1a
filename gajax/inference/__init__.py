"""Statistical inference on a fit: standard errors, identifiability, residual tests and scores."""
