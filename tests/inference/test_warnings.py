import numpy as np
import pytest
from scipy import stats

import gajax
from experiments import systems
from experiments.benchmarks import trust
from gajax.inference import diagnosis
from gajax.inference.residual_tests import is_f_significant

LINE_DATA = {"x": [1, 2, 3, 4], "y": [3, 6, 9, 12]}
X = np.linspace(0, 6, 100)
NOISE = np.random.default_rng(0).normal(size=X.size)


def get_single_warning(fit):
    assert len(fit.warnings) == 1, fit.warnings
    return fit.warnings[0]


@pytest.mark.allows_fit_warnings
def test_parameter_product_is_flagged_as_unidentifiable():
    fit = gajax.fit("y = a*b*x", LINE_DATA, bounds=(0.5, 6))
    assert fit.params["a"] * fit.params["b"] == pytest.approx(3)
    assert fit.stderr == fit.uncertainty("classical").stderr == {"a": np.inf, "b": np.inf}
    expected = "'a' and 'b' are not separately identifiable: only a*b = 3 is identifiable. Seeds of"
    assert expected in get_single_warning(fit)
    assert fit.alternatives
    for alternative in fit.alternatives:
        values = fit.params | alternative.changes
        assert values["a"] * values["b"] == pytest.approx(3, rel=0.011)


@pytest.mark.allows_fit_warnings
@pytest.mark.slow
def test_constant_input_makes_two_gains_unidentifiable():
    u = np.ones(200)
    y = (
        systems.run_filter(systems.step_linear_filter, [0.9, -0.2, 1, 2], u)[2:]
        + 0.01 * NOISE.repeat(2)[2:]
    )
    fit = gajax.fit(systems.LINEAR, {"u": u[2:], "y": y}, seeds=2)
    assert "'d' are not separately identifiable: only c + d = " in get_single_warning(fit)
    assert "A constant input, 'u', is insufficient" in get_single_warning(fit)
    assert [error == np.inf for error in fit.stderr.values()] == [False, False, True, True]


@pytest.mark.allows_fit_warnings
@pytest.mark.slow
def test_the_fm_cascade_is_flagged():
    data, budget = (
        systems.simulate_fm_data(systems.compute_fm_cascade, 0),
        gajax.Hybrid(evaluations=3000),
    )
    fit = gajax.fit(systems.FM_CASCADE, data, bounds=(0, 256), seeds=2, method=budget)
    assert fit.loss < 1.05 * systems.NOISE_VARIANCE
    assert set(fit.stderr.values()) == {np.inf}
    assert all(repr(name) in " ".join(fit.warnings) for name in fit.params)


@pytest.mark.slow
def test_swapped_exponentials_are_listed_without_a_warning():
    data = {"x": X, "y": 2 * np.exp(-3 * X) + np.exp(-0.3 * X) + 0.01 * NOISE}
    fit = gajax.fit("y = a*exp(-r*x) + b*exp(-s*x)", data, seeds=2)
    a, r, b, s = fit.params.values()
    (alternative,) = fit.alternatives
    assert alternative[:3] == ("swap", {"a": b, "r": s, "b": a, "s": r}, fit.loss)
    assert alternative.stderr["a"] == pytest.approx(fit.stderr["b"])
    assert fit.warnings == []
    assert max(fit.stderr.values()) < 0.1


@pytest.mark.allows_fit_warnings
@pytest.mark.slow
def test_redundant_term_has_infinite_errors():
    data = {"x": X, "y": 2 * np.exp(-X) + 0.02 * NOISE}
    fit = gajax.fit("y = a*exp(-r*x) + b*exp(-s*x)", data, seeds=2)
    redundant_names = "ar" if abs(fit.params["a"]) < abs(fit.params["b"]) else "bs"
    assert [fit.stderr[name] for name in redundant_names] == [np.inf, np.inf]
    assert all(repr(name) in fit.warnings[0] for name in redundant_names)


@pytest.mark.allows_fit_warnings
@pytest.mark.slow
def test_implicit_swap_symmetry_is_detected_with_one_seed():
    data = {"x": X, "y": (np.exp(-X) - np.exp(-3 * X)) / 2 + 0.001 * NOISE}
    fit = gajax.fit("y = (exp(-p*x) - exp(-q*x))/(q - p)", data, seeds=1)
    assert "with 'p' and 'q' swapped" in get_single_warning(fit)


