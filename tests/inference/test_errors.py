import numpy as np
import pytest
from scipy import linalg, optimize, stats

import gajax
from experiments import nist
from experiments.benchmarks import trust
from gajax.inference import linear_algebra
from gajax.inference.noise import NoiseModel

LINE = "y = a*x + b"
X = np.linspace(0, 6, 100)


def fit_line(noise, **options):
    return gajax.fit(LINE, {"x": X, "y": 2 * X + 1 + noise}, seeds=1, **options)


@pytest.mark.allows_fit_warnings
@pytest.mark.slow
@pytest.mark.parametrize("name", ["Bennett5", "Lanczos3"])
def test_classical_errors_match_nist(shared_data, name):
    problem = nist.load_problem(shared_data / "nist", name)
    fit = gajax.fit(
        problem.equation, problem.data, bounds=trust.create_certified_bounds(problem), seeds=1
    )
    assert fit.uncertainty("classical").stderr == pytest.approx(problem.deviations, rel=0.01)
    assert np.isfinite(list(fit.stderr.values())).all()


@pytest.mark.slow
def test_weighted_errors_with_missing_values_match_scipy():
    rng = np.random.default_rng(0)
    sigma = rng.uniform(0.01, 0.1, X.size)
    y = 2 * np.exp(-X) + 0.5 + sigma * rng.normal(size=X.size)
    y[[3, 40, 41]] = np.nan
    fit = gajax.fit(trust.CURVE, {"x": X, "y": y}, weights=sigma**-2, seeds=1)
    is_measured = ~np.isnan(y)
    values, covariance = optimize.curve_fit(
        lambda x, a, r, c: a * np.exp(-r * x) + c,
        X[is_measured],
        y[is_measured],
        [2, 1, 0.5],
        sigma[is_measured],
    )
    errors = np.sqrt(covariance.diagonal())
    np.testing.assert_allclose(list(fit.stderr.values()), errors, rtol=1e-4)
    np.testing.assert_allclose(fit.correlation, covariance / np.outer(errors, errors), atol=1e-4)
    expected = stats.t.interval(0.9, is_measured.sum() - 3, values[1], errors[1])
    assert fit.intervals(0.9)["r"] == pytest.approx(expected, rel=1e-5)


def test_whitening_undoes_a_toeplitz_covariance_within_each_experiment():
    first_correlation, second_correlation = 0.6, -0.3
    correlations = [1, first_correlation]
    for _ in range(4):  # The Yule-Walker recursion.
        correlations.append(
            first_correlation * (1 - second_correlation) * correlations[-1]
            + second_correlation * correlations[-2]
        )
    noise_std = np.arange(1.0, 11)
    blocks = linalg.block_diag(linalg.toeplitz(correlations), linalg.toeplitz(correlations[:4]))
    noise = NoiseModel(noise_std, np.r_[0:6, 0:4], (first_correlation, second_correlation))
    covariance_root = noise.unwhiten(np.eye(10))
    np.testing.assert_allclose(
        covariance_root @ covariance_root.T, blocks * np.outer(noise_std, noise_std), atol=1e-12
    )
    np.testing.assert_allclose(noise.whiten(covariance_root), np.eye(10), atol=1e-12)
    np.testing.assert_allclose(
        noise.to_innovation_influence(np.eye(10)), covariance_root.T, atol=1e-12
    )


@pytest.mark.parametrize("rows", [30, 9000])
def test_tall_matrix_decompositions_match_lapack(rows):
    rng = np.random.default_rng(0)
    matrix, target = rng.normal(size=(rows, 3)), rng.normal(size=rows)
    left_vectors, singular_values, right_vectors = linear_algebra.compute_svd(matrix)
    np.testing.assert_allclose(singular_values, linalg.svdvals(matrix))
    np.testing.assert_allclose(left_vectors * singular_values @ right_vectors, matrix, atol=1e-12)
    residuals, rank = linear_algebra.project_out(np.hstack([matrix, 3 * matrix[:, :1]]), target)
    np.testing.assert_allclose(
        residuals, target - matrix @ linalg.lstsq(matrix, target)[0], atol=1e-10
    )
    assert rank == 3


