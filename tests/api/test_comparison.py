import io

import numpy as np
import optax
import pytest
from matplotlib.figure import Figure
from scipy import special

import gajax
from gajax.backend import programs

MODEL = "y = a*exp(-r*x)"
X = np.linspace(0, 4, 40)
DATA = {"x": X, "y": 3 * np.exp(-0.7 * X) + np.random.default_rng(0).normal(0, 0.05, 40)}
PROBLEM = {"bounds": (0, 5), "holdout": 0.25, "seeds": 12}
METHODS = {
    r"coarse $\GA$": gajax.GA(mutation=0.5, extinction_after=2),
    "Adam": gajax.Gradient(optax.adam),
    "_hybrid": gajax.Hybrid(),
}


@pytest.fixture(scope="module")
def comparison():
    return gajax.compare(MODEL, DATA, methods=METHODS, evaluations=6000, **PROBLEM)


@pytest.mark.slow
def test_methods_use_evaluation_budget_without_exceeding_it(comparison):
    for method_result in comparison.method_results.values():
        assert all(5700 < run.evaluations <= 6000 for run in method_result.runs)


def test_losses_match_run_parameters(comparison):
    for method_result in comparison.method_results.values():
        a, r = np.array([list(run.params.values()) for run in method_result.runs]).T[..., None]
        squares = (a * np.exp(-r * X) - DATA["y"]) ** 2
        np.testing.assert_allclose(method_result.losses, squares[:, :30].mean(axis=1))
        np.testing.assert_allclose(method_result.holdout_losses, squares[:, 30:].mean(axis=1))
        np.testing.assert_allclose(
            method_result.compute_loss_curves([6000])[:, 0], method_result.losses
        )


def test_summary_reports_worse_method_and_learning_rate_sweep(comparison):
    text = " ".join(str(comparison).split())
    assert r"ends with a lower training loss than coarse $\GA$." in text
    assert "counts as 3 evaluations; 8 learning rates from 0.001 to 3 share each run's" in text
    assert "held out" in text
    frame = comparison.to_frame()
    assert frame.loc[r"coarse $\GA$", "effect"] == 1
    assert frame.loc["Adam", "median"] == pytest.approx(np.median(comparison["Adam"].losses))


def test_plot_renders_method_names_literally(comparison):
    axes = comparison.plot(Figure().subplots())
    axes.figure.savefig(io.BytesIO())
    assert [text.get_text() for text in axes.get_legend().get_texts()] == list(METHODS)
    assert axes.lines[1].get_ydata()[-1] == comparison["Adam"].quartiles.median


def test_default_budget_is_minimum_method_budget():
    methods = [gajax.GA(generations=5), gajax.Gradient(optax.adam, steps=500)]
    comparison = gajax.compare(MODEL, DATA, methods=methods, **PROBLEM)
    assert comparison.evaluations == 2 * 240 + 3 * 210
    assert {run.steps for run in comparison["GA(generations=5)"].runs} == {5}


@pytest.mark.allows_fit_warnings
def test_time_budget_overrides_method_step_limit():
    methods = {"GA": gajax.GA(generations=1), "Adam": gajax.Gradient(optax.adam, steps=1)}
    comparison = gajax.compare(MODEL, DATA, methods=methods, seconds=0.05, **PROBLEM)
    for method_result in comparison.method_results.values():
        assert {run.stop_reason for run in method_result.runs} == {"time budget used"}
    assert "seconds" in comparison.plot(Figure().subplots()).get_xlabel()


def test_rate_sweep_compiles_once(monkeypatch):
    compiled_names, compile_program = [], programs._compile_program

    def record_compilation(function, *arguments):
        compiled_names.append(function.func.__name__)
        return compile_program(function, *arguments)

    monkeypatch.setattr(programs, "_compile_program", record_compilation)
    sweep = {"mutation": np.array([0.01, 0.1]), "extinction_after": [None, 3], "target": [None, 9]}
    method = gajax.GA(population=36, parents=10, generations=20)
    comparison = gajax.compare(MODEL, DATA, methods=method, sweep=sweep, **PROBLEM)
    assert compiled_names.count("_evolve_seed") == 1
    assert len(comparison.method_results) == 8
    assert comparison["mutation=0.1, extinction_after=3, target=9"].evaluations == 36
    low_mutation, high_mutation = (
        comparison[f"mutation={rate}, extinction_after=None, target=None"] for rate in (0.01, 0.1)
    )
    assert (low_mutation.losses != high_mutation.losses).any()


def test_compare_supports_negative_minimum_and_success_predicate():
    comparison = gajax.compare(
        lambda p: (p["a"] - 1) ** 2 - 10,
        bounds={"a": (-4, 4)},
        methods={"one": gajax.GA(generations=9), "same": gajax.GA(generations=9)},
        success=lambda run: run.index < 3,
        seeds=4,
    )
    assert comparison["one"].success_rate == 0.75
    assert comparison["one"].quartiles.median == pytest.approx(-10)
    assert "do not show one to be better than same" in str(comparison)
    assert comparison.plot(Figure().subplots()).get_yscale() == "linear"


@pytest.mark.slow
def test_nonfinite_runs_count_as_failures():
    data = {"x": X, "y": X}
    comparison = gajax.compare(
        "y = sqrt(a)*x", data, bounds=(-5, -1), methods={"GA": gajax.GA(generations=2)}, seeds=2
    )
    assert "runs 0 and 1 failed: no candidate" in " ".join(str(comparison).split())
    assert comparison["GA"].success_rate == 0
    comparison.plot(Figure().subplots()).figure.savefig(io.BytesIO())


