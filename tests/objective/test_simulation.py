"""The compiled time loop compared with reference Python loops."""

from dataclasses import replace

import numpy as np
import pytest
from cases import build_problem

import gajax
from gajax import backend
from gajax.objective import Setup
from gajax.objective.simulation import Simulation

TEXT = """
s[k] = c*x[k-1] + u[k-n]
x[k] = tanh(s[k])
y[k] = a*y[k-1] + 0.1*y[k-14] + x[k-2] + 0.05*z[k-n]
z[k] = g*y[k] - 0.2*z[k-2]
x[0] = g*y[0]
"""
BOUNDS = {"a": None, "c": 0.6, "n": (1, 4), "g": gajax.Param(per_experiment=True)}
PARAMS = {"a": 0.5, "n": 3, "g[0]": 0.7, "g[1]": -0.4}
COSTS = {
    "mse": lambda r: r**2,
    "mae": np.abs,
    "huber": lambda r: np.where(np.abs(r) < 0.8, r**2 / 2, 0.8 * (np.abs(r) - 0.4)),
    "cauchy": lambda r: np.log1p((r / 0.8) ** 2),
}


def create_experiments():
    rng = np.random.default_rng(0)
    data = [dict(zip("uyzw", rng.uniform(0.1, 2, (4, n)), strict=True)) for n in (41, 24)]
    data[0]["y"][20] = data[1]["z"][[17, 23]] = np.nan
    return data


def compute_reference_residuals(data, a, g, n=3, at_rest=False, one_step=False):
    """Return the residuals of y and z, with NaN for missing samples."""
    u, y, z = (np.concatenate([np.zeros(14 * at_rest), data[name]]) for name in "uyz")
    x, past_y, past_z, residuals = np.full(len(u), g * data["y"][0]), y.copy(), z.copy(), []
    for k in range(14, len(u)):
        x[k] = np.tanh(0.6 * x[k - 1] + u[k - n])
        new_y = a * past_y[k - 1] + 0.1 * past_y[k - 14] + x[k - 2] + 0.05 * past_z[k - n]
        new_z = g * new_y - 0.2 * past_z[k - 2]
        residuals.append([new_y - y[k], new_z - z[k]])
        past_y[k] = y[k] if one_step and not np.isnan(y[k]) else new_y
        past_z[k] = z[k] if one_step and not np.isnan(z[k]) else new_z
    return np.array(residuals)


def compute_all_residuals(a=0.5, g0=0.7, g1=-0.4, **options):
    first_experiment, second_experiment = create_experiments()
    return np.concatenate(
        [
            compute_reference_residuals(first_experiment, a, g0, **options),
            compute_reference_residuals(second_experiment, a, g1, **options),
        ]
    )


def create_problem(**options):
    problem = build_problem(Setup(model=TEXT, bounds=BOUNDS, **options), create_experiments())
    return problem, problem.space.to_values(PARAMS)


@pytest.mark.parametrize("loss", COSTS)
def test_losses_match_reference(loss):
    problem, values = create_problem(
        loss=loss, loss_scale=0.8 if loss in ("huber", "cauchy") else None
    )
    expected = np.nanmean(COSTS[loss](compute_all_residuals()))
    assert problem.score_candidates(values[None])[0] == pytest.approx(expected, rel=1e-12)
    assert (problem.description.scored, problem.description.skipped) == (71, 3)


@pytest.mark.parametrize(
    ("options", "reference_options"),
    [({"initial": "rest"}, {"at_rest": True}), ({"prediction": "one_step"}, {"one_step": True})],
)
def test_initial_and_prediction_options_match_reference(options, reference_options):
    problem, values = create_problem(**options)
    assert problem.score_candidates(values[None])[0] == pytest.approx(
        np.nanmean(compute_all_residuals(**reference_options) ** 2)
    )


def test_weighted_training_and_holdout_losses_match_reference():
    problem, values = create_problem(weights={"y": "w", "z": 3}, holdout=0.25)
    weights = np.concatenate([data["w"][14:] for data in create_experiments()])
    weights = np.column_stack([weights, np.full(len(weights), 3)])
    squares = np.ma.masked_invalid(compute_all_residuals() ** 2)
    is_held_out = np.concatenate([np.arange(14, 41) >= 31, np.arange(14, 24) >= 18])
    for data, rows in ((problem.data, ~is_held_out), (problem.held_out, is_held_out)):
        expected = np.ma.average(squares[rows], weights=weights[rows])
        assert problem.score_candidates(values[None], data)[0] == pytest.approx(expected)


@pytest.mark.slow
@pytest.mark.parametrize("unroll", [2, 8])
def test_unrolled_and_scanned_loops_give_same_loss(unroll):
    problem, values = create_problem()
    for objective in (problem.objective, problem.create_scan_objective()):
        objective = replace(objective, unroll=unroll)
        loss = backend.call_program(
            Simulation.compute_losses, objective, values[:, None], problem.data
        )
        assert loss[0] == pytest.approx(np.nanmean(compute_all_residuals() ** 2))


