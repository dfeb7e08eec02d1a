"""Error metrics shared by the studies."""

import numpy as np


def compute_free_run_rmse(fit, data, output, n_init, **options):
    """Return the free-run RMSE. As the benchmarks allow, the first `n_init` rows set the state."""
    predicted = fit.simulate(data, warmup=n_init, **options).iloc[:, 0].to_numpy()
    measured = data.numbers(output)[options.get("rows", slice(None))]
    return compute_rmse((predicted - measured)[n_init:])


def compute_rmse(residuals):
    return float(np.sqrt(np.mean(np.square(residuals))))
