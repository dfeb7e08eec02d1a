import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import ARX, EXACT_DATA, LINE_DATA, NOISY
from scipy import optimize, signal

import gajax
from experiments import nist, systems

FM = "y = a1*sin(w1*x + a2*sin(w2*x + a3*sin(w3*x)))"


@pytest.mark.allows_fit_warnings
@pytest.mark.exhaustive(cases=slice(0, None, 3))
@pytest.mark.slow
@pytest.mark.parametrize("name", nist.EQUATIONS)
def test_nist_problems_are_solved_without_guess_in_any_units(shared_data, name):
    problem = nist.load_problem(shared_data / "nist", name)
    assert problem.is_solved(gajax.fit(problem.equation, problem.data).loss)
    for x_unit, y_unit in (
        [] if name in nist.FIXED_UNITS else [(1e3, 1), (1e-3, 1), (1, 1e3), (1, 1e-3)]
    ):
        data = {"x": problem.data["x"] * x_unit, "y": problem.data["y"] * y_unit}
        assert problem.is_solved(gajax.fit(problem.equation, data).loss, y_unit)


@pytest.mark.slow
def test_fm_problem_is_solved_within_budget():
    x = 2 * np.pi * np.arange(101) / 100
    data = {"x": x, "y": np.sin(5 * x - 1.5 * np.sin(4.8 * x + 2 * np.sin(4.9 * x)))}
    method = gajax.Hybrid(evaluations=150_000)
    runs = gajax.fit(FM, data, bounds=(-6.4, 6.35), method=method, seeds=25).runs
    assert sum(run.loss * 101 < 1e-3 for run in runs) >= 24
    assert max(run.evaluations for run in runs) <= 150_000


@pytest.mark.slow
def test_gas_furnace_is_solved_without_bounds(shared_data):
    inputs = " + ".join(f"b{lag}*InputGasRate[k-{lag}]" for lag in (3, 4, 5))
    path = shared_data / "gas_furnace" / "gas_furnace.csv"
    assert gajax.fit(f"CO2[k] = a*CO2[k-1] + {inputs} + c", path).loss == pytest.approx(
        0.68993, 1e-5
    )


@pytest.mark.allows_fit_warnings
@pytest.mark.slow
def test_no_seed_ends_in_the_reduced_order_filters_local_minimum():
    u = np.random.default_rng(1).normal(size=20_000)
    data = {"u": u, "y": signal.lfilter([0.05, -0.4], [1, -1.1314, 0.25], u)}
    for run in gajax.fit("y[k] = p*y[k-1] + b*u[k]", data, seeds=32).runs:
        assert run.params == pytest.approx({"p": 0.906, "b": -0.311}, abs=0.01)


@pytest.mark.allows_fit_warnings
@pytest.mark.exhaustive
@pytest.mark.slow
def test_equation_4_2_is_recovered_with_cauchy_loss():
    options = {"bounds": (-32, 32), "loss": "cauchy", "loss_scale": 1, "initial": "rest"}
    draws = (
        systems.simulate_filter_data(systems.step_nonlinear_filter, draw) for draw in range(10)
    )
    fits = (gajax.fit(systems.NONLINEAR, data, **options) for data in draws)
    assert sum(fit.params == pytest.approx(systems.FILTER_TRUTH, abs=0.05) for fit in fits) >= 8


@pytest.mark.slow
@pytest.mark.parametrize(("amplitude", "start"), [(2, 0), (-2, 0), (2, 30)])
def test_lowest_frequency_alias_is_returned(amplitude, start):
    t = start + np.arange(200) / 100
    data = {"t": t, "y": amplitude * np.sin(2 * np.pi * 7 * t)}
    for run in gajax.fit("y = A*sin(2*pi*f*t)", data, seeds=16).runs:
        assert run.params == pytest.approx({"A": amplitude, "f": 7})


@pytest.mark.slow
def test_noisy_sine_is_canonicalized():
    t = np.arange(500) / 1000
    y = 3 * np.sin(2 * np.pi * 137 * t + 2.5) + np.random.default_rng(0).normal(0, 0.5, t.size)
    for run in gajax.fit("y = A*sin(2*pi*f*t + phase)", {"t": t, "y": y}).runs:
        assert run.params == pytest.approx({"A": 3, "f": 137, "phase": 2.5}, abs=0.1)


@pytest.mark.slow
def test_equivalent_solutions_have_canonical_order():
    x = np.linspace(0, 5, 60)
    data = {"x": x, "y": 2 * np.exp(-3 * x) + np.exp(-0.5 * x)}
    for run in gajax.fit("y = a*exp(-r*x) + b*exp(-s*x)", data).runs:
        assert run.params == pytest.approx({"a": 1, "r": 0.5, "b": 2, "s": 3})


