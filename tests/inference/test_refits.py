import numpy as np
import pytest
from scipy import optimize, stats

import gajax
from experiments import systems
from experiments.benchmarks import trust

X = np.linspace(0, 6, 100)
NOISE = np.random.default_rng(0).normal(size=X.size)


def test_asymmetric_profile_matches_root_finding():
    y = 2 * np.exp(-X) + 0.5 + 0.6 * NOISE
    fit = gajax.fit(trust.CURVE, {"x": X, "y": y}, seeds=1)

    def compute_excess(rate):
        squares = np.linalg.lstsq(np.c_[np.exp(-rate * X), X**0], y)[1][0]
        return squares / (100 * fit.loss) - 1 - stats.f.ppf(0.95, 1, 97) / 97

    estimate, profile = fit.params["r"], fit.profile("r")
    expected = (
        optimize.brentq(compute_excess, 0.01, estimate),
        optimize.brentq(compute_excess, estimate, 50),
    )
    assert profile.interval == pytest.approx(expected, rel=0.02)
    assert (np.diff(profile.values) > 0).all()
    assert profile.losses.min() == pytest.approx(fit.loss)


@pytest.mark.allows_fit_warnings
@pytest.mark.slow
def test_flat_profile_interval_is_limited_by_bounds():
    fit = gajax.fit("y = a*b*x", {"x": X, "y": 3 * X + 0.01 * NOISE}, bounds=(1, 6))
    assert fit.profile("a").interval == pytest.approx((1, 3), rel=0.01)
    assert fit.bootstrap(10).stderr == {"a": np.inf, "b": np.inf}


@pytest.mark.parametrize(
    "title",
    [
        "(4.1), AR(1) noise of 0.8",
        "(4.1), 8 runs that differ by 3%",
        "decay ODE, noise 2% of the start",
    ],
)
@pytest.mark.slow
def test_bootstrap_matches_sandwich_estimator(title):
    model, data, options, _ = trust.CASES[title](np.random.default_rng(0))
    fit = gajax.fit(model, data, seeds=1, **options)
    bootstrap = fit.bootstrap(200)
    assert bootstrap.stderr == pytest.approx(fit.stderr, rel=0.3)
    assert all(
        lower_bound < fit.params[key] < upper_bound
        for key, (lower_bound, upper_bound) in bootstrap.intervals().items()
    )
    np.testing.assert_array_equal(bootstrap.samples, fit.bootstrap(200).samples)
    assert (bootstrap.samples[:50] != fit.bootstrap(50, seed=1).samples).all()


@pytest.mark.slow
def test_bootstrap_matches_stderr_for_one_step_and_absolute_loss():
    rng = np.random.default_rng(0)
    u, y = rng.normal(size=200), np.zeros(200)
    for k in range(2, 200):
        y[k] = -0.3 * y[k - 1] + 0.4 * y[k - 2] + u[k - 1] + 0.1 * rng.normal()
    one_step = gajax.fit(systems.LINEAR, {"u": u, "y": y}, prediction="one_step", seeds=1)
    absolute = gajax.fit("y = a*x + b", {"x": X, "y": X + NOISE}, loss="mae", seeds=1)
    for fit in (one_step, absolute):
        assert fit.bootstrap().stderr == pytest.approx(fit.stderr, rel=0.35)


def test_invalid_profile_and_bootstrap_arguments_raise():
    fit = gajax.fit("y = a*x", {"x": X, "y": X + NOISE})
    with pytest.raises(ValueError, match="'b' is not a free parameter"):
        fit.profile("b")
    with pytest.raises(ValueError, match="samples must be an integer"):
        fit.bootstrap(1)
    with pytest.raises(ValueError, match=r"no bootstrap.*every parameter is fixed"):
        gajax.fit("y = a*x", {"x": X, "y": X}, bounds=1).bootstrap()