@pytest.mark.slow
def test_sign_symmetries_and_aliases_are_listed_without_warning():
    t = np.arange(100) / 100
    fit = gajax.fit("y = A*sin(2*pi*f*t)", {"t": t, "y": np.sin(14 * np.pi * t) + 0.1 * NOISE})
    changes_by_kind = {alternative.kind: alternative.changes for alternative in fit.alternatives}
    assert changes_by_kind["alias"] == pytest.approx({"f": 107}, abs=0.02)
    assert changes_by_kind["sign"] == {name: -value for name, value in fit.params.items()}
    assert not fit.warnings


@pytest.mark.allows_fit_warnings
@pytest.mark.slow
def test_two_local_minima_each_have_a_finite_error():
    data = {"x": X, "y": 2 * X + 1 + 0.01 * NOISE}
    method = gajax.GA(generations=60)
    fit = gajax.fit("y = (a^2 + a)*x + b", data, bounds={"a": (-3, 2), "b": 1}, method=method)
    assert sorted({round(run.params["a"]) for run in fit.runs}) == [-2, 1]
    expected = 0.01 / np.linalg.norm(3 * X)  # The slope a^2 + a has derivative 3 or -3.
    (alternative,) = fit.alternatives
    assert [fit.stderr["a"], alternative.stderr["a"]] == pytest.approx([expected] * 2, rel=0.25)
    assert "fits equally well" in get_single_warning(fit)


@pytest.mark.allows_fit_warnings
@pytest.mark.slow
def test_nondifferentiable_parameter_error_is_estimated():
    model = "y = a*(x > c) + min(x, top)"
    fit = gajax.fit(model, {"x": X, "y": 2 * (X > 2.5) + X + 0.1 * NOISE}, bounds={"top": (8, 20)})
    assert 0 < fit.stderr["c"] < 2 * X[1]
    assert fit.stderr["top"] == np.inf
    assert "Not identifiable from the data: 'top'" in get_single_warning(fit)


@pytest.mark.allows_fit_warnings
@pytest.mark.slow
def test_integer_is_identifiable_only_if_adjacent_values_increase_loss():
    u, model = np.random.default_rng(1).normal(size=100), "y[k] = b*u[k-n]"
    identifiable_fit = gajax.fit(
        model, {"u": u, "y": np.roll(u, 3) + 0.1 * NOISE}, bounds={"n": (0, 6)}
    )
    assert (
        identifiable_fit.params["n"],
        identifiable_fit.stderr["n"],
        identifiable_fit.warnings,
    ) == (3, 0, [])
    assert identifiable_fit.profile("n").interval == (3, 3)
    unidentifiable_fit = gajax.fit(
        model, {"u": np.ones(100), "y": 1 + 0.1 * NOISE}, bounds={"n": (0, 6)}
    )
    assert unidentifiable_fit.stderr["n"] == np.inf
    assert "Not identifiable from the data: 'n'" in get_single_warning(unidentifiable_fit)


def test_optimum_outside_bounds_warns():
    with pytest.warns(gajax.FitWarning, match="'a' is at its upper bound, 2"):
        fit = gajax.fit("y = a*x", LINE_DATA, bounds=(0, 2))
    assert (fit.params["a"], fit.loss, len(fit.warnings)) == (2, 7.5, 1)
    assert fit.stderr["a"] == pytest.approx(1)  # The distance to the optimum.
    assert fit.intervals()["a"][1] == 2
    fixed_parameter_fit = gajax.fit("y = a*x", LINE_DATA, bounds=2)
    assert (fixed_parameter_fit.warnings, fixed_parameter_fit.stderr) == ([], {"a": 0})


@pytest.mark.allows_fit_warnings
@pytest.mark.slow
def test_only_coarse_gene_resolution_warns():
    data, method = {"x": X, "y": 2.1 * X + 0.01 * NOISE}, gajax.GA(generations=30)
    coarse_fit = gajax.fit("y = a*x", data, bounds=gajax.Param(0, 10, bits=4), method=method)
    assert "gene is too coarse for 'a' (steps of 0.667)" in get_single_warning(coarse_fit)
    assert coarse_fit.stderr["a"] == pytest.approx(0.1, rel=0.01)
    assert not gajax.fit("y = a*x", data, bounds=(0, 10), method=method).warnings
    unconverged_fit = gajax.fit(
        "y = a*x", data, bounds=(0, 300), method=gajax.GA(generations=1), seeds=1
    )
    assert "has not converged" in get_single_warning(unconverged_fit)


