"""Edge cases of fitting on small inputs, for each method."""

import copy
import os
import random
import subprocess
import sys
import warnings
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from cases import ARX, EXACT_DATA, LINE_DATA, METHODS, NOISY, TRUTH, B, simulate_arx, summarize_runs

import gajax

approx = partial(pytest.approx, rel=0.01)
center = 1.0


@pytest.fixture(params=METHODS)
def method(request):
    return METHODS[request.param]


@pytest.fixture
def fit(method):
    return partial(gajax.fit, method=method)


@pytest.fixture
def minimize(method):
    return partial(gajax.minimize, method=method)


@pytest.mark.allows_fit_warnings
@pytest.mark.exhaustive(cases=slice(0, None, 3))
@pytest.mark.slow
@pytest.mark.parametrize("bad", [None, np.nan, -np.nan, -np.inf])
def test_nonfinite_loss_is_never_selected(minimize, bad):
    def compute_loss(p):
        a = p["a"]
        return (jnp.sqrt(a) - 1) ** 2 if bad is None else jnp.where(a < 0, bad, (a - 1) ** 2)

    result = minimize(compute_loss, {"a": (-9, 4)})
    assert result.params["a"] == approx(1)
    assert 0 <= result.loss < 1e-6


@pytest.mark.slow
def test_no_finite_loss_raises(fit):
    with pytest.raises(ValueError, match=r"No candidate had a finite loss.*bounds"):
        fit("y = sqrt(a)*x", LINE_DATA, bounds={"a": (-5, -1)})


@pytest.mark.allows_fit_warnings
@pytest.mark.slow
def test_diverging_candidates_do_not_warn_or_prevent_convergence(fit):
    u = EXACT_DATA["u"] * 50
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        result = fit(ARX, {"u": u, "y": simulate_arx(0.5, 1.5, u)}, bounds=B | {"a": (-4, 4)})
    assert result.params == approx(TRUTH)


@pytest.mark.allows_fit_warnings
def test_seed_without_finite_loss_is_marked_failed():
    small_method = gajax.GA(population=4, parents=2, generations=1)
    runs = gajax.fit(
        "y = sqrt(a)*x", LINE_DATA, bounds={"a": (-5, 1)}, method=small_method, seeds=16
    ).runs
    assert {run.failed for run in runs} == {True, False}
    assert all(run.failed == run.stop_reason.startswith("failed") for run in runs)


@pytest.mark.allows_fit_warnings
@pytest.mark.slow
def test_fixed_parameters_are_excluded_from_search(fit):
    result = fit(ARX, EXACT_DATA, bounds=B | {"b": (1.5, 1.5)})
    assert result.params == {"a": approx(0.5), "b": 1.5}
    assert result.problem.space.keys == ["a"]
    assert fit(ARX, EXACT_DATA, bounds=B | {"b": 0.1}).params["b"] == 0.1
    expected = np.mean(
        (np.array(simulate_arx(0.5, 0.1, EXACT_DATA["u"])) - EXACT_DATA["y"])[1:] ** 2
    )
    assert fit(ARX, EXACT_DATA, bounds={"a": 0.5, "b": 0.1}).loss == pytest.approx(expected)


@pytest.mark.allows_fit_warnings
@pytest.mark.exhaustive(cases=slice(0, None, 3))
@pytest.mark.parametrize("bound", [(0, np.inf), (0, None), None, gajax.Param(scale="log")])
@pytest.mark.slow
def test_unbounded_parameters_are_fitted(fit, bound):
    assert fit(ARX, EXACT_DATA, bounds=B | {"b": bound}).params == approx(TRUTH)


def test_very_wide_bounds_are_supported(fit):
    assert fit(ARX, EXACT_DATA, bounds=B | {"b": (0, 1e300)}).params == approx(TRUTH)


