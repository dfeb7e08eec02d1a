"""Each distribution compared with SciPy's density, maximized and differentiated numerically."""

import math

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import optimize, special, stats

import gajax

T = np.linspace(0, 5, 60)
DECAY = lambda a, r: a * np.exp(-r * T)


def maximize_likelihood(log_density, start):
    """Return the maximizer, its errors from the observed information, and the log-likelihood."""
    compute_loss = lambda p: -np.sum(log_density(*p))
    options = {"xatol": 1e-9, "fatol": 1e-12, "maxiter": 5000, "maxfev": 5000}
    optimum = optimize.minimize(compute_loss, start, method="Nelder-Mead", options=options).x
    perturbations = np.diag(1e-4 * np.abs(optimum))
    hessian = [
        [
            compute_loss(optimum + a + b)
            - compute_loss(optimum + a - b)
            - compute_loss(optimum - a + b)
            + compute_loss(optimum - a - b)
            for b in perturbations
        ]
        for a in perturbations
    ] / (4 * np.outer(perturbations.diagonal(), perturbations.diagonal()))
    return optimum, np.sqrt(np.linalg.inv(hessian).diagonal()), -compute_loss(optimum)


def assert_matches_reference(fit, log_density, start, rel=0.08):
    optimum, errors, log_likelihood = maximize_likelihood(log_density, list(start.values()))
    assert [fit.params[name] for name in start] == pytest.approx(optimum, rel=2e-4)
    assert [fit.stderr[name] for name in start] == pytest.approx(errors, rel=rel)
    assert fit.warnings == []
    return log_likelihood


def generate_cases():
    random = np.random.default_rng(1)
    mean, sigma = DECAY(8, 0.6), 0.05 + 0.1 * T
    normal_logpdf = stats.norm.logpdf
    yield (
        "normal(a*exp(-r*t), sd)",
        random.normal(mean, sigma),
        {},
        lambda y, m: normal_logpdf(y, m, sigma),
    )
    yield "normal(a*exp(-r*t), s)", random.normal(mean, 0.2), {"s": 0.2}, normal_logpdf
    yield (
        "normal(m, s0 + s1*m); m = a*exp(-r*t)",
        random.normal(mean, 0.1 + 0.1 * mean),
        {"s0": 0.1, "s1": 0.1},
        lambda y, m, s0, s1: normal_logpdf(y, m, s0 + s1 * m),
    )
    yield (
        "lognormal(log(a*exp(-r*t)), s)",
        mean * random.lognormal(0, 0.2, 60),
        {"s": 0.2},
        lambda y, m, s: stats.lognorm.logpdf(y, s, scale=m),
    )
    yield "poisson(a*exp(-r*t))", random.poisson(mean), {}, stats.poisson.logpmf
    yield (
        "student_t(nu, a*exp(-r*t), s)",
        mean + 0.1 * random.standard_t(2, 60),
        {"nu": 2.0, "s": 0.1},
        lambda y, m, nu, s: stats.t.logpdf(y, nu, m, s),
    )


@pytest.mark.allows_fit_warnings
@pytest.mark.exhaustive(cases=slice(0, None, 2))
@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "y", "extra", "density"),
    list(generate_cases()),
    ids=lambda v: v if isinstance(v, str) else "",
)
def test_optimum_and_errors_match_scipy(line, y, extra, density):
    fit = gajax.fit(f"y ~ {line}", {"t": T, "y": y, "sd": 0.05 + 0.1 * T})
    start = {"a": 8.0, "r": 0.6} | extra
    rel = 0.2 if "s1" in extra else 0.08  # Expected against observed information.
    log_likelihood = assert_matches_reference(
        fit, lambda a, r, *noise_values: density(y, DECAY(a, r), *noise_values), start, rel
    )
    assert fit.log_likelihood == pytest.approx(log_likelihood, abs=1e-6)
    assert fit.loss == pytest.approx(-log_likelihood / 60, abs=1e-7)
    assert fit.scores["aic"].iloc[0] == pytest.approx(2 * len(start) - 2 * log_likelihood, abs=1e-5)


