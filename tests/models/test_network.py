import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import build_problem

import gajax
from gajax.backend import pin_jax_config
from gajax.models.network.layers import take_rows
from gajax.objective import Setup

RNG = np.random.default_rng(0)
DATA = {name: RNG.normal(3, 2, 30) for name in ("u", "v", "y", "z")}
FUNCTIONS = {
    "linear": lambda total, b: total + b,
    "tanh": lambda total, b: np.tanh(total + b),
    "relu": lambda total, b: np.maximum(total + b, 0),
    "sigmoid": lambda total, b: 1 / (1 + np.exp(-total - b)),
    "logistic": lambda total, b: 1 / (1 + np.exp(-total + b)),
    "threshold": lambda total, b: 1.0 * (total + b > 0),
}


def create_problem(network, data=DATA, **options):
    return build_problem(Setup(model=network, **options), data)


def simulate_reference(
    network, params, widths, mask, input_lags=(0,), output_lags=(), one_step=False
):
    """Return the network outputs, computed per unit and row with weights read by key."""
    activation_names = [network.activation] * (len(widths) - 1) + [network.output_activation]
    moments = {n: (params.get(f"{n}.mean", 0), params.get(f"{n}.scale", 1)) for n in DATA}
    standardized_data = {
        name: (DATA[name] - mean) / scale for name, (mean, scale) in moments.items()
    }
    previous_activations, rows = np.zeros(sum(widths)), []
    for k in range(max(*input_lags, *output_lags, 0), 30):
        signals = [standardized_data[name][k - lag] for lag in input_lags for name in "uv"]
        signals += [standardized_data[name][k - lag] for lag in output_lags for name in "yz"]
        activations = []
        for n, (width, activation_name) in enumerate(zip(widths, activation_names, strict=True), 1):
            totals = [
                sum(params[f"w{n}[{i},{j}]"] * x for i, x in enumerate(signals))
                for j in range(width)
            ]
            weights = [value for key, value in params.items() if key.startswith(f"r{n}[")]
            connections = np.argwhere(mask[len(activations) : len(activations) + width].T)
            for weight, (source, j) in zip(weights, connections, strict=True):
                totals[j] += weight * previous_activations[source]
            signals = [
                FUNCTIONS[activation_name](t, params[f"b{n}[{j}]"]) for j, t in enumerate(totals)
            ]
            activations += signals
        previous_activations = activations
        for name, value in zip("yz", signals, strict=True):
            standardized_data[name][k] = standardized_data[name][k] if one_step else value
        rows.append([moments[n][0] + moments[n][1] * s for n, s in zip("yz", signals, strict=True)])
    return np.array(rows)


def assert_matches_reference(network, widths, mask=None, one_step=False, **lags):
    problem = create_problem(network, prediction="one_step" if one_step else "free_run")
    values = np.random.default_rng(1).normal(0, 0.5, len(problem.space))
    mask = np.zeros((sum(widths),) * 2, bool) if mask is None else mask
    params = problem.space.to_params(values)
    expected = simulate_reference(network, params, widths, mask, one_step=one_step, **lags)
    np.testing.assert_allclose(
        problem.predict_experiments(values)[0][-len(expected) :], expected, atol=1e-11
    )


@pytest.mark.parametrize("kind", FUNCTIONS)
def test_each_unit_matches_its_formula(kind):
    assert_matches_reference(
        gajax.Network(["u", "v"], ["y", "z"], hidden=3, activation=kind), [3, 2]
    )


def test_wide_and_deep_layers_match_reference_without_standardization():
    options = {"hidden": (20, 3), "output_activation": "logistic", "standardize": False}
    assert_matches_reference(gajax.Network(outputs=["y", "z"], **options), [20, 3, 2])


def test_recurrent_true_connects_each_hidden_layer_to_itself():
    mask = np.zeros((7, 7), bool)
    mask[:3, :3] = mask[3:5, 3:5] = True
    assert_matches_reference(
        gajax.Network(outputs=["y", "z"], hidden=(3, 2), recurrent=True), [3, 2, 2], mask
    )


@pytest.mark.parametrize("hidden", [2, 14])
def test_recurrent_mask_connects_arbitrary_units(hidden):
    mask = np.random.default_rng(2).random((hidden + 2, hidden + 2)) < 0.4
    assert_matches_reference(
        gajax.Network(outputs=["y", "z"], hidden=hidden, recurrent=mask), [hidden, 2], mask
    )


@pytest.mark.parametrize("one_step", [False, True])
def test_narx_uses_predicted_or_measured_output_lags(one_step):
    network = gajax.Network(outputs=["y", "z"], hidden=3, input_lags=[1, 4], output_lags=[1, 3])
    assert_matches_reference(
        network, [3, 2], one_step=one_step, input_lags=(1, 4), output_lags=(1, 3)
    )


@pytest.mark.parametrize("rows", [[0, 1, 2], [-1, 0, -1, -1, 2, 1], [2, -1] * 40])
def test_row_gather_returns_zeros_for_negative_indices(rows):
    array = np.arange(1.0, 7).reshape(3, 2)
    np.testing.assert_array_equal(
        take_rows(jnp.array(array), rows), np.vstack([array, [0, 0]])[rows]
    )