@pytest.mark.parametrize(
    ("bound", "message"),
    [
        ((np.nan, 1), r"'b' are \(nan, 1\)"),
        ((0, 1, 2), r"'b' are \(0, 1, 2\)"),
        ("0:1", "'b' are '0:1'"),
        ((1, -1), "'b' are reversed.* 1,.* -1"),
        (np.inf, "'b'.*no finite value"),
        (gajax.Param(0, 1, scale="log"), "'b'.*log scale"),
        (gajax.Param(0.2, 0.8, integer=True), "'b'.*no integer value"),
        (gajax.Param(0, 1, bits=40), "'b'.*40 bits"),
        (gajax.Param(0, accuracy=0.1), "'b'.*accuracy"),
    ],
)
def test_invalid_bounds_raise(fit, bound, message):
    with pytest.raises(ValueError, match=message):
        fit(ARX, EXACT_DATA, bounds={"b": bound})


@pytest.mark.allows_fit_warnings
@pytest.mark.slow
@pytest.mark.parametrize(("sign", "lower", "upper"), [(-1, 0.1, 0.3), (-1, -2, 0), (1, 0.7, 0.9)])
def test_solution_stays_within_bounds(minimize, sign, lower, upper):
    for run in minimize(lambda p: sign * p["a"], {"a": (lower, upper)}).runs:
        assert lower <= run.params["a"] <= upper
        assert abs(run.params["a"] - (lower if sign > 0 else upper)) <= (upper - lower) / 65_000


def test_parameters_spanning_many_decades_are_fitted():
    data = {"t": [0, 1e4, 2e4, 4e4], "y": [4000000, 2426123, 1471518, 541341]}
    result = gajax.fit("y = A*exp(-r*t)", data, bounds={"A": (1, 1e8), "r": (1e-9, 1)})
    assert result.params == approx({"A": 4e6, "r": 5e-5})


@pytest.mark.slow
def test_caret_equals_power_operator(fit):
    data = {"x": [1, 2, 3], "y": [3, 9, 19]}
    caret_fit, double_star_fit = (
        fit(f"y = a*x{power}2 + b", data, bounds=(0, 5)) for power in ("^", "**")
    )
    assert caret_fit.params == approx({"a": 2, "b": 1})
    assert summarize_runs(caret_fit.runs) == summarize_runs(double_star_fit.runs)


def replace_cell(data, name, row, value):
    return data | {
        name: [value if i == row else old_value for i, old_value in enumerate(data[name])]
    }


def test_missing_outputs_are_skipped(fit, tmp_path):
    data = replace_cell(EXACT_DATA, "y", 2, np.nan) | {"spare": [np.nan] * 8}
    pd.DataFrame(data).to_csv(tmp_path / "gap.csv", index=False)
    for source in (data, tmp_path / "gap.csv"):
        result = fit(ARX, source, bounds=B)
        assert result.params == approx(TRUTH)
        assert (result.description.scored, result.description.skipped) == (6, 1)


@pytest.mark.parametrize(
    "cell", [("u", 2, np.nan), ("y", 0, np.nan), ("y", 5, np.inf), ("u", 7, -np.inf)]
)
def test_nonfinite_required_cell_raises(fit, cell):
    with pytest.raises(ValueError, match=f"'{cell[0]}' is .* row {cell[1]} "):
        fit(ARX, replace_cell(EXACT_DATA, *cell), bounds=B)


@pytest.mark.allows_fit_warnings
@pytest.mark.slow
def test_nan_prediction_is_not_treated_as_missing_data(fit):
    result = fit("y = sqrt(x - c)", {"x": [0, 3, 6, 11], "y": [10, 1, 2, 3]}, bounds=(-5, 12))
    assert result.params["c"] <= 0
    assert result.loss > 15


def test_integer_columns_match_float_columns(fit):
    x, y = [100, 200, 300], [5000, 20000, 45000]
    run = partial(fit, "y = a*x**2", bounds={"a": (0, 1)})
    float_fit = run({"x": np.array(x, float), "y": np.array(y, float)})
    assert float_fit.params["a"] == approx(0.5)
    integer_data = {"x": np.array(x, np.int16), "y": np.array(y, np.int32)}
    for data in (integer_data, pd.DataFrame(integer_data, dtype="Int64")):
        assert summarize_runs(run(data).runs) == summarize_runs(float_fit.runs)
    assert run({"x": np.uint8([20, 100, 200]), "y": [200, 5000, 20000]}).params["a"] == approx(0.5)
    assert run({"x": [True, False, True], "y": [0.5, 0, 0.5]}).params["a"] == approx(0.5)


