"""The search, the final solve and the checks as GPU kernels, in the emulator, against the CPU."""

import numpy as np
import pytest

import gajax
from gajax.backend.accelerated import AcceleratedFunction
from gajax.backend.batched import Packed

TIMES = np.linspace(0, 4, 12)
RATES = np.linspace(0.6, 2, 5)[:, None]
CURVES = 80 * np.exp(-RATES * TIMES) + 5
NOISY = CURVES + np.random.default_rng(0).normal(0, 0.5, CURVES.shape)
MODELS = {
    "curve": ("y = a*exp(-r*t) + c", NOISY, {"r": (0, 10)}),
    "counts": ("y ~ poisson(a*exp(-r*t) + c)", np.random.default_rng(1).poisson(CURVES), None),
    "ODE": ("dy/dt = r*(c - y); y(0) = a", NOISY, None),
}


@pytest.mark.allows_fit_warnings
@pytest.mark.exhaustive(cases=slice(1))
@pytest.mark.slow
@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("name", MODELS)
def test_kernel_solutions_match_cpu(name, monkeypatch):
    model, y, bounds = MODELS[name]
    call, result_types = AcceleratedFunction.__call__, set()

    def record_result(*arguments):
        result = call(*arguments)
        result_types.add(type(result.unpack()).__name__)
        return result

    monkeypatch.setattr(AcceleratedFunction, "__call__", record_result)
    data = {"t": TIMES, "y": y}
    actual = gajax.fit_each(model, data, bounds=bounds, device="interpreter")
    assert result_types == {"SearchState", "Solutions", "Checks"}
    expected = gajax.fit_each(model, data, bounds=bounds)
    np.testing.assert_array_equal(
        actual.solutions.iteration_counts, expected.solutions.iteration_counts
    )
    np.testing.assert_allclose(actual.params["r"], expected.params["r"], rtol=1e-6)
    np.testing.assert_allclose(actual.stderr["r"], expected.stderr["r"], rtol=1e-5)


@pytest.mark.slow
def test_a_kernel_with_wrong_losses_is_not_used(monkeypatch):
    call = AcceleratedFunction.__call__

    def corrupt_result(*arguments):
        result = call(*arguments)
        return Packed(1.01 * result.rows, result.packing)

    monkeypatch.setattr(AcceleratedFunction, "__call__", corrupt_result)
    with pytest.warns(RuntimeWarning, match="differ from the CPU's"):
        fits = gajax.fit_each("y = a*exp(-r*t) + 5", {"t": TIMES, "y": NOISY}, device="interpreter")
    np.testing.assert_allclose(fits.params["r"], RATES[:, 0], rtol=0.05)
