"""Physical models on public measurements. Each model was selected on its training data only."""