@pytest.mark.allows_fit_warnings
@pytest.mark.exhaustive(cases=slice(1))
@pytest.mark.slow
@pytest.mark.parametrize("link", ["", "log"])
def test_laplace_noise_and_prior_match_scipy(link):
    noise = np.random.default_rng(3).laplace(0, 0.2, 60)
    y = DECAY(8, 0.6) * np.exp(noise) if link else DECAY(8, 0.6) + noise
    text = f"y ~ {link}laplace({link}(a*exp(-r*t)), b); r ~ laplace(0.6, 0.005)"
    fit = gajax.fit(text, {"t": T, "y": y})

    def compute_log_density(a, r, b):
        if link:
            return stats.loglaplace.logpdf(y, 1 / b, scale=DECAY(a, r)).sum()
        return stats.laplace.logpdf(y, DECAY(a, r), b).sum()

    compute_loss = lambda p: -compute_log_density(*p) - stats.laplace.logpdf(p[1], 0.6, 0.005)
    optimum = optimize.differential_evolution(
        compute_loss, [(6, 10), (0.5, 0.7), (0.1, 0.4)], tol=1e-7, seed=0
    )
    assert 60 * fit.loss == pytest.approx(optimum.fun, abs=1e-4)
    a, r, b = (fit.params[name] for name in "arb")
    assert fit.log_likelihood == pytest.approx(compute_log_density(a, r, b))
    jacobian = np.array([np.ones(60) / a, -T]) * (1 if link else DECAY(a, r))
    information = jacobian @ jacobian.T / b**2 + np.diag([0, 0.005**-2])
    errors = np.sqrt(np.linalg.inv(information).diagonal())
    assert [fit.stderr["a"], fit.stderr["r"]] == pytest.approx(errors, rel=0.15)


@pytest.mark.slow
def test_binomial_dose_response_matches_scipy():
    x, death_counts = np.arange(8.0), np.array([0, 1, 1, 4, 6, 8, 10, 10])
    fit = gajax.fit(
        "dead ~ binomial(n, sigmoid(b*(x - m)))", {"x": x, "dead": death_counts, "n": [10] * 8}
    )
    density = lambda b, m: stats.binom.logpmf(death_counts, 10, special.expit(b * (x - m)))
    assert fit.log_likelihood == pytest.approx(
        assert_matches_reference(fit, density, {"b": 1, "m": 3.5}, 0.005)
    )
    band = fit.simulate({"x": [-9, 3.5, 20], "n": [10] * 3}, interval="confidence")
    assert ((band["dead_lower"] >= 0) & (band["dead_upper"] <= 10)).all()
    lower, upper = fit.profile("b").interval
    for endpoint in (lower, upper):
        profile_loss = optimize.minimize_scalar(
            lambda m, b=endpoint: -density(b, m).sum(), (3, 4)
        ).fun
        assert 2 * (profile_loss + fit.log_likelihood) == pytest.approx(3.84, rel=0.03)
    assert fit.bootstrap(100).stderr["m"] == pytest.approx(fit.stderr["m"], rel=0.3)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["y = a*exp(-r*t)", "y ~ normal(a*exp(-r*t), `y.sigma`)"])
def test_censored_likelihood_matches_scipy_and_round_trips(model, tmp_path):
    y = np.random.default_rng(2).normal(DECAY(8, 0.8), 0.4)
    cells = ["<1" if value < 1 else repr(float(value)) for value in y]
    fit = gajax.fit(model, {"t": T, "y": cells})

    def compute_log_density(a, r, s):
        return np.where(
            y < 1, stats.norm.logcdf(1, DECAY(a, r), s), stats.norm.logpdf(y, DECAY(a, r), s)
        )

    assert_matches_reference(fit, compute_log_density, {"a": 8, "r": 0.8, "y.sigma": 0.4}, 0.06)
    fit.save(tmp_path / "a")
    loaded_fit = gajax.load(tmp_path / "a")
    assert (str(loaded_fit), loaded_fit.log_likelihood) == (str(fit), fit.log_likelihood)
    assert loaded_fit.plot(Figure()).axes
    assert gajax.replay(tmp_path / "a")


@pytest.mark.allows_fit_warnings
def test_known_noise_std_sets_errors_and_chi_squared():
    y = 5 + 0.01 * np.sin(np.arange(10))
    fit = gajax.fit("y ~ normal(m, 1)", {"y": y})
    assert fit.stderr["m"] == pytest.approx(10**-0.5)
    assert fit.intervals()["m"][1] - y.mean() == pytest.approx(1.96 * 10**-0.5, rel=1e-4)
    assert fit.chi_squared == pytest.approx(10 * y.var())
    assert "χ²" in str(fit)
    assert fit.warnings == []
    (warning,) = gajax.fit("y ~ normal(m, 1)", {"y": 1000 * y}).warnings
    assert "scatter" in warning


