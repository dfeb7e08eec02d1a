"""The stiff solver: sparse algebra, steps, finite differences and the search over decades."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate

import gajax
from gajax import backend
from gajax.methods.hybrid.search import HybridSearch
from gajax.models.ode.jacobian import TracedRates
from gajax.models.ode.sparse_lu import SparseLU
from gajax.objective import Setup
from gajax.objective.simulation import Simulation
from gajax.parameters.axes import AsinhAxes
from gajax.pipeline.context import read_problem

WIDE_BOUNDS = gajax.Param(1e-6, 1e8, scale="log")
BINDING = """
bound = kon*L*R - koff*P
dL/dt = -kel*L - bound; dR/dt = kin - 0.1*R - bound; dP/dt = bound - kint*P
L(0) = 100; R(0) = 10*kin; P(0) = 0
"""
TRUTH = {"kon": 90, "koff": 2, "kel": 0.015, "kin": 0.3, "kint": 0.2}


def simulate_binding(t, kon, koff, kel, kin, kint):
    def compute_rates(_, x):
        bound = kon * x[0] * x[1] - koff * x[2]
        return [-kel * x[0] - bound, kin - 0.1 * x[1] - bound, bound - kint * x[2]]

    start = [100, 10 * kin, 0]
    x = integrate.solve_ivp(compute_rates, t[[0, -1]], start, "LSODA", t, rtol=1e-11, atol=1e-14).y
    return {"t": t, "L": x[0], "P": x[2]}


@pytest.mark.parametrize(("size", "density"), [(1, 0), (6, 0), (6, 1), (14, 0.2)])
def test_sparse_solve_matches_lapack(size, density):
    random = np.random.default_rng(size)
    pattern = random.random((size, size)) < density
    matrices = random.normal(size=(3, size, size)) * pattern + size * np.eye(size)
    right_sides, plan = random.normal(size=(size, 3)), SparseLU(pattern)
    with backend.pin_jax_config():
        solve = jax.jit(
            lambda entries: plan.solve_system(plan.factor_matrix(entries), list(right_sides))
        )
        actual = solve(matrices[:, plan.rows, plan.columns].T)
    np.testing.assert_allclose(
        actual, np.linalg.solve(matrices, right_sides.T[..., None])[..., 0].T
    )


def test_dense_row_is_eliminated_last_without_fill_in():
    pattern = np.eye(30, dtype=bool)
    pattern[0] = pattern[:, 0] = True
    assert len(SparseLU(pattern).rows) == pattern.sum()


def test_sparse_jacobian_matches_dense():
    def compute_rates(a, b, c, d):
        return [a * b - jnp.exp(k) * d, jnp.sin(b), k, c / (1 + d * d)]

    with backend.pin_jax_config():
        k, x = jnp.array([0.5]), jnp.array([[0.3], [1.2], [-0.7], [2.0]])
        traced_rates = TracedRates(compute_rates, list(x))
        actual = traced_rates.compute_jacobian(x, *np.indices((4, 4)).reshape(2, -1)).reshape(4, 4)
        expected = jax.jacfwd(lambda x: jnp.stack(compute_rates(*x)))(x).reshape(4, 4)
    np.testing.assert_allclose(actual, expected, rtol=1e-14)
    np.testing.assert_array_equal(traced_rates.pattern, np.asarray(expected) != 0)


@pytest.mark.slow
def test_small_state_is_accurate_alongside_large_state():
    t = np.linspace(0, 6, 4)
    text = "db/dt = -1e-3*k*b; b(0) = 1e9; dy/dt = v; dv/dt = -25*k*y; y(0) = 1e-3; v(0) = 0"
    problem = read_problem(Setup(model=text, stiff=True, steps=8), {"t": t, "y": t, "b": t})
    actual = problem.predict_experiments(np.ones(1))[0][:, problem.system.outputs.index("y")]
    np.testing.assert_allclose(actual, 1e-3 * np.cos(5 * t), atol=1e-7)


@pytest.mark.slow
def test_batched_finite_differences_match_exact_normal_equations():
    t = np.linspace(0, 100, 12)
    runs = [simulate_binding(t, **TRUTH), simulate_binding(t[:7], **TRUTH | {"kel": 0.03})]
    bounds = {"kel": gajax.Param(0, None, per_experiment=True), "kon": WIDE_BOUNDS}
    problem = read_problem(Setup(model=BINDING, bounds=bounds, stiff=True, steps=8), runs)
    values = np.array([TRUTH[entry.name] for entry in problem.space.free])[:, None] * [1.3, np.nan]
    indices, axes = (
        tuple(range(len(values))),
        AsinhAxes.from_space(problem.space, problem.analysis.parameter_scales),
    )

    def compute_gram(objective, values, data):
        return Simulation.compute_gram(objective, values, data, indices)

    actual = backend.call_program(
        compute_gram, problem.objective, values, problem.data._replace(axes=axes)
    )
    expected = backend.call_program(compute_gram, problem.objective, values[:, :1], problem.data)
    assert actual[0][0] == pytest.approx(expected[0][0], rel=1e-9)
    column_norms = np.sqrt(np.einsum("iie->ie", expected[1][..., 0]))
    scaled_grams = (
        result[1][..., 0] / column_norms / column_norms[:, None] for result in (actual, expected)
    )
    np.testing.assert_allclose(*scaled_grams, atol=1e-4)
    assert np.isnan(actual[0][1])


@pytest.mark.allows_fit_warnings
@pytest.mark.slow
def test_rates_over_decades_are_recovered_without_calibration():
    data = simulate_binding(np.linspace(0, 200, 40), **TRUTH)
    fit = gajax.fit(BINDING, data, bounds=WIDE_BOUNDS, weights="balanced", seeds=2)
    assert fit.params == pytest.approx(TRUTH, rel=0.02)
    assert "stiff" in fit.description.simulation
    noisy = data | {"L": data["L"] + np.random.default_rng(0).normal(0, 0.5, 40)}
    fit = gajax.fit(BINDING, noisy, bounds=WIDE_BOUNDS, loss="mse", seeds=2)
    assert fit.calibration.evaluations == 0
    assert gajax.replay(fit)


@pytest.mark.allows_fit_warnings
@pytest.mark.slow
def test_interrupted_result_is_checked_for_integration_error(monkeypatch):
    advance = HybridSearch.advance

    def advance_or_interrupt(self, states, *arguments):
        if states[0].steps:
            raise KeyboardInterrupt
        return advance(self, states, *arguments)

    monkeypatch.setattr(HybridSearch, "advance", advance_or_interrupt)
    t = np.arange(12.0)
    data = {"t": t, "y": np.exp(-2 * t) + np.random.default_rng(0).normal(0, 1e-4, 12)}
    for step_count, is_inaccurate in (2, True), (64, False):
        with pytest.raises(gajax.Interrupted) as exception_info:
            gajax.fit("dy/dt = -r*y; y(0) = 1", data, steps=step_count, seeds=1)
        assert (
            any("integrator's error" in w for w in exception_info.value.result.warnings)
            == is_inaccurate
        )