@pytest.mark.allows_fit_warnings
@pytest.mark.exhaustive(cases=slice(0, None, 3))
@pytest.mark.slow
@pytest.mark.parametrize(
    ("title", "draws"),
    [
        ("(4.1), white noise", 100),
        ("(4.1), AR(1) noise of 0.8", 100),
        ("(4.1), 8 runs that differ by 3%", 60),
        ("curve, 100 samples, AR(1) of 0.8", 100),
        ("decay ODE, noise 2% of the start", 100),
        ("decay ODE, noise 2% of each value", 100),
    ],
)
def test_intervals_cover_truth_and_valid_fits_rarely_warn(title, draws):
    coverage, classical, warning_rate = trust.measure_coverage(trust.CASES[title], draws, seeds=1)
    assert 0.9 <= coverage.mean() <= 0.99
    assert warning_rate <= 0.05
    assert "white" in title or classical.min() < 0.85


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["huber", "mae"])
def test_robust_errors_match_empirical_std(loss):
    rng = np.random.default_rng(1)
    options = {"loss_scale": 0.15} if loss == "huber" else {}
    fits = [
        fit_line(trust.draw_noise_with_outliers(rng)[:100], loss=loss, **options) for _ in range(80)
    ]
    empirical_std = np.std([fit.params["a"] for fit in fits])
    assert np.mean([fit.stderr["a"] for fit in fits]) == pytest.approx(empirical_std, rel=0.25)


@pytest.mark.slow
def test_noise_shared_by_two_outputs_is_counted_once():
    noise = np.random.default_rng(0).normal(size=X.size)
    data = {"x": X, "y": 2 * X + 1 + noise, "z": 2 * X + 1 + noise}
    duplicated_fit = gajax.fit(f"{LINE}; z = a*x + b", data, seeds=1)
    assert duplicated_fit.stderr == pytest.approx(fit_line(noise).stderr, rel=1e-6)


def test_noise_is_estimated_per_experiment():
    rng = np.random.default_rng(0)
    experiments = [
        {"x": X, "y": 2 * X + noise_std * rng.normal(size=X.size)} for noise_std in (0.1, 0.4)
    ]
    fit = gajax.fit("y = a*x", experiments, bounds=gajax.Param(per_experiment=True), seeds=1)
    expected = {"a[0]": 0.1 / np.linalg.norm(X), "a[1]": 0.4 / np.linalg.norm(X)}
    assert fit.stderr == pytest.approx(expected, rel=0.2)


@pytest.mark.parametrize("unit", [1e-25, 1e25])
def test_errors_scale_with_units(unit):
    noise = trust.draw_ar1_noise(np.random.default_rng(0), X.size, 0.7)
    baseline = fit_line(noise).stderr
    scaled_fit = gajax.fit(LINE, {"x": X * unit, "y": (2 * X + 1 + noise) * unit}, seeds=1)
    assert scaled_fit.stderr == pytest.approx(
        {"a": baseline["a"], "b": baseline["b"] * unit}, rel=1e-6, abs=0
    )
    assert not scaled_fit.warnings


def test_exact_data_gives_tiny_errors_and_no_warning():
    fit = fit_line(0)
    assert max(fit.stderr.values()) < 1e-10
    assert not fit.warnings


def test_large_dataset_errors_match_linregress():
    x = np.linspace(0, 1, 20_000)
    y = 2 * x + np.random.default_rng(0).normal(size=x.size)
    fit, reference = gajax.fit(LINE, {"x": x, "y": y}, seeds=1), stats.linregress(x, y)
    assert fit.stderr == pytest.approx({"a": reference.stderr, "b": reference.intercept_stderr})


def test_invalid_options_raise():
    fit = fit_line(0)
    with pytest.raises(ValueError, match="level must be a number"):
        fit.intervals(95)
    with pytest.raises(ValueError, match="kind must be"):
        fit.uncertainty("sandwich")