def test_column_and_loss_shapes_are_validated(fit, minimize):
    assert fit(
        "y = a*x", LINE_DATA | {"y": np.array(LINE_DATA["y"])[:, None]}, bounds=(0, 5)
    ).params["a"] == approx(3)
    for y in (np.ones((4, 2)), [1, 2, 3], [1]):
        with pytest.raises(ValueError, match=r"'x' \(4,\), 'y' \("):
            fit("y = a*x", LINE_DATA | {"y": y}, bounds=(0, 5))
    with pytest.raises(ValueError, match=r"shape \(4,\)"):
        minimize(lambda p: p["a"] * jnp.ones(4), {"a": (0, 1)})


@pytest.mark.slow
@pytest.mark.parametrize(("start", "unit"), [(1_750_000_000, 1), (1_750_000_000_000, 1000)])
def test_curve_in_unix_time_is_fitted(fit, start, unit):
    seconds = np.arange(6)
    data = {"t": start + unit * seconds, "y": np.exp(-0.8 * seconds)}
    assert fit(f"y = exp(-r*(t - {start})/{unit})", data, bounds=(0, 5)).params["r"] == approx(0.8)


@pytest.mark.slow
def test_dates_are_seconds_from_the_first_row(fit):
    data = {"t": pd.date_range("2024-01-05", periods=4, freq="min"), "y": [0, 30, 60, 90]}
    result = fit("y = a*t", pd.DataFrame(data), bounds=(0, 5))
    assert result.params["a"] == approx(0.5)
    assert "s since 2024-01-05" in str(result)


@pytest.mark.allows_fit_warnings
@pytest.mark.slow
def test_changed_inputs_invalidate_cached_results(fit, minimize, tmp_path, monkeypatch):
    data, path = (
        {name: np.array(column) for name, column in LINE_DATA.items()},
        tmp_path / "run.csv",
    )
    for expected in (3, 6):
        pd.DataFrame(data).to_csv(path, index=False)
        for source in (data, path):
            assert fit("y = a*x", source, bounds=(0, 9)).params["a"] == approx(expected)
        data["y"] *= 2
    assert fit("y = a*x", LINE_DATA, bounds=(0, 2)).params["a"] == approx(2)
    for b in (1, 2):
        assert fit("y = a*b*x", LINE_DATA, bounds={"a": (0, 5), "b": b}).params["a"] == approx(
            3 / b
        )

    def compute_loss(p):
        return (p["a"] - center) ** 2

    def step(p, state, inputs):
        return state, p["a"] * inputs["x"] * center

    for value in (1.0, 2.0):
        monkeypatch.setitem(globals(), "center", value)
        assert minimize(compute_loss, {"a": (-4, 4)}).params["a"] == approx(value)
        assert fit(gajax.Model(step), LINE_DATA, bounds={"a": (0, 5)}).params["a"] == approx(
            3 / value
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    "method",
    [
        gajax.GA(mutation=0.5, extinction_after=3, generations=100),
        gajax.GA(mutation=0.5, extinction_after=3, generations=100, survival=0.001),
        gajax.GA(selection="roulette", generations=100),
        gajax.Hybrid(evaluations=20_000),
    ],
    ids=str,
)
def test_best_loss_is_monotonic(method):
    result = gajax.fit(ARX, NOISY, bounds=gajax.FixedPoint(2, 3), method=method)
    assert (np.diff(result.history, axis=1) <= 0).all()
    assert result.history[:, -1].tolist() == [run.loss for run in result.runs]
    assert result.loss == result.history.min()


@pytest.mark.parametrize(
    "method",
    [
        gajax.GA(generations=1),
        gajax.GA(generations=100),
        gajax.Hybrid(),
        gajax.Hybrid(evaluations=99),
    ],
    ids=str,
)
def test_reported_loss_matches_reported_parameters(method):
    for run in gajax.fit(ARX, NOISY, bounds=B, method=method).runs:
        residuals = np.array(simulate_arx(*run.params.values(), EXACT_DATA["u"])) - NOISY["y"]
        assert run.loss == pytest.approx(np.mean(residuals[1:] ** 2), rel=1e-9)
        assert {type(value) for value in (run.loss, *run.params.values())} == {float}