@pytest.mark.slow
@pytest.mark.parametrize("bound", [(1, 30), gajax.Param(1, 30, integer=True)])
def test_unknown_delay_is_recovered(bound):
    u = np.random.default_rng(0).normal(size=300).cumsum()
    data = {"u": u, "y": signal.lfilter([0] * 11 + [0.4], [1, -0.7], u)}
    fit = gajax.fit("y[k] = a*y[k-1] + b*u[k-n]", data, bounds={"n": bound})
    assert all(run.params == pytest.approx({"a": 0.7, "b": 0.4, "n": 11}) for run in fit.runs)
    assert fit.description.scored == 270


def test_a_delay_needs_bounds():
    with pytest.raises(ValueError, match="lag 'n' of 'u' requires bounds"):
        gajax.fit("y[k] = b*u[k-n]", EXACT_DATA)


@pytest.mark.slow
def test_per_experiment_parameter_is_fitted():
    rates = {"b": 0.5, "a": 2.0, "c": 4.0}
    x, names = np.repeat(np.linspace(0, 2, 9), 3), [*rates] * 9
    data = {"x": x, "who": names, "y": 5 * np.exp(-x * [rates[name] for name in names])}
    bounds = {"r": gajax.Param(per_experiment=True)}
    fit = gajax.fit("y = A*exp(-r*x)", data, by="who", bounds=bounds)
    assert fit.params == pytest.approx({"A": 5, "r[b]": 0.5, "r[a]": 2, "r[c]": 4})
    np.testing.assert_allclose(fit.simulate(data)["y"], data["y"])
    assert fit.simulate({"x": [1.0], "who": ["a"]})["y"][0] == pytest.approx(5 * np.exp(-2))
    with pytest.raises(ValueError, match="'r' was fitted for each"):
        fit.simulate({"x": [1.0], "who": ["d"]})


@pytest.mark.allows_fit_warnings
@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
def test_linear_parameters_within_bounds_match_scipy(seed):
    rng = np.random.default_rng(seed)
    x, y = rng.uniform(0, 2, 30), rng.normal(size=30)
    expected = optimize.lsq_linear(np.vander(x, 5, increasing=True), y, (-0.3, 0.3), "bvls")
    fit = gajax.fit("y = a + b*x + c*x^2 + d*x^3 + e*x^4", {"x": x, "y": y}, bounds=(-0.3, 0.3))
    assert list(fit.params.values()) == pytest.approx(expected.x, abs=1e-5)


def create_outlier_data():
    x = np.linspace(0, 5, 80)
    y = 3 * np.exp(-x) + np.random.default_rng(0).normal(0, 0.02, x.size)
    y[[7, 30, 31, 60]] = [1e4, -50, 90, 8]
    return {"x": x, "y": y}


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["huber", "cauchy"])
def test_robust_losses_take_their_scale_from_the_noise_and_match_scipy(loss):
    data = create_outlier_data()
    fit = gajax.fit("y = a*exp(-r*x)", data, loss=loss)
    scale = fit.problem.setup.loss_scale["y"]
    assert 0.02 < scale < 0.07
    residuals = lambda p: p[0] * np.exp(-p[1] * data["x"]) - data["y"]
    expected = optimize.least_squares(residuals, [3, 1], loss=loss, f_scale=scale, ftol=1e-15).x
    assert list(fit.params.values()) == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_least_absolute_error_matches_linear_program():
    x, y = create_outlier_data().values()
    equalities = np.hstack([np.vander(x, 3), np.eye(80), -np.eye(80)])
    bounds = [(None, None)] * 3 + [(0, None)] * 160
    expected = optimize.linprog([0] * 3 + [1] * 160, A_eq=equalities, b_eq=y, bounds=bounds).fun
    fit = gajax.fit("y = a*x^2 + b*x + c", {"x": x, "y": y}, loss="mae")
    assert fit.loss * 80 == pytest.approx(expected, abs=1e-4)


@pytest.mark.allows_fit_warnings
def test_held_out_rows_do_not_affect_estimates():
    fit = gajax.fit("y = a*x", {"x": [1, 2, 3, 4], "y": [3, 6, 9, 14]}, holdout=0.25)
    assert (fit.params["a"], fit.holdout_loss) == pytest.approx((3, 4))


@pytest.mark.slow
def test_long_series_with_uninformative_prefix_is_fitted():
    rng = np.random.default_rng(0)
    u = rng.normal(size=40_000) * np.where(np.arange(40_000) < 12_000, 0.01, 2)
    y = signal.lfilter([0, 0.5], [1, -0.8], np.tanh(1.3 * u)) + rng.normal(0, 0.02, u.size)
    for run in gajax.fit("y[k] = a*y[k-1] + b*tanh(c*u[k-1])", {"u": u, "y": y}, seeds=2).runs:
        assert run.params == pytest.approx({"a": 0.8, "b": 0.5, "c": 1.3}, rel=0.01)


@pytest.mark.slow
def test_zero_and_nan_gradients_do_not_prevent_convergence():
    x = np.linspace(0, 10, 400)
    fit = gajax.fit("y = floor(a*x + b)", {"x": x, "y": np.floor(1.37 * x + 0.4)})
    assert fit.loss == 0
    fit = gajax.minimize(lambda p: jnp.sqrt(0 * p["a"]) + abs(p["a"] - 1), {"a": (0, 4)})
    assert fit.params["a"] == pytest.approx(1, abs=1e-4)


