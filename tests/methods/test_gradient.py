import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import build_problem
from scipy import optimize

import gajax
from gajax.objective import FunctionProblem, Setup
from gajax.runner.schedule import fetch_states
from gajax.runs import prepare_search, run_from_start

ARX = "y[k] = a*y[k-1] + b*u[k-1]"
BOUNDS = {"a": (-1, 1), "b": (0, 2)}
U = [2, 0, -1, 1, 0, 2, -2, 0]
NOISY = {"u": U, "y": [0, 3.5, 1, -0.25, 0.625, 1.0625, 2.78125, -0.859375]}
ROOTS = {"x": [0, 1, 4], "y": [0, 2, 4]}
ADAM = gajax.Gradient(optax.adam)


def run_method(problem, method, seeds):
    return run_from_start(problem, prepare_search(problem, method), seeds, progress=False).runs


def train(model, data, method=ADAM, seeds=2, **options):
    problem = build_problem(Setup(model=model, **options), data)
    return run_method(problem, method, seeds)


def minimize_function(function, bounds, method=ADAM, seeds=2):
    return run_method(FunctionProblem(function, bounds), method, seeds)


def compute_free_run_loss(a, b):
    y = [0.0]
    for u in U[:-1]:
        y.append(a * y[-1] + b * u)
    return np.mean((np.array(y) - NOISY["y"])[1:] ** 2)


def test_sgd_matches_reference_loop():
    point, losses = np.array([0.2, 0.7]), []
    for _ in range(20):
        losses.append(compute_free_run_loss(*point))
        point = point - 0.02 * optimize.approx_fprime(point, lambda p: compute_free_run_loss(*p))
    method = gajax.Gradient(optax.sgd, 0.02, steps=20, start={"a": 0.2, "b": 0.7})
    (run,) = train(ARX, NOISY, method, 1, bounds=BOUNDS)
    np.testing.assert_allclose(run.history.losses, losses, rtol=1e-5)
    np.testing.assert_array_equal(run.history.evaluations, 1 + 3 * np.arange(1, 21))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prediction", "expected"),
    [("free_run", (0.554, 1.362, 0.2086)), ("one_step", (0.448, 1.232, 0.3846))],
)
def test_requested_prediction_error_is_minimized(prediction, expected):
    fit = gajax.fit(ARX, NOISY, bounds=BOUNDS, prediction=prediction, method=ADAM, seeds=2)
    assert (*fit.params.values(), fit.loss) == pytest.approx(expected, rel=0.01)


def test_a_missing_sample_leaves_the_gradient_finite():
    data = {"u": U, "y": [0, 3, np.nan, -0.75, 1.125, 0.5625, 3.28125, -1.359375]}
    for run in train(ARX, data, bounds=BOUNDS):
        assert run.params == pytest.approx({"a": 0.5, "b": 1.5}, rel=1e-3)


def test_a_row_with_no_input_and_no_output_is_skipped():
    data = {"x": [1, np.nan, 4], "y": [np.log(4), np.nan, np.log(16)]}
    assert train("y = log(a*x)", data, bounds=(1, 9))[0].params["a"] == pytest.approx(4, rel=1e-3)


def test_sqrt_of_zero_does_not_stop_training():
    assert train("y = sqrt(a*x)", ROOTS, bounds=(1, 9))[0].params["a"] == pytest.approx(4, rel=1e-3)


@pytest.mark.slow
def test_nan_gradient_is_reported_as_failure_and_excluded_from_ranking():
    model = gajax.Model(lambda p, state, row: (state, jnp.sqrt(p["a"] * row["x"])), ["a"])
    methods = {"GA": gajax.GA(generations=30), "Adam": ADAM}
    comparison = gajax.compare(model, ROOTS, bounds=(1, 9), methods=methods, seeds=6)
    assert comparison["GA"].runs[0].params["a"] == pytest.approx(4, rel=1e-3)
    assert len(comparison["Adam"].failed) == 6
    text = " ".join(str(comparison).split())
    assert "runs 0, 1, 2, 3, 4 and 5 failed: the gradient was NaN" in text
    assert "Every run of Adam failed" in text
    assert "lower training loss" not in text
    with pytest.raises(ValueError, match="gradient was NaN"):
        gajax.fit(model, ROOTS, bounds=(1, 9), method=ADAM)


def test_zero_gradient_sets_stop_reason():
    (run,) = minimize_function(lambda p: jnp.floor(p["a"]) ** 2, {"a": (-9, 9)}, seeds=1)
    assert run.stop_reason == "the gradient was zero at every start"


@pytest.mark.parametrize(("bounds", "end"), [((0.1, 0.3), 0.3), ((-2, 0), 0), ((1e3, 7e4), 7e4)])
def test_solution_reaches_bound_without_exceeding_it(bounds, end):
    assert minimize_function(lambda p: -p["a"], {"a": bounds})[0].params["a"] == end


@pytest.fixture(scope="module")
def rosenbrock():
    def compute_loss(p):
        return 100 * (p["b"] - p["a"] ** 2) ** 2 + (1 - p["a"]) ** 2

    return lambda bounds, **options: minimize_function(
        compute_loss, bounds, gajax.Gradient(optax.lbfgs(), **options)
    )