@pytest.mark.slow
def test_same_seed_gives_same_result(fit, minimize, method):
    code = (
        "from cases import *; from gajax import GA, Hybrid;"
        f"print(summarize_runs(gajax.fit(ARX, NOISY, bounds=B, method={method}).runs))"
    )
    environment = os.environ | {"PYTHONHASHSEED": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess_output = subprocess.check_output(
        [sys.executable, "-c", code], env=environment, text=True
    )
    assert subprocess_output.strip() == str(summarize_runs(fit(ARX, NOISY, bounds=B).runs))

    def minimize_constant(seed):
        return [run.params["a"] for run in minimize(lambda p: 1.0, {"a": (0, 1)}, seed=seed).runs]

    assert minimize_constant(0) == minimize_constant(0)
    assert not set(minimize_constant(0)) & set(minimize_constant(1))
    assert minimize_constant(5) != minimize_constant(2**32 + 5)


@pytest.mark.parametrize("option", [{"seed": 1.5}, {"seed": -1}, {"seeds": 0}, {"seeds": 10**9}])
def test_invalid_seeds_raise(fit, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        fit(ARX, EXACT_DATA, bounds=B, **option)


@pytest.mark.slow
def test_fit_is_isolated_from_global_state(fit):
    def capture_global_state():
        legacy = np.random.get_state()  # noqa: NPY002
        return dict(jax.config.values), dict(os.environ), random.getstate(), str(legacy), str(data)

    data = {name: np.array(column) for name, column in copy.deepcopy(NOISY).items()}
    initial_state, baseline = capture_global_state(), fit(ARX, data, bounds=B)
    assert capture_global_state() == initial_state
    with (
        jax.enable_x64(True),
        jax.threefry_partitionable(False),
        jax.default_prng_impl("rbg"),
        jax.numpy_rank_promotion("raise"),
    ):
        assert summarize_runs(
            fit(f"{ARX}  # compiled anew", data, bounds=B).runs
        ) == summarize_runs(baseline.runs)


@pytest.mark.slow
def test_multiple_experiments_are_fitted_jointly(fit):
    result = fit(ARX, [EXACT_DATA, {"u": [0, 2, 0], "y": [8, 4, 5]}], bounds=B)
    assert result.params == approx(TRUTH)
    assert result.description.scored == 9


def test_overflow_past_an_experiments_end_is_not_scored(fit):
    data = [{"x": [1, 2, 4], "y": [3, 1.5, 0.75]}, {"x": [1, 3], "y": [3, 1]}]
    assert fit("y = a/x", data, bounds=(0, 5)).params["a"] == approx(3)


def test_initial_state_is_read_from_data(fit):
    data = EXACT_DATA | {"y": [8, 7, 3.5, 0.25, 1.625, 0.8125, 3.40625, -1.296875]}
    result = fit(ARX, data, bounds=B)
    assert result.params == approx(TRUTH)
    assert result.loss < 1e-6


@pytest.mark.parametrize(
    ("prediction", "words", "expected"),
    [
        ("free_run", "free run", [0.554, 1.362, 0.2086]),
        ("one_step", "one step", [0.448, 1.232, 0.3846]),
    ],
)
@pytest.mark.slow
def test_free_run_and_one_step_have_different_optima(fit, prediction, words, expected):
    result = fit(ARX, NOISY, bounds=B, prediction=prediction)
    assert [*result.params.values(), result.loss] == approx(expected)
    assert words in str(result)


@pytest.mark.allows_fit_warnings
@pytest.mark.slow
@pytest.mark.parametrize("samples", [8, 100, 1000])
def test_run_is_independent_of_other_seeds(fit, samples):
    data = {name: np.resize(column, samples) for name, column in NOISY.items()}
    full_fit = fit(ARX, data, bounds=B, seeds=64)
    for seeds in (range(1), range(8), range(60, 64)):
        subset_fit = fit(ARX, data, bounds=B, seeds=seeds)
        assert summarize_runs(subset_fit.runs) == summarize_runs(
            full_fit.runs[seeds.start : seeds.stop]
        )


@pytest.mark.slow
@pytest.mark.parametrize(("scale", "offset"), [(1e-12, 0), (1e12, 0), (1, -10)])
def test_termination_is_invariant_to_loss_scale_and_offset(method, scale, offset):
    method = replace(method, patience=40) if isinstance(method, gajax.GA) else method
    loss = lambda p: scale * (p["a"] - 1) ** 2 + offset
    result = gajax.minimize(loss, {"a": (-4, 4)}, method=method)
    assert result.params["a"] == approx(1)
    assert result.best.stop_reason in " ".join(str(result).split())
    assert all("target" not in run.stop_reason for run in result.runs)


def test_a_target_ends_a_run(method):
    result = gajax.fit(ARX, NOISY, bounds=B, method=replace(method, target=0.21))
    assert all(run.stop_reason == "target reached" and run.loss < 0.21 for run in result.runs)
    assert max(run.steps for run in result.runs) < 30


@pytest.mark.parametrize("unit", [1e-25, 1e25])
def test_fit_is_invariant_to_units(fit, unit):
    data = {name: np.array(column) * unit for name, column in LINE_DATA.items()}
    assert fit("y = a*x", data, bounds=(0, 5)).params["a"] == approx(3)


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        ("y = a*x", {"x": [], "y": []}, "0 rows.*at least 1"),
        ("y = a*x", LINE_DATA | {"y": [np.nan] * 4}, "4 rows, but 0 .* at least 1"),
        ("y[k] = a*y[k-9]", EXACT_DATA, "8 rows.*at least 10"),
    ],
)
def test_insufficient_data_raises(fit, model, data, message):
    with pytest.raises(ValueError, match=message):
        fit(model, data, bounds=(0, 5))


