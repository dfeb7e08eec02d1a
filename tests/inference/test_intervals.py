"""Intervals for skewed or truncated likelihoods, and errors for multimodal ones."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import optimize, stats

import gajax
from experiments.benchmarks import intervals
from experiments.benchmarks.intervals import CASES, DOSES, TIMES


def fit_case(name, seed=0, **options):
    case = CASES[name]
    data = case.draw_data(np.random.default_rng(seed))
    return gajax.fit(case.model, data, bounds=case.bounds, **options), data


def compute_ic50_interval(responses, level):
    """Return the profile interval. At a given IC50 the model is linear in `top` and `bottom`."""

    def compute_squares(log_ic50):
        design = np.column_stack([np.ones(DOSES.size), 1 / (1 + DOSES / np.exp(log_ic50))])
        return np.linalg.lstsq(design, responses)[1][0]

    optimum = optimize.minimize_scalar(compute_squares, bounds=(-20, -8))
    degrees_of_freedom = DOSES.size - 3
    threshold = optimum.fun * (1 + stats.f.ppf(level, 1, degrees_of_freedom) / degrees_of_freedom)
    excess = lambda log_ic50: compute_squares(log_ic50) - threshold
    return np.exp([optimize.brentq(excess, optimum.x, bracket_end) for bracket_end in (-20, -8)])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["IC50 beyond the doses", "the same, log scale"])
def test_skewed_interval_matches_profile_likelihood(name, tmp_path):
    fit, data = fit_case(name)
    for confidence_level in 0.68, 0.95:
        expected = compute_ic50_interval(data["y"], confidence_level)
        assert fit.intervals(confidence_level)["IC50"] == pytest.approx(expected, rel=0.04)
    lower, upper = fit.intervals()["IC50"]
    assert fit.derive("-log10(IC50)").interval == pytest.approx(-np.log10([upper, lower]))
    assert "from the profile likelihood for" in str(fit)
    fit.save(path := tmp_path / "fit.gajax")
    assert gajax.load(path).intervals(0.9) == fit.intervals(0.9)


@pytest.mark.allows_fit_warnings
@pytest.mark.slow
@pytest.mark.parametrize("bounds", [None, {"b": (0, None)}])
def test_a_poisson_mean_of_zero_has_the_likelihood_ratio_interval(bounds):
    signal = np.repeat([0.0, 1.0], [20, 5])
    data = {"u": signal, "y": signal * np.resize([48, 52, 55, 41, 50], 25)}
    fit = gajax.fit("y ~ poisson(b + a*u)", data, bounds=bounds)
    upper = stats.chi2.ppf(0.95, 1) / 2 / 20  # The log-likelihood is -20*b.
    assert fit.intervals()["b"] == pytest.approx((0, upper), rel=0.03, abs=4e-3)
    assert fit.stderr["b"] == pytest.approx(upper / 1.96, rel=0.05)


@pytest.mark.slow
def test_a_probability_of_one_has_the_likelihood_ratio_interval():
    data = {"u": [0, 0, 1, 1, 1], "y": [19, 23, 40, 40, 40]}
    fit = gajax.fit("y ~ binomial(40, where(u, 1 - lapse, guess))", data)
    upper = 1 - np.exp(-stats.chi2.ppf(0.95, 1) / 2 / 120)
    assert fit.intervals()["lapse"] == pytest.approx((0, upper), rel=0.03, abs=5e-4)


def test_a_nearly_linear_fit_keeps_its_linearized_intervals():
    fit, _ = fit_case("white noise")
    assert fit.intervals() == replace(fit.uncertainty(), profiles={}).intervals()


@pytest.mark.slow
def test_profile_of_mean_with_fitted_std_matches_student_interval():
    values = np.random.default_rng(0).normal(3, 1, 6)
    fit = gajax.fit("y ~ normal(mean + 0*x, sigma)", {"x": np.arange(6), "y": values})
    expected = stats.t.interval(0.95, 5, values.mean(), stats.sem(values))
    assert fit.profile("mean").interval == pytest.approx(expected, rel=0.01)


@pytest.mark.allows_fit_warnings
@pytest.mark.exhaustive(cases=slice(1))
@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_intervals_cover_the_truth(name):
    random = np.random.default_rng(1)
    draws = [intervals.measure_draw(CASES[name], random)[:2] for _ in range(300)]
    is_covered, width_ratios = map(np.array, zip(*draws, strict=True))
    assert is_covered.mean(axis=0).min() >= 0.9
    assert width_ratios.max() <= 1.3


@pytest.mark.slow
def test_fit_each_covers_the_truth_under_proportional_noise():
    noise = np.random.default_rng(0).normal(1, 0.1, (1000, TIMES.size))
    fits = gajax.fit_each("y = a*exp(-r*t) + c", {"t": TIMES, "y": intervals.DECAY * noise})
    lower, upper = fits.intervals()["a"]
    assert np.mean((lower <= 5) & (upper >= 5)) >= 0.9


SAMPLE_TIMES = np.array([0, 0.25, 0.5, 1, 1.5, 2, 3, 4, 6, 8, 12, 16, 24, 36, 48])
BATEMAN = np.exp(-0.1 * SAMPLE_TIMES) - np.exp(-1.3 * SAMPLE_TIMES)


@pytest.mark.allows_fit_warnings
@pytest.mark.slow
def test_equivalent_solutions_have_separate_finite_errors():
    model = "dG/dt = -ka*G; dA/dt = ka*G - CL/V*A; G(0) = 100; A(0) = 0; C = A/V"
    measured = 2.7 * BATEMAN + np.random.default_rng(0).normal(0, 0.04, BATEMAN.size)
    fit = gajax.fit(model, {"t": SAMPLE_TIMES, "C": measured})
    (alternative,) = fit.alternatives
    assert alternative.kind == "swap"

    def predict(t, ka, clearance, volume):
        rate = clearance / volume
        return 100 / volume * ka / (ka - rate) * (np.exp(-rate * t) - np.exp(-ka * t))

    modes = (fit.params, fit.stderr), (fit.params | alternative.changes, alternative.stderr)
    for params, errors in modes:
        start = [params[name] for name in ("ka", "CL", "V")]
        covariance = optimize.curve_fit(predict, SAMPLE_TIMES, measured, start)[1]
        expected = np.sqrt(covariance.diagonal())[[0, 2]]
        assert [errors["ka"], errors["V"]] == pytest.approx(expected, rel=0.05)


@pytest.mark.slow
def test_censored_sample_at_zero_prediction_does_not_change_fit():
    model = "C ~ lognormal(log(A*(exp(-ke*t) - exp(-ka*t))), s)"
    values = 3 * BATEMAN * np.random.default_rng(0).lognormal(0, 0.1, BATEMAN.size)
    cells = np.where(values < 0.05, "<0.05", values.astype(str))
    bounds = {"A": (0, None)}
    expected, actual = (
        gajax.fit(model, {"t": SAMPLE_TIMES[rows], "C": cells[rows]}, bounds=bounds, seeds=2)
        for rows in (slice(1, None), slice(None))
    )
    assert actual.params == pytest.approx(expected.params, rel=1e-4)
    assert actual.stderr == pytest.approx(expected.stderr, rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_named_peaks_are_sorted_without_a_warning(seed):
    x = np.linspace(0, 10, 80)
    y = 3 * np.exp(-((x - 7) ** 2)) + 2 * np.exp(-((x - 3) ** 2) / 0.5)
    data = {"x": x, "y": y + np.random.default_rng(0).normal(0, 0.02, x.size)}
    terms = [f"a{i}*exp(-(x - m{i})^2/w{i})" for i in range(2)]
    inline = gajax.fit(f"y = {' + '.join(terms)}", data, seed=seed)
    named_fit = gajax.fit(f"p0 = {terms[0]}; p1 = {terms[1]}; y = p0 + p1", data, seed=seed)
    assert named_fit.params == pytest.approx(inline.params, rel=1e-5)
    assert named_fit.warnings == inline.warnings == []


@pytest.mark.allows_fit_warnings
@pytest.mark.slow
@pytest.mark.parametrize(
    "method",
    [gajax.Hybrid(seconds=0.3), gajax.Hybrid(evaluations=4000), gajax.Hybrid(target=0)],
    ids=str,
)
def test_a_budget_does_not_change_the_estimator(method):
    t = np.linspace(0, 10, 60)
    y = (100 * np.exp(-2 * t) + np.exp(-0.3 * t)) * np.random.default_rng(0).normal(1, 0.05, 60)
    model, data = "y = a*exp(-r*t) + b*exp(-q*t)", {"t": t, "y": y}
    expected, actual = gajax.fit(model, data), gajax.fit(model, data, method=method)
    assert "relative" in expected.description.loss
    assert actual.params == pytest.approx(expected.params, rel=1e-3)