@pytest.mark.slow
def test_prior_adds_its_log_density_once():
    y = np.random.default_rng(3).normal(DECAY(8, 0.6), 1)
    model = "y ~ normal(a*exp(-r*t), 1); r ~ lognormal(log(0.3), 0.1); a ~ normal(7, 0.5)"

    def compute_log_density(a, r):
        priors = stats.lognorm.logpdf(r, 0.1, scale=0.3) + stats.norm.logpdf(a, 7, 0.5)
        return stats.norm.logpdf(y, DECAY(a, r)).sum() + priors

    fit = gajax.fit(model, {"t": T, "y": y})
    assert_matches_reference(fit, compute_log_density, {"a": 7, "r": 0.5}, 0.12)
    split_fit = gajax.fit(
        model, [{"t": T[rows], "y": y[rows]} for rows in (slice(30), slice(30, None))]
    )
    assert split_fit.params == pytest.approx(fit.params, rel=1e-5)
    assert split_fit.stderr == pytest.approx(fit.stderr, rel=1e-4)


@pytest.mark.slow
def test_lognormal_ode_matches_log_linear_regression():
    y = DECAY(8, 0.6) * np.random.default_rng(4).lognormal(0, 0.1, 60)
    fit = gajax.fit("dC/dt = -r*C; C(0) = a; y ~ lognormal(log(C), s)", {"t": T, "y": y})
    gradient, intercept = np.polyfit(T, np.log(y), 1)
    assert (fit.params["r"], fit.params["a"]) == pytest.approx(
        (-gradient, math.exp(intercept)), rel=1e-4
    )
    assert fit.stderr["r"] == pytest.approx(stats.linregress(T, np.log(y)).stderr, rel=1e-3)
    simulation = fit.simulate({"t": T}, hidden=True)
    assert simulation["C"].tolist() == pytest.approx(simulation["y"].tolist())


@pytest.mark.parametrize("loss", ["mse", "cauchy"])
@pytest.mark.slow
def test_rank_and_fit_report_same_aic(loss):
    data = {"t": T, "y": np.random.default_rng(5).normal(DECAY(8, 0.6), 0.2)}
    (ranked_model,) = gajax.rank(["y = a*exp(-r*t)"], data, loss=loss)
    assert (
        ranked_model.aic
        == ranked_model.fit.scores["aic"].iloc[0]
        == 6 - 2 * ranked_model.fit.log_likelihood
    )
    if loss == "mse":
        explicit_fit = gajax.fit("y ~ normal(a*exp(-r*t), s)", data)
        assert explicit_fit.scores["aic"].iloc[0] == pytest.approx(ranked_model.aic)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("y ~ poisson(a*x)", {}, "2.5 in row 1.*integer count"),
        ("z ~ lognormal(a*x, s)", {}, "above zero"),
        ("y ~ normal(a*x, z)", {}, "'z' is 0.*standard deviation"),
        ("x ~ binomial(z, sigmoid(a))", {}, "number of trials"),
        ("x ~ binomial(n, 0.5)", {}, "trials.*column or a number"),
        ("Y ~ normal(a*x, s)", {}, "not one of the columns"),
        ("y = a*x; a ~ normal(0, 1)", {}, r"Add a line such as y ~ normal\(y, sigma\)"),
        ("y ~ normal(a*x, s); z = b*x", {}, "'z' requires a distribution"),
        ("y ~ normal(a*x, s)", {"loss": "mae"}, "Remove loss="),
        ("w = a*x", {"loss": "mae"}, "only a limit"),
        ("y[k] = a*y[k-1] + s*e[k]", {}, "with no factor"),
        ("y[k] = a*y[k-1] + e[k]; z[k] = b*y[k]", {}, r"e_y\[k\] and e_z\[k\]"),
    ],
)
def test_invalid_distribution_raises(model, options, message):
    data = {"x": [1, 2, 3], "y": [1, 2.5, 3], "z": [0, 1, 2], "w": ["<1", 2, 3]}
    with pytest.raises(ValueError, match=message):
        gajax.fit(model, data, **options)


@pytest.mark.slow
def test_sparse_counts_with_near_zero_background_do_not_warn():
    random = np.random.default_rng(3)
    for _ in range(10):
        fit = gajax.fit(
            "y ~ poisson(a*exp(-r*t) + b)", {"t": T, "y": random.poisson(DECAY(6, 1.4))}
        )
        assert (fit.warnings, fit.params["r"]) == ([], pytest.approx(1.4, abs=4 * fit.stderr["r"]))


@pytest.mark.slow
def test_known_noise_std_is_required_only_for_measurements_and_prediction_bands():
    fit = gajax.fit("y ~ normal(a*x, sd)", {"x": [1, 2, 3], "y": [2, None, 6], "sd": [1, None, 1]})
    band = fit.simulate({"x": [1]}, interval="confidence")
    assert band["y_upper"][0] == pytest.approx(2 + 1.96 / 10**0.5, rel=1e-4)
    assert fit.function()({"x": np.ones(1)})["y"] == pytest.approx(2)
    with pytest.raises(ValueError, match="requires the column 'sd'"):
        fit.simulate({"x": [1]}, interval="prediction")