@pytest.mark.allows_fit_warnings
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"methods": {}}, "methods must contain"),
        ({"methods": {"Adam": optax.adam}}, "methods must contain"),
        ({"methods": [gajax.GA(), gajax.GA()]}, "same name"),
        ({"evaluations": 900, "seconds": 1}, "not both"),
        ({"evaluations": 100}, "one generation of GA"),
        ({"sweep": {"mutations": [0.1]}}, "no method has such a setting"),
        ({"sweep": {"mutation": 0.1}}, "list of values for 'mutation'"),
        ({"sweep": {"generations": [5, 9]}}, "same budget"),
        ({"success": "best"}, "success must"),
        ({"hold_out": 0.3}, "no option 'hold_out'"),
    ],
)
def test_compare_rejects_invalid_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        gajax.compare(MODEL, DATA, **{"methods": gajax.GA()} | options)


@pytest.mark.allows_fit_warnings
@pytest.mark.slow
@pytest.mark.slow
def test_conclusions_are_invariant_to_objective_offset():
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(6, 6)))[0]

    def compute_outcome(offset):
        def rastrigin(p):
            z = rotation @ (np.array(p["x"]) - 1)
            return offset + np.sum(z**2 + 10 - 10 * np.cos(2 * np.pi * z))

        bounds = {"x": gajax.Param(-5, 5, shape=6)}
        methods = {"GA": gajax.GA(), "small": gajax.GA(20, 5, mutation=0.4)}
        result = gajax.compare(
            rastrigin, bounds=bounds, methods=methods, evaluations=3000, seeds=12
        )
        fit = gajax.minimize(rastrigin, bounds, method=gajax.GA(generations=12))
        has_single_best_run = "1 of 8 ended at the best loss" in str(fit)
        return (
            result.tests["GA", "small"],
            result["GA"].success_rate,
            has_single_best_run,
            len(fit.warnings),
        )

    test, success_rate, has_single_best_run, warning_count = compute_outcome(0)
    assert (test.p_value < 0.01, success_rate, has_single_best_run, warning_count) == (
        True,
        1 / 12,
        True,
        1,
    )
    assert compute_outcome(1e6) == (test, success_rate, has_single_best_run, warning_count)


@pytest.mark.slow
def test_compare_ranks_by_holdout_loss_with_per_seed_data():
    def create_dataset(seed):
        x, noise = np.linspace(0, 1, 8), np.random.default_rng(seed).normal(0, 0.2, 8)
        return {"x": x, "y": 1 + noise}

    truth = gajax.Gradient(optax.sgd, 1e-12, start={"a": 1, "b": 0, "c": 0})
    methods = {"fitted": gajax.Hybrid(), "truth": truth}
    options = {"methods": methods, "holdout": 0.5, "evaluations": 500, "seeds": range(3, 11)}
    result = gajax.compare("y = a + b*x + c*x^2", create_dataset, judge="holdout", **options)
    assert [run.index for run in result["truth"].runs] == list(range(3, 11))
    expected = [np.mean((create_dataset(seed)["y"][4:] - 1) ** 2) for seed in range(3, 11)]
    np.testing.assert_allclose(result["truth"].holdout_losses, expected, rtol=1e-6)
    assert (result["fitted"].losses < result["truth"].losses).all()
    assert (result.leader, result["truth"].success_rate) == ("truth", 1)
    assert result.tests["truth", "fitted"].p_value == pytest.approx(2 / 2**8)
    assert "lower held-out loss" in str(result)
    assert "sign test" in " ".join(str(result).split())


@pytest.mark.slow
def test_compare_reports_cross_entropy_and_accuracy_for_three_classes():
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=120)
    points = np.array([[0, 2], [2, -1], [-2, -1]])[labels] + rng.normal(size=(120, 2))
    data = dict(zip("uvabc", [*points.T, *np.eye(3)[labels].T], strict=True))
    network = gajax.Network(
        outputs=list("abc"), hidden=(), output_activation="softmax", standardize=False
    )
    methods = {"Adam": gajax.Gradient(optax.adam, 0.1, batch=16)}
    options = {"loss": "cross_entropy", "holdout": 0.25, "evaluations": 200, "seeds": 2}
    result = gajax.compare(network, data, methods=methods, **options)
    arrays = network.arrays(result["Adam"].runs[0].params)
    probabilities = special.softmax(points @ arrays["w1"] + arrays["b1"], axis=1)
    assert result["Adam"].losses[0] == pytest.approx(
        -np.log(probabilities[range(90), labels[:90]]).mean()
    )
    assert (
        result["Adam"].accuracies[0] == np.mean(probabilities[90:].argmax(1) == labels[90:]) > 0.8
    )
    assert "accuracy" in str(result)


@pytest.mark.slow
def test_compare_warns_on_integration_error():
    t = np.arange(12.0)
    data, options = {"t": t, "y": np.exp(-2 * t)}, {"bounds": (0, 2.5), "seeds": 2}
    with pytest.warns(gajax.FitWarning, match="integrator's error"):
        gajax.compare("dy/dt = -r*y", data, steps=1, methods=gajax.GA(generations=20), **options)