@pytest.mark.allows_fit_warnings
def test_single_best_seed_warns_and_minimize_has_nan_errors():
    def compute_sawtooth(p):
        return ((1e3 * p["a"]) % 1 + (1e3 * p["b"]) % 1) * 100

    fit = gajax.minimize(
        compute_sawtooth, {"a": (0, 1), "b": (0, 1)}, method=gajax.GA(generations=1)
    )
    assert "Only 1 of 8 seeds" in get_single_warning(fit)
    assert np.isnan(list(fit.stderr.values())).all()
    assert "no residuals" in str(fit)


@pytest.mark.allows_fit_warnings
def test_high_holdout_loss_warns():
    y = 2 * X + 0.1 * NOISE
    assert not gajax.fit("y = a*x", {"x": X, "y": y}, holdout=0.3).warnings
    shifted_data_fit = gajax.fit("y = a*x", {"x": X, "y": y + (X > 5)}, holdout=0.3)
    assert "far above the training loss" in get_single_warning(shifted_data_fit)


@pytest.mark.allows_fit_warnings
@pytest.mark.slow
def test_missing_term_triggers_residual_warning():
    misspecified_fit = gajax.fit("y = a*x", {"x": X, "y": 2 * X + 0.03 * X**2 + 0.1 * NOISE})
    assert "'y' are still correlated with 'x'" in get_single_warning(misspecified_fit)
    data = systems.simulate_filter_data(systems.step_linear_filter, 0)
    assert not gajax.fit(systems.LINEAR, data, initial="rest").warnings
    data["y"] += 0.08 * np.roll(data["u"], 5)
    assert "correlated with 'u'" in get_single_warning(
        gajax.fit(systems.LINEAR, data, initial="rest")
    )


@pytest.mark.parametrize("degrees_of_freedom", [(1, 5), (4, 40), (18, 4000), (300, 700)])
def test_f_test_matches_scipy(degrees_of_freedom):
    critical_value = stats.f.isf(0.002, *degrees_of_freedom)
    assert is_f_significant(1.01 * critical_value, *degrees_of_freedom, 0.002)
    assert not is_f_significant(0.99 * critical_value, *degrees_of_freedom, 0.002)


@pytest.mark.allows_fit_warnings
def test_one_step_prediction_warns_of_its_bias():
    data = trust.simulate_filter(
        np.random.default_rng(0).normal(size=200), np.random.default_rng(1)
    )
    fit = gajax.fit(systems.LINEAR, data, prediction="one_step", seeds=1)
    assert "one-step residuals of 'y' are correlated in time" in get_single_warning(fit)


@pytest.mark.allows_fit_warnings
@pytest.mark.parametrize("count", [1, 2])
def test_too_few_samples_give_infinite_errors(count):
    fit = gajax.fit("y = a*x + b", {"x": [1, 2][:count], "y": [3, 5][:count]}, seeds=1)
    assert fit.stderr == {"a": np.inf, "b": np.inf}
    assert f"{count} samples" in fit.warnings[0]


@pytest.mark.slow
def test_network_weights_skip_identifiability_checks():
    model = gajax.Model(lambda w, _, row: (None, w.sum() * row["x"]), np.zeros(12), network=True)
    fit = gajax.fit(model, {"x": X, "y": 3 * X}, method=gajax.Hybrid(evaluations=2000), seeds=2)
    assert fit.warnings == []
    assert "single weights have no meaning" in str(fit)
    assert fit.scores.rmse.item() < 1e-6


@pytest.mark.allows_fit_warnings
def test_diagnostic_exception_preserves_fit(monkeypatch):
    monkeypatch.setattr(diagnosis, "analyze_identifiability", lambda local: 1 / 0)
    fit = gajax.fit("y = a*x", LINE_DATA)
    assert fit.params["a"] == pytest.approx(3)
    assert "checks failed with ZeroDivisionError" in get_single_warning(fit)
    assert np.isnan(fit.stderr["a"])