@pytest.mark.allows_fit_warnings
def test_fewer_samples_than_parameters_warns(fit):
    with pytest.warns(gajax.FitWarning, match="1 samples to fit but 2 free"):
        result = fit(ARX, {"u": [1, 0], "y": [1, 2]}, bounds=B)
    assert result.loss < 1e-6


@pytest.mark.slow
def test_parameter_order_is_preserved(minimize):
    def compute_loss(p):
        return (p["p2"] - 2) ** 2 + (p["p10"] - 10) ** 2 + (p["p1"] - 1) ** 2

    params = minimize(compute_loss, dict.fromkeys(["p2", "p10", "p1"], (0, 12))).params
    assert list(params) == ["p2", "p10", "p1"]
    assert list(params.values()) == approx([2, 10, 1])


@pytest.mark.allows_fit_warnings
@pytest.mark.exhaustive(cases=slice(0, None, 3))
@pytest.mark.parametrize("name", ["gamma", "e", "I", "τ", "k", "lambda", "exp", "\u00b5"])
@pytest.mark.slow
def test_reserved_and_unicode_parameter_names_are_accepted(fit, name):
    assert fit(f"y = {name}*x", LINE_DATA, bounds={name: (0, 5)}).params == approx({name: 3})


@pytest.mark.parametrize(
    ("model", "name", "message"),
    [("y = pi*x", "pi", "'pi'"), ("y = a*x", "x", "'x' has bounds"), ("y = a*x", "q", "'q'")],
)
def test_bounds_for_non_parameter_raise(fit, model, name, message):
    with pytest.raises(ValueError, match=message):
        fit(model, LINE_DATA, bounds={name: (0, 5)})


def test_masked_values_and_frame_index_are_ignored(fit):
    masked_data = LINE_DATA | {"y": np.ma.masked_equal([3, 6, 999, 12], 999)}
    assert fit("y = a*x", masked_data, bounds=(0, 5)).params["a"] == approx(3)
    reversed_index_frame = pd.DataFrame(EXACT_DATA, index=range(7, -1, -1))
    assert summarize_runs(fit(ARX, reversed_index_frame, bounds=B).runs) == summarize_runs(
        fit(ARX, EXACT_DATA, bounds=B).runs
    )
