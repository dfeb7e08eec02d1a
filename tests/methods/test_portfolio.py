"""The default search method of `minimize`."""

import _thread
import math
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, stats

import gajax
from gajax import Param

ROTATION = stats.ortho_group.rvs(10, random_state=1)
CENTER = np.random.default_rng(1).uniform(-4, 4, 10)
BOUNDS_10D = {"x": Param(-5, 5, shape=(10,))}


def to_vector(fit):
    return np.array(list(fit.params.values()))


def count_evaluations(fit):
    return sum(run.evaluations for run in fit.runs)


def create_quadratic(decades, array=jnp.asarray, center=CENTER):
    return lambda p: np.logspace(0, decades, 10) @ (ROTATION @ (array(p["x"]) - center)) ** 2


def rastrigin(z):
    return np.sum(z**2 + 10 - 10 * np.cos(2 * np.pi * z))


@pytest.mark.slow
@pytest.mark.parametrize(("decades", "array"), [(14, jnp.asarray), (0, np.array), (10, np.array)])
def test_quadratic_is_solved_and_search_terminates(decades, array):
    fit = gajax.minimize(create_quadratic(decades, array), BOUNDS_10D)
    np.testing.assert_allclose(to_vector(fit), CENTER, atol=1e-7)
    assert count_evaluations(fit) < 60_000


@pytest.mark.allows_fit_warnings
@pytest.mark.slow
def test_ill_conditioned_quadratic_with_active_bounds_is_solved():
    matrix = np.logspace(0, 3, 10)[:, None] * ROTATION
    expected = optimize.lsq_linear(matrix, matrix @ (3 * CENTER), (-5, 5), "bvls").x
    assert np.sum(np.abs(expected) == 5) > 2
    fit = gajax.minimize(create_quadratic(6, np.array, 3 * CENTER), BOUNDS_10D)
    np.testing.assert_allclose(to_vector(fit), expected, atol=1e-5)
    assert count_evaluations(fit) < 60_000


@pytest.mark.allows_fit_warnings
@pytest.mark.slow
def test_numpy_function_calls_are_counted_and_within_bounds():
    evaluated_points, lock = [], threading.Lock()

    def record_and_evaluate(p):
        x = np.array(p["x"])
        assert lock.acquire(blocking=False)
        evaluated_points.append(x)
        p["x"][:] = 99
        lock.release()
        return rastrigin(x - 4.9)

    fit = gajax.minimize(
        record_and_evaluate, BOUNDS_10D, method=gajax.Hybrid(evaluations=6000), seeds=2
    )
    assert np.abs(evaluated_points).max() <= 5
    assert 11_900 < count_evaluations(fit) <= 12_000
    # One initial call, and the verification of the solution.
    assert 0 <= len(evaluated_points) - count_evaluations(fit) <= 17
    assert fit.loss == rastrigin(to_vector(fit) - 4.9)


@pytest.mark.slow
def test_piecewise_constant_function_is_minimized():
    def compute_step_loss(p):
        z = np.logspace(0, 1, 10) * (ROTATION @ (np.array(p["x"]) - CENTER))
        return np.abs(np.round(10 * z)).sum()

    assert gajax.minimize(compute_step_loss, BOUNDS_10D, seeds=2).loss == 0


@pytest.mark.allows_fit_warnings
@pytest.mark.exhaustive(cases=slice(1))
@pytest.mark.slow
@pytest.mark.parametrize("rotation", [np.eye(10), ROTATION])
def test_rastrigin_is_minimized_with_and_without_rotation(rotation):
    function = lambda p: rastrigin(rotation @ (np.array(p["x"]) - CENTER))
    assert gajax.minimize(function, BOUNDS_10D, method=gajax.Hybrid(target=1e-9)).loss < 1e-9