def test_the_program_does_not_grow_with_the_weights():
    def count_operations(width):
        problem = create_problem(gajax.Network(hidden=(width, width), recurrent=True))
        with pin_jax_config():
            values = np.zeros((len(problem.space), 8))
            return str(
                jax.make_jaxpr(problem.objective.compute_losses)(values, problem.data)
            ).count(" = ")

    assert count_operations(60) == count_operations(20)


def test_equal_networks_share_programs_across_datasets():
    scaled_data = {name: 5 * column for name, column in DATA.items()}
    first_problem, second_problem = (
        create_problem(gajax.Network()),
        create_problem(gajax.Network(), scaled_data),
    )
    assert first_problem.objective == second_problem.objective
    assert first_problem.objective != create_problem(gajax.Network(activation="relu")).objective


def test_changed_activation_closure_changes_objective():
    gain = [1.0]
    network = gajax.Network(activation=lambda x: jnp.sin(gain[0] * x))
    original_objective = create_problem(network).objective
    assert create_problem(network).objective == original_objective
    gain[0] = 2.0
    assert create_problem(network).objective != original_objective


@pytest.mark.slow
@pytest.mark.parametrize("method", [None, gajax.Gradient(optax.adam)], ids=["default", "adam"])
def test_offset_data_is_fitted_with_no_bounds(method):
    def compute_curve(x):
        return 5e4 + 300 * np.sin((x - 1000) / 2)

    x = np.linspace(995, 1005, 60)
    data = {"x": x, "y": compute_curve(x) + np.random.default_rng(0).normal(0, 3, 60)}
    fit = gajax.fit(gajax.Network(hidden=3), data, method=method, seeds=2)
    assert fit.loss < 1.5 * 3**2
    # New data has another mean, but must be scaled as the training data was.
    new_x = np.linspace(1001, 1004, 60)
    np.testing.assert_allclose(fit.simulate({"x": new_x})["y"], compute_curve(new_x), atol=9)
    assert gajax.Network.arrays(fit.params)["w2"][2, 0] == fit.params["w2[2,0]"]


def test_run_is_independent_of_other_seeds():
    network, method = gajax.Network(hidden=2), gajax.GA(generations=20)
    single_comparison, batched_comparison = (
        gajax.compare(network, DATA, methods={"GA": method}, seeds=n) for n in (1, 9)
    )
    assert single_comparison["GA"].runs[0].params == batched_comparison["GA"].runs[0].params


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": [3, 3, 3]}, "must be column names"),
        ({"inputs": ["u", "y"]}, "'y' twice"),
        ({"hidden": (4, 0)}, "hidden must contain integers of at least 1"),
        ({"hidden": 2.5}, "hidden must"),
        ({"activation": "gelu"}, "activation must be a function or one of"),
        ({"recurrent": np.ones((8, 8))}, "9 by 9 mask"),
        ({"output_lags": [0, 1]}, "output_lags must contain integers of at least 1"),
        ({"input_lags": []}, "input_lags is empty"),
        ({"inputs": ()}, "has no inputs"),
        ({"inputs": "w"}, "'w'"),
        ({"activation": jnp.sum}, "its input's shape"),
    ],
)
def test_invalid_options_raise(options, message):
    with pytest.raises(ValueError, match=message):
        gajax.fit(gajax.Network(**options), DATA)


def test_too_many_units_raise():
    with pytest.raises(ValueError, match="limit is 10,000"):
        gajax.Network(["x"], ["y"], hidden=10**7)


@pytest.mark.slow
@pytest.mark.parametrize("draw", [1, 4, 6, 18])
def test_overparameterized_network_has_bounded_holdout_loss(draw):
    rng = np.random.default_rng(draw)
    x = rng.uniform(-2, 2, 200)
    data = {"x": x, "y": np.sin(3 * x) * np.exp(-x * x / 3) + rng.normal(0, 0.05, 200)}
    fit = gajax.fit(gajax.Network("x", "y", hidden=12), data, holdout=0.5)
    assert fit.loss < 0.05**2 < fit.holdout_loss < 3 * 0.05**2
    assert max(run.steps for run in fit.runs) < 17


@pytest.mark.slow
def test_large_weights_are_reached_when_required():
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, 200)
    step = lambda p, state, row: (state, jnp.tanh(p["w"] * row["x"]) @ p["v"])
    model = gajax.Model(step, {"w": rng.normal(size=2), "v": rng.normal(size=2)}, network=True)
    fit = gajax.fit(model, {"x": x, "y": 1e4 * np.tanh(2 * x) + rng.normal(0, 100, 200)})
    assert fit.loss < 1.2 * 100**2


def test_a_network_with_no_hidden_layer_is_least_squares():
    fit = gajax.fit(gajax.Network(["u", "v"], "y", hidden=()), DATA)
    terms = np.column_stack([DATA["u"], DATA["v"], np.ones(30)])
    assert fit.loss == pytest.approx(np.linalg.lstsq(terms, DATA["y"])[1][0] / 30, rel=1e-10)