@pytest.mark.slow
def test_nondifferentiable_callback_is_minimized():
    def compute_loss(p):
        shape = jax.ShapeDtypeStruct((), np.float32)
        callback = lambda a: np.float32((a - 1.5) ** 2)
        return jax.pure_callback(callback, shape, p["a"].astype("f4"), vmap_method="expand_dims")

    assert gajax.minimize(compute_loss, {"a": (0, 4)}, seeds=1).params["a"] == pytest.approx(
        1.5, abs=1e-3
    )


@pytest.mark.allows_fit_warnings
@pytest.mark.exhaustive
@pytest.mark.slow
def test_rosenbrock_and_rastrigin_are_minimized():
    def rosenbrock(p):
        x = jnp.stack(list(p.values()))
        return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)

    def rastrigin(p):
        x = jnp.stack(list(p.values())) - 1
        return jnp.sum(x**2 + 10 - 10 * jnp.cos(2 * jnp.pi * x))

    for function, bound in ((rosenbrock, None), (rastrigin, (-5, 5))):
        params = gajax.minimize(function, dict.fromkeys("abcdef", bound)).params
        assert params == pytest.approx(dict.fromkeys("abcdef", 1), abs=1e-5)


@pytest.mark.slow
def test_early_termination_reports_stop_reason():
    assert gajax.fit(ARX, EXACT_DATA).best.stop_reason == "exact fit"
    assert "linear" in gajax.fit("y = a*x^2", LINE_DATA).best.stop_reason
    assert all(
        run.steps <= 3 and "same minimum" in run.stop_reason for run in gajax.fit(ARX, NOISY).runs
    )


@pytest.mark.parametrize("budget", [90, 500, 5000, 50_000])
def test_evaluation_budget_is_used_but_not_exceeded(budget):
    for run in gajax.fit(ARX, NOISY, method=gajax.Hybrid(evaluations=budget)).runs:
        assert budget - 90 <= run.evaluations <= budget
        assert run.stop_reason == "evaluation budget used"


def test_budget_below_one_iteration_raises():
    with pytest.raises(ValueError, match="evaluations=5 is too few"):
        gajax.fit(ARX, NOISY, method=gajax.Hybrid(evaluations=5))


@pytest.mark.allows_fit_warnings
def test_time_budget_stops_runs():
    fit = gajax.fit(ARX, NOISY, method=gajax.Hybrid(seconds=0.05))
    assert [run.stop_reason for run in fit.runs] == ["time budget used"] * 8
    assert fit.loss == pytest.approx(0.2086, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("offset", [1e4, 1e6, -1e9])
def test_constant_offset_does_not_change_minimizer(offset):
    function = lambda p: offset + (p["a"] - 1) ** 2 + (p["b"] - 2) ** 2
    for run in gajax.minimize(function, dict.fromkeys("ab", (-4, 4))).runs:
        assert run.params == pytest.approx({"a": 1, "b": 2}, abs=2e-3)
        assert run.loss == pytest.approx(function(run.params), rel=1e-15)


@pytest.mark.parametrize("loss", ["mae", "huber", "cauchy"])
@pytest.mark.slow
def test_robust_fit_is_insensitive_to_outlier_magnitude(loss):
    x = np.linspace(0, 8, 50)
    y = 3 * np.exp(-0.5 * x) + np.random.default_rng(0).normal(0, 0.03, 50)
    fits = [
        gajax.fit("y = a*exp(-r*x)", {"x": x, "y": np.where(x == x[40], outlier, y)}, loss=loss)
        for outlier in (100, 1e10)
    ]
    assert fits[1].params == pytest.approx(fits[0].params, rel=0.005)


@pytest.mark.slow
def test_exact_zeros_do_not_determine_loss_scale():
    x = np.arange(40.0)
    y = np.maximum(x - 30, 0) * np.random.default_rng(0).normal(2, 0.1, 40)
    fit = gajax.fit("y = a*max(x - b, 0)", {"x": x, "y": y}, loss="cauchy")
    assert 0.005 < fit.stderr["a"] < 0.5


@pytest.mark.allows_fit_warnings
@pytest.mark.slow
@pytest.mark.parametrize(
    ("x", "degree"),
    [
        (np.arange(1950.0, 2021), 4),
        (1.75e9 + 0.01 * np.arange(200), 1),
        (1.75e9 + 600.0 * np.arange(30), 2),
    ],
)
def test_polynomials_with_large_offset_reach_optimum(x, degree):
    standardized_x = (x - x.mean()) / x.std()
    y = standardized_x**degree + standardized_x + np.random.default_rng(0).normal(0, 0.03, x.size)
    expected_loss = np.mean((np.polynomial.Polynomial.fit(x, y, degree)(x) - y) ** 2)
    text = "y = " + " + ".join(f"c{n}*x^{n}" for n in range(degree + 1))
    assert gajax.fit(text, {"x": x, "y": y}).loss == pytest.approx(expected_loss, rel=0.01)