@pytest.mark.slow
def test_python_function_supports_array_integer_fixed_and_log_parameters():
    def compute_loss(p):
        step_count = sum(1 for _ in range(p["n"]))
        coupling_term = 100 * (p["w"][1, 0] - step_count / 10) ** 2 + (step_count - 7) ** 2 / 100
        return coupling_term + (p["w"][0, 0] - p["c"]) ** 2 + math.log(p["r"] / 3e-7) ** 2

    bounds = {"w": Param(shape=(2, 1)), "c": 2.5, "n": Param(1, 40, integer=True)}
    fit = gajax.minimize(compute_loss, bounds | {"r": Param(1e-9, 1, scale="log")}, seeds=2)
    expected = {"w[0,0]": 2.5, "w[1,0]": 0.7, "c": 2.5, "n": 7, "r": 3e-7}
    assert fit.params == pytest.approx(expected, rel=1e-6)


def compute_callback_loss(p):
    callback = lambda x: np.sum((np.asarray(x) - CENTER) ** 2)
    return jax.pure_callback(callback, jax.ShapeDtypeStruct((), p["x"].dtype), p["x"])


def compute_nan_gradient_loss(p):
    return jnp.sum((p["x"] - CENTER) ** 2 + jnp.sqrt(0 * p["x"]))


@pytest.mark.parametrize("function", [compute_callback_loss, compute_nan_gradient_loss])
@pytest.mark.slow
def test_finite_differences_replace_unavailable_gradient(function):
    fit = gajax.minimize(function, BOUNDS_10D, seeds=2)
    assert fit.loss < 1e-16
    assert count_evaluations(fit) < 5000


@pytest.mark.allows_fit_warnings
@pytest.mark.slow
def test_thousand_parameter_quadratic_is_solved():
    center, weights = np.linspace(-6, 4, 1000), np.logspace(0, 2, 1000)
    bounds = {"x": Param(-5, 5, shape=(1000,))}
    fit = gajax.minimize(lambda p: weights @ (p["x"] - center) ** 2, bounds, seeds=2)
    np.testing.assert_allclose(to_vector(fit), center.clip(-5), atol=1e-6)
    assert count_evaluations(fit) < 20_000


@pytest.mark.allows_fit_warnings
@pytest.mark.slow
@pytest.mark.usefixtures("ctrl_c")
def test_resumed_evolution_strategy_matches_uninterrupted_run(tmp_path):
    calls = []

    def compute_loss(p):
        calls.append(None)
        if len(calls) == 12_000:
            _thread.interrupt_main()
        return rastrigin(ROTATION @ np.array(p["x"]))

    options = {"method": gajax.Hybrid(evaluations=60_000), "seeds": 1}
    checkpoint_options = {"checkpoint": tmp_path / "run.gajax"}
    with pytest.raises(gajax.Interrupted):
        gajax.minimize(compute_loss, BOUNDS_10D, **options, **checkpoint_options)
    resumed_run = gajax.minimize(compute_loss, BOUNDS_10D, **options, **checkpoint_options).best
    assert len(calls) < 61_000
    uninterrupted_run = gajax.minimize(compute_loss, BOUNDS_10D, **options).best
    assert (resumed_run.params, resumed_run.steps) == (
        uninterrupted_run.params,
        uninterrupted_run.steps,
    )


@pytest.mark.slow
def test_python_overflow_rejects_only_that_candidate():
    fit = gajax.minimize(lambda p: math.exp(p["a"]) - 2 * p["a"], {"a": None}, seeds=2)
    assert fit.params["a"] == pytest.approx(math.log(2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Param(shape=(0,)), "shape must contain positive integers"),
        (lambda: Param(shape=(10**5, 10**5)), "exceeds the limit"),
        (lambda: gajax.minimize("a**2", {"a": None}), "requires a function"),
        (lambda: gajax.minimize(lambda p: np.array(p["x"]), BOUNDS_10D), r"shape \(10,\)"),
        (lambda: gajax.minimize(lambda p: None, BOUNDS_10D), "one real number"),
        (lambda: gajax.fit("y = x*u", {"u": [1], "y": [2]}, bounds=BOUNDS_10D), "only minimize"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises(ValueError, match=message):
        call()
