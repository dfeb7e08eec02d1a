import numpy as np
import pytest

import gajax
from gajax.equations.polynomials import evaluate_with_numpy, inline_helpers
from gajax.objective import Setup
from gajax.objective.reparameterization import Reparameterization
from gajax.pipeline.context import read_problem

X = np.linspace(40, 50, 30)
DATA = {"x": X, "y": np.sin(X)}


def evaluate_curve(problem, values):
    (line,) = inline_helpers(problem.system.equation).values
    return evaluate_with_numpy(line.expression, problem.space.group_by_name(values) | {"x": X})


@pytest.mark.parametrize(
    ("text", "moved"),
    [
        ("a*sin(w*x + p) + c", "p"),
        ("a*cos(2*pi*(x/w - p))", "p"),
        ("a*sin(w*x) - b*cos(w*x)", "ab"),
        ("exp(-r*x/9)*(a*sin(w*x) + b*cos(w*x))", "ab"),
        ("(a + b*x)*exp(-r*x/9)", "ab"),
        ("a*exp(b*x/9 + c*x^2/900)", "ab"),
        ("a + b*x + c*x^2 + d*x^3", "abc"),
        ("a*exp(-w/x) + c", "a"),
        ("1/(1 + b*x^n)", "b"),
        ("a*b^x + c", "a"),
        ("a*10^(r*x/40)", "a"),
        ("w/(1 + (w - n)/n*exp(-r*x/9))", "n"),
        ("exp(r*x/9)/(b + exp(r*x/9))", "b"),
        ("a*sin(h + p); h = w*x", "p"),
        ("a*sin(w*x)", ""),
        ("a*sin(w*(x - p))", ""),
        ("a*exp(r*x) + a", ""),
        ("sin(w*x + p) + p", ""),
    ],
)
def test_centered_equation_preserves_predictions(text, moved):
    original_problem = read_problem(Setup(model=f"y = {text}"), DATA)
    reparameterization = Reparameterization(original_problem)
    assert sorted(
        np.compress(reparameterization.is_transformed, original_problem.space.keys)
    ) == list(moved)
    values = np.random.default_rng(0).uniform(0.5, 1.5, len(original_problem.space))
    centered_values = reparameterization.from_original(values)
    np.testing.assert_allclose(
        evaluate_curve(reparameterization.problem, centered_values),
        evaluate_curve(original_problem, values),
        1e-9,
        1e-12,
    )
    np.testing.assert_allclose(
        evaluate_curve(original_problem, reparameterization.to_original(centered_values)),
        evaluate_curve(original_problem, values),
        1e-9,
        1e-12,
    )
    perturbations = np.diag(1e-7 * centered_values)
    changes = [
        reparameterization.to_original_near(centered_values + h, centered_values)
        - reparameterization.to_original_near(centered_values - h, centered_values)
        for h in perturbations
    ]
    expected = np.transpose(changes) / (2e-7 * centered_values)
    scales = np.abs(expected).max(axis=1, keepdims=True)
    np.testing.assert_allclose(
        reparameterization.compute_jacobian(centered_values) / scales, expected / scales, atol=1e-4
    )


def test_shared_phase_with_per_experiment_frequency_is_not_centered():
    for name, is_centered in (("w", False), ("p", True)):
        setup = Setup(model="y = sin(w*x + p)", bounds={name: gajax.Param(per_experiment=True)})
        assert bool(Reparameterization(read_problem(setup, [DATA, DATA]))) == is_centered


def create_growth_data(noise_std=0.01):
    x = np.arange(1990.0, 2020)
    noise = np.random.default_rng(0).normal(0, noise_std, x.size)
    return {"x": x, "y": 4 / (1 + np.exp(-0.3 * (x - 2004))) + noise}


@pytest.mark.slow
def test_centered_search_resumes_with_identical_results(tmp_path):
    model, data = "y = K/(1 + b*exp(-r*x))", create_growth_data()
    original_fit = gajax.fit(model, data, seeds=2, checkpoint=tmp_path / "run.gajax")
    resumed_fit = gajax.fit(model, data, seeds=2, checkpoint=tmp_path / "run.gajax")
    assert (resumed_fit.params, resumed_fit.stderr) == (original_fit.params, original_fit.stderr)
    assert (
        gajax.load(tmp_path / "run.gajax").profile("r").interval
        == original_fit.profile("r").interval
    )
    assert original_fit.params["b"] > 1e250
    assert 0 < original_fit.stderr["b"] < np.inf
    assert "b" in str(original_fit)
    assert gajax.fit(model, data, seeds=1, guess={"r": 0.3}).params == pytest.approx(
        original_fit.params, 1e-3
    )


@pytest.mark.slow
def test_centering_supports_distribution_and_per_experiment_factor():
    first_experiment = create_growth_data()
    second_experiment = first_experiment | {
        "y": 4 / (1 + np.exp(-0.3 * (first_experiment["x"] - 2009)))
        + 0.01 * np.cos(first_experiment["x"] ** 2)
    }
    bounds = {"b": gajax.Param(0, None, per_experiment=True)}
    fit = gajax.fit(
        "y ~ normal(K/(1 + b*exp(-r*x)), s)",
        [first_experiment, second_experiment],
        bounds=bounds,
        seeds=2,
    )
    assert fit.params["r"] == pytest.approx(0.3, abs=4 * fit.stderr["r"])
    assert np.log(fit.params["b[1]"] / fit.params["b[0]"]) == pytest.approx(1.5, abs=0.03)
    assert np.isfinite(list(fit.stderr.values())).all()
    assert fit.warnings == []


def test_too_many_parameters_raise():
    model = "y = " + " + ".join(f"a{i}*x" for i in range(2000))
    with pytest.raises(ValueError, match=r"at most 1000 parameters .* has 2,000"):
        gajax.fit(model, DATA)