@pytest.mark.slow
@pytest.mark.parametrize("upper", [2, 0.5])
def test_lbfgs_agrees_with_scipy_inside_and_on_a_bound(rosenbrock, upper):
    bounds = {"a": (-2, upper), "b": (-2, 2)}
    expected = optimize.minimize(optimize.rosen, [0, 0], bounds=list(bounds.values()), tol=1e-14).x
    for run in rosenbrock(bounds, steps=300):
        np.testing.assert_allclose(list(run.params.values()), expected, atol=1e-4)


@pytest.mark.slow
def test_line_search_evaluations_count_toward_budget(rosenbrock):
    for run in rosenbrock({"a": (-2, 2), "b": (-2, 2)}, evaluations=100):
        assert 32 + 3 * run.steps < run.evaluations <= 100
        assert run.stop_reason == "evaluation budget used"


@pytest.mark.slow
def test_optimizer_state_may_contain_prng_key():
    method = gajax.Gradient(lambda rate: optax.noisy_sgd(rate, key=0))
    assert train(ARX, NOISY, method, bounds=BOUNDS)[0].loss == pytest.approx(0.2086, rel=0.01)


def test_ode_parameters_are_trained():
    t = np.linspace(0, 4, 20)
    (run,) = train("dy/dt = -r*y", {"t": t, "y": np.exp(-0.8 * t)}, seeds=1, bounds=(0, 3), steps=2)
    assert run.params["r"] == pytest.approx(0.8, rel=1e-4)


def test_restarts_escape_local_minimum():
    def compute_multimodal_loss(p):
        return (p["a"] - 3.3) ** 2 / 9 - jnp.cos(20 * (p["a"] - 3.3))

    def count_successes(restarts):
        method = gajax.Gradient(optax.adam, 0.003, steps=20_000, restarts=restarts)
        runs = minimize_function(compute_multimodal_loss, {"a": (-5, 5)}, method, 8)
        return sum(run.loss < -0.999 for run in runs)

    assert count_successes(False) < 5 < count_successes(True)


@pytest.mark.slow
def test_log_integer_and_large_parameters_converge():
    def compute_loss(p):
        return (jnp.log(p["r"] / 5e-5)) ** 2 + (p["A"] / 4e6 - 1) ** 2 + (p["n"] - 3) ** 2

    bounds = {"r": gajax.Param(1e-9, 1, scale="log"), "A": (1e6, 1e7)}
    runs = minimize_function(compute_loss, bounds | {"n": gajax.Param(1, 5, integer=True)})
    assert runs[0].params == pytest.approx({"r": 5e-5, "A": 4e6, "n": 3}, rel=1e-3)
    assert runs[0].params["n"] == 3


def test_run_is_independent_of_other_seeds_and_chunking():
    problem = build_problem(Setup(model=ARX, bounds=BOUNDS), NOISY)
    single_run, batched_run = (run_method(problem, ADAM, n)[0] for n in (1, 5))
    assert single_run.params == batched_run.params
    search = prepare_search(problem, ADAM)
    initial_states = stepped_states = [search.start(np.array([1, 2], np.uint32))]
    for _ in range(30):
        stepped_states = search.advance(stepped_states, 10, bool)
    actual, expected = (
        state._replace(history=tuple(state.history))
        for state in fetch_states([*stepped_states, *search.advance(initial_states, 300, bool)])
    )
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def test_only_equal_optimizers_share_program():
    problem = build_problem(Setup(model=ARX, bounds=BOUNDS), NOISY)
    plans = [
        prepare_search(problem, gajax.Gradient(optax.adam(0.1, b))).plan for b in (0.9, 0.9, 0.8)
    ]
    assert plans[0] == plans[1] != plans[2]


def halve_until_small(p, state, row):
    return state, jax.lax.while_loop(lambda x: x > 1, lambda x: x / 2, p["a"] * row["u"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "derivative"),
    [(ARX, "reverse"), (gajax.Model(halve_until_small, ["a", "b"]), "forward")],
)
def test_ragged_experiment_gradients_match_finite_differences(model, derivative):
    data = [NOISY, {"u": [0, 2, 0], "y": [8, 4, 5]}]
    problem = build_problem(Setup(model=model, loss="huber", loss_scale=1.0), data)
    point = np.array([0.7, 1.2])
    method = gajax.Gradient(optax.sgd, 1e-3, steps=2, start={"a": 0.7, "b": 1.2})
    (run,) = run_method(problem, method, 1)
    assert prepare_search(problem, method).plan.loss.derivative == derivative
    expected = optimize.approx_fprime(point, lambda p: problem.score_candidates(p[None])[0])
    np.testing.assert_allclose((point - list(run.params.values())) / 1e-3, expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("optimizer", "options", "message"),
    [
        ("adam", {}, "optimizer must be an optax transformation"),
        (optax.adam(0.1), {"learning_rates": [1]}, "already has its learning rate"),
        (optax.adam, {"learning_rates": [0.1, -1]}, "each of learning_rates"),
        (optax.adam, {"learning_rates": []}, "each of learning_rates"),
        (optax.adam, {"steps": 0}, "steps must"),
        (optax.adam, {"evaluations": 10}, "too few: the first step requires 56"),
        (optax.adam, {"start": [0.5, 1]}, "start must be a dict"),
        (optax.adam, {"start": {"a": 3}}, "start sets 'a' to 3"),
        (optax.adam, {"start": {"c": 0}}, "start names 'c'"),
    ],
)
def test_invalid_settings_raise(optimizer, options, message):
    with pytest.raises(ValueError, match=message):
        train(ARX, NOISY, gajax.Gradient(optimizer, **options), bounds=BOUNDS)
