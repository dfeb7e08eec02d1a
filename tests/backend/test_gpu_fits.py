"""Complete fits on a physical GPU, compared with the CPU's. Without a GPU, all are skipped."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import ARX, NOISY, B, summarize_runs
from runs import describe_fit
from scipy import stats

import gajax
from experiments import systems

pytestmark = [
    pytest.mark.skipif(jax.default_backend() != "gpu", reason="there is no GPU"),
    pytest.mark.filterwarnings("error::RuntimeWarning:gajax"),
]
FILTERS = {
    "(4.1)": (systems.LINEAR, systems.step_linear_filter),
    "(4.2)": (systems.NONLINEAR, systems.step_nonlinear_filter),
}
T = np.linspace(0, 4, 40)
NOISE = np.random.default_rng(0).normal(0, 0.02, (3000, 40))
DECAY = {"t": T, "y": 3 * np.exp(-1.5 * T) + 0.5 + NOISE[0]}


def fit_filter(name="(4.1)", samples=200, device="gpu", **options):
    model, step = FILTERS[name]
    data = systems.simulate_filter_data(step, 0, samples)
    defaults = {"bounds": gajax.FixedPoint(6, 7), "initial": "rest", "device": device}
    return gajax.fit(model, data, **defaults | options)


@pytest.mark.allows_fit_warnings
@pytest.mark.parametrize("name", FILTERS)
def test_paper_filter_losses_match_cpu(name):
    actual, expected = (
        fit_filter(name, method=gajax.GA(), seeds=128, device=device) for device in ("gpu", "cpu")
    )
    assert actual.platform["path"].startswith("Pallas kernel")
    # Rounding makes runs diverge, so compare initial losses directly and final losses by
    # distribution.
    initial_losses = [[run.history.losses[0] for run in fit.runs] for fit in (actual, expected)]
    assert np.isclose(*initial_losses, rtol=1e-3).mean() > 0.9
    final_losses = [[run.loss for run in fit.runs] for fit in (actual, expected)]
    assert stats.mannwhitneyu(*final_losses).pvalue > 0.001


@pytest.mark.allows_fit_warnings
def test_run_is_bitwise_independent_of_seed_count():
    fit = partial(fit_filter, "(4.2)", method=gajax.GA(generations=120))
    all_runs = fit(seeds=2500).runs
    for seeds in (range(1), range(2493, 2500)):
        assert summarize_runs(fit(seeds=seeds).runs) == summarize_runs(
            all_runs[seeds.start : seeds.stop]
        )


@pytest.mark.allows_fit_warnings
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"population": 33, "parents": 4, "mutation": 0.001, "extinction_after": 4},
        {"population": 400, "parents": 300, "extinction_after": None, "patience": 12},
        {"population": 1500, "survival": 0, "target": 0.05},
    ],
)
def test_exact_precision_runs_match_cpu(settings):
    method = gajax.GA(generations=150, precision="exact", **settings)
    actual, expected = (fit_filter(method=method, seeds=20, device=d) for d in ("gpu", "cpu"))
    assert actual.platform["path"].startswith("Pallas kernel")
    assert describe_fit(actual) == describe_fit(expected)


@pytest.mark.allows_fit_warnings
def test_saved_run_replays_and_resumes(tmp_path):
    uninterrupted_fit = fit_filter(method=gajax.GA(generations=90), seeds=5)
    fit_filter(method=gajax.GA(generations=37), seeds=5).save(tmp_path / "part.gajax")
    resumed_fit = gajax.resume(tmp_path / "part.gajax", method=gajax.GA(generations=90))
    assert describe_fit(resumed_fit) == describe_fit(uninterrupted_fit)
    assert resumed_fit.platform["backend"] == "gpu"
    assert summarize_runs(gajax.replay(uninterrupted_fit).fit.runs) == summarize_runs(
        uninterrupted_fit.runs
    )


@pytest.mark.allows_fit_warnings
@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("y = a*exp(-r*t) + c", {}),
        ("y ~ student_t(4, a*exp(-r*t) + c, 0.02)", {"bounds": (0, 4)}),
        ("dy/dt = r*(c - y); y(0) = a + c", {"bounds": (0, 4)}),
        ("y = a*exp(-r*t) + c", {"method": gajax.GA(selection="roulette"), "bounds": (0, 4)}),
    ],
)
def test_ga_recovers_decay_parameters(model, options):
    fit = gajax.fit(model, DECAY, device="gpu", seeds=64, **{"method": gajax.GA()} | options)
    assert fit.platform["path"].startswith("Pallas kernel")
    assert fit.params == pytest.approx({"a": 3, "r": 1.5, "c": 0.5}, abs=0.1)


@pytest.mark.allows_fit_warnings
@pytest.mark.parametrize("method", [None, gajax.GA(), gajax.Gradient(optax.adam)], ids=str)
def test_small_fit_selects_cpu(method):
    fit = partial(gajax.fit, ARX, NOISY, bounds=B, method=method)
    assert fit().platform["backend"] == "cpu"
    assert describe_fit(fit()) == describe_fit(fit(device="cpu"))


@pytest.mark.allows_fit_warnings
@pytest.mark.parametrize("name", ["Hybrid", "Gradient", "AskTell"])
@pytest.mark.parametrize("model", ["y = a*exp(-r*t) + c", "dy/dt = r*(c - y); y(0) = a + c"])
def test_every_method_matches_cpu_solution(name, model):
    method = gajax.Gradient(optax.adam) if name == "Gradient" else None
    if name == "AskTell":
        method = gajax.AskTell(pytest.importorskip("evosax.algorithms").CMA_ES, population=32)
    actual = gajax.fit(model, DECAY, bounds=(0, 4), method=method, seeds=3, device="gpu")
    assert actual.platform["backend"] == "gpu"
    assert actual.params == pytest.approx(gajax.fit(model, DECAY, device="cpu").params, abs=0.01)


@pytest.mark.allows_fit_warnings
@pytest.mark.parametrize("method", [None, gajax.GA(generations=200)], ids=str)
def test_minimize_finds_quadratic_minimum(method):
    def compute_quadratic(p):
        return jnp.sum((p["x"] - jnp.arange(3)) ** 2)

    actual = gajax.minimize(
        compute_quadratic, {"x": gajax.Param(-5, 5, shape=(3,))}, method=method, device="gpu"
    )
    assert actual.platform["backend"] == "gpu"
    np.testing.assert_allclose(list(actual.params.values()), [0, 1, 2], atol=0.01)


@pytest.mark.allows_fit_warnings
@pytest.mark.parametrize(
    "model",
    [
        "y = a*exp(-r*t) + c",
        "y ~ lognormal(log(a*exp(-r*t) + c), s)",
        "dy/dt = r*(c - y); y(0) = a",
    ],
)
def test_fit_each_matches_cpu_solutions(model):
    rates = np.linspace(0.5, 3, len(NOISE))[:, None]
    data = {"t": T, "y": 3 * np.exp(-rates * T) + 0.5 + NOISE}
    actual, expected = (gajax.fit_each(model, data, device=device) for device in ("gpu", "cpu"))
    assert np.mean(actual.ok == expected.ok) > 0.995
    standardized_differences = (
        np.abs(actual.params["r"] - expected.params["r"]) / expected.stderr["r"]
    )
    assert np.quantile(standardized_differences, 0.995) < 0.01
    np.testing.assert_allclose(np.median(actual.stderr["r"] / expected.stderr["r"]), 1, 1e-4)