def test_normal_equations_match_finite_differences():
    problem, values = create_problem()
    compute_gram = lambda objective, *args: objective.compute_gram(*args, (0, 2, 3))
    _, actual = backend.call_program(compute_gram, problem.objective, values[:, None], problem.data)
    point = np.array([0.5, 0.7, -0.4])
    columns = [
        (compute_all_residuals(*point + h) - compute_all_residuals(*point - h)) / 2e-6
        for h in np.eye(3) * 1e-6
    ]
    v = np.array([column.ravel() for column in (*columns, compute_all_residuals())])
    v = v[:, ~np.isnan(v[-1])]
    # Each experiment's block covers the shared parameter, its `g`, and the residual.
    full_gram = np.zeros((4, 4))
    for experiment_index, indices in enumerate(([0, 1, 3], [0, 2, 3])):
        full_gram[np.ix_(indices, indices)] += actual[:, :, experiment_index, 0]
    np.testing.assert_allclose(full_gram, v @ v.T / 71, rtol=1e-6, atol=1e-9)


def test_predictions_match_reference():
    problem, values = create_problem()
    data = create_experiments()[0]
    measured = np.column_stack([data["y"], data["z"]])
    expected = np.concatenate([np.zeros((14, 2)), compute_reference_residuals(data, 0.5, 0.7)])
    np.testing.assert_allclose(
        problem.predict_experiments(values)[0] - measured, expected, atol=1e-12
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": "l2"}, "loss must be one of"),
        ({"loss_scale": 1}, "have a loss_scale"),
        ({"loss": "huber", "loss_scale": {"y": 1}}, "one for each of"),
        ({"holdout": 1.5}, "holdout must be a fraction"),
        ({"holdout": 0.001}, "holds out no sample"),
        ({"dt": 0}, "dt must be"),
        ({"weights": -1}, "weight in row 14"),
        ({"weights": {"u": 1}}, "weights names 'u'"),
        ({"weights": [1, 2]}, "weights have shape"),
        ({"outputs": ["x"]}, "output 'x' must be"),
        ({"stiff": True}, "only to a differential"),
    ],
)
def test_invalid_options_raise(options, message):
    with pytest.raises(ValueError, match=message):
        create_problem(**options)


@pytest.mark.parametrize(
    ("text", "data", "message"),
    [
        ("y = a*Temprature", {"Temperature": [1, 2], "y": [1, 2]}, "'Temperature' is unused"),
        ("y = a*x; z = b*x", {"x": [1, 2], "y": [1, 2], "z": [0, 1e3]}, "weights='balanced'"),
    ],
)
def test_unused_column_and_unbalanced_outputs_warn(text, data, message):
    (warning,) = build_problem(Setup(model=text), data).warnings
    assert message in warning


def test_many_parameter_normal_equations_match_closed_form():
    names, x = "ZAYBXCWDVE", np.linspace(0, 1, 19)
    text = "y = " + " + ".join(f"sin({name}*x + {i})" for i, name in enumerate(names))
    problem, values = build_problem(Setup(model=text), {"x": x, "y": x}), np.linspace(1, 2, 10)
    compute_gram = lambda objective, *args: objective.compute_gram(*args, tuple(range(10)))
    _, actual = backend.call_program(compute_gram, problem.objective, values[:, None], problem.data)
    angles = values[:, None] * x + np.arange(10)[:, None]
    v = np.vstack([x * np.cos(angles), np.sin(angles).sum(axis=0) - x])
    np.testing.assert_allclose(actual[..., 0], v @ v.T / 19, atol=1e-12)


@pytest.mark.parametrize("hidden", [1, 14])
def test_normal_equations_of_a_network_match_its_predictions(hidden):
    x, z = np.random.default_rng(0).normal(size=(2, 19))
    network = gajax.Network(["x", "z"], ["y"], hidden=hidden)
    problem = build_problem(Setup(model=network), {"x": x, "z": z, "y": x * z})
    values = np.random.default_rng(1).normal(size=len(problem.space))
    compute_gram = lambda objective, *args: objective.compute_gram(*args, tuple(range(len(values))))
    _, actual = backend.call_program(compute_gram, problem.objective, values[:, None], problem.data)
    predict = lambda point: problem.predict_experiments(point)[0][:, 0]
    gradients = [
        (predict(values + h) - predict(values - h)) / 2e-6 for h in np.eye(len(values)) * 1e-6
    ]
    v = np.array([*gradients, predict(values) - x * z])
    np.testing.assert_allclose(actual[..., 0], v @ v.T / 19, atol=1e-7)
