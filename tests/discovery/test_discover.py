"""`discover` on data from known equations, which NumPy and SciPy simulate."""

import json

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy.integrate import solve_ivp
from scipy.signal import lfilter

import gajax
from gajax.cli import main

NARX = "y[k] = terms(y[k-1], y[k-2], u[k-1], u[k-2], degree=3)"
CURVE = "y = terms(x, z, degree=3)"


def get_best_terms(discovery):
    return set(discovery.candidates[0].terms)


def create_narx_data(seed, process_noise=0.0, noise=0.05):
    random = np.random.default_rng(seed)
    u, y = random.uniform(-1, 1, 400), np.zeros(400)
    for k in range(2, 400):
        y[k] = 0.7 * y[k - 1] - 0.4 * y[k - 2] * u[k - 1] ** 2 + 0.5 * u[k - 2]
        y[k] += process_noise * random.normal()
    return {"u": u, "y": y + noise * random.normal(size=400)}


def create_curve_data(seed, noise=0.05):
    random = np.random.default_rng(seed)
    x, z = random.uniform(-1, 1, (2, 200))
    return {"x": x, "z": z, "y": 2 - x * z + 0.5 * z**3 + noise * random.normal(size=200)}


def simulate_trajectory(rates, start, names, end=10, rows=150, noise=0.02, seed=0):
    t = np.linspace(0, end, rows)
    states = solve_ivp(lambda t, x: rates(*x), (0, end), start, t_eval=t, rtol=1e-10, atol=1e-12).y
    states += noise * np.random.default_rng(seed).normal(size=states.shape)
    return dict(zip(names, states, strict=False), t=t)


@pytest.fixture(scope="module")
def discovery():
    return gajax.discover(NARX, create_narx_data(0))


@pytest.fixture(scope="module")
def runs():
    def van_der_pol(x, v):
        return v, 0.8 * (1 - x**2) * v - x

    return [
        simulate_trajectory(van_der_pol, start, "xv", seed=i)
        for i, start in enumerate([[2, 0], [0.1, 3]])
    ]


@pytest.fixture(scope="module")
def oscillator(runs):
    return gajax.discover("dx/dt = terms(x, v, degree=3); dv/dt = terms(x, v, degree=3)", runs)


@pytest.mark.slow
def test_output_noise_biases_neither_terms_nor_coefficients(discovery):
    assert discovery.candidates[0].terms == ("y[k-1]", "u[k-2]", "y[k-2]*u[k-1]^2")
    np.testing.assert_allclose(list(discovery.best.params.values()), [0.7, 0.5, -0.4], atol=0.02)
    assert all(discovery.probabilities[term] > 0.99 for term in get_best_terms(discovery))
    assert not discovery.rivals


def test_each_term_count_is_ranked_once_with_reproducible_fit(discovery):
    assert isinstance(discovery, gajax.Ranking)
    assert sorted(len(candidate.terms) for candidate in discovery) == list(range(len(discovery)))
    assert [candidate.score for candidate in discovery] == sorted(
        candidate.score for candidate in discovery
    )
    assert list(discovery.to_frame().index) == [candidate.name for candidate in discovery]
    assert discovery[discovery.candidates[0].name] is discovery[0] is discovery.best
    assert discovery.best.loss == pytest.approx(discovery.candidates[0].loss, rel=0.03)
    refit = gajax.fit(discovery.best.equation(), create_narx_data(0), loss="mse")
    assert refit.loss == pytest.approx(discovery.best.loss)


def test_repr_and_plot_show_terms_and_selection_caveat(discovery):
    assert "y[k-2]*u[k-1]^2" in repr(discovery)
    assert "do not allow for the choice" in repr(discovery)
    losses, bars = discovery.plot(Figure()).axes
    assert len(losses.lines[0].get_xdata()) == len(discovery)
    assert [label.get_text() for label in bars.get_yticklabels()] == list(discovery.probabilities)


def test_cli_prints_selected_terms_and_saves_best_fit(discovery, tmp_path, capsys):
    pd.DataFrame(create_narx_data(0)).to_csv(data := tmp_path / "run.csv", index=False)
    assert main(["discover", NARX, str(data), "--json", "--out", f"{tmp_path}/best.gajax"]) == 0
    output = json.loads(capsys.readouterr().out)
    assert tuple(output["sizes"][0]["terms"]) == discovery.candidates[0].terms
    assert gajax.load(tmp_path / "best.gajax").equation() == output["equation"]


def test_pure_noise_selects_no_terms():
    data = create_narx_data(1) | {"y": np.random.default_rng(2).normal(size=400)}
    assert gajax.discover(NARX, data).best.equation() == "y[k] = 0"


def test_process_noise_and_exact_data_give_same_terms(discovery):
    assert get_best_terms(
        gajax.discover(NARX, create_narx_data(3, process_noise=0.05, noise=0))
    ) == get_best_terms(discovery)
    assert get_best_terms(gajax.discover(NARX, create_narx_data(3, noise=0))) == get_best_terms(
        discovery
    )


def test_noisy_initial_value_adds_no_term():
    u = create_narx_data(0)["u"]
    y = lfilter([0, 0.1], [1, -0.99], u) + 0.02 * np.random.default_rng(1).normal(size=400)
    y[1] += 0.06
    assert get_best_terms(gajax.discover(NARX, {"u": u, "y": y})) == {"y[k-1]", "u[k-1]"}


def test_ode_is_recovered_from_two_experiments(oscillator):
    assert get_best_terms(oscillator) == {"dx/dt: v", "dv/dt: x", "dv/dt: v", "dv/dt: x^2*v"}
    values = [oscillator.best.params[f"c{i}"] for i in (1, 2, 3, 4)]
    np.testing.assert_allclose(values, [1, -1, 0.8, -0.8], atol=0.02)


def test_fitted_initial_values_apply_only_to_training_experiments(oscillator, runs, tmp_path):
    oscillator.best.save(tmp_path / "best.gajax")
    best_fit = gajax.load(tmp_path / "best.gajax")
    assert best_fit.equation().count("=") == 2
    shifted_initial_value = runs[0]["x"][0] + best_fit.params["x(0) shift[0]"]
    assert (
        best_fit.simulate(runs)["x"][0] == pytest.approx(shifted_initial_value) != runs[0]["x"][0]
    )
    assert best_fit.simulate(runs[1])["x"][0] == runs[1]["x"][0]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"threshold": 0.1}, TypeError, "no option 'threshold'"),
        ({"bounds": (-1, 1)}, ValueError, "requires bounds as a dict"),
        ({"bounds": {"a": (0, 1)}}, ValueError, "'a', which is not a parameter"),
        ({"initial": "fitted"}, ValueError, "only to a differential equation"),
    ],
)
def test_invalid_options_raise(options, error, message):
    with pytest.raises(error, match=message):
        gajax.discover(CURVE, create_curve_data(0), **options)


def test_unknown_column_in_terms_raises():
    with pytest.raises(ValueError, match=r"'w' in terms.* is not a column"):
        gajax.discover("y = terms(x, w, degree=2)", create_curve_data(0))


@pytest.mark.slow
def test_holdout_loss_selects_term_count():
    discovery = gajax.discover(CURVE, create_curve_data(0), holdout=0.3)
    assert (discovery.criterion, get_best_terms(discovery)) == ("holdout_loss", {"1", "x*z", "z^3"})
    assert discovery.best.holdout_loss == pytest.approx(
        discovery.candidates[0].holdout_loss, rel=1e-3
    )
    data = create_curve_data(0)
    data["y"][:140] += data["x"][:140]  # A term that only the training rows have.
    assert "x" not in get_best_terms(gajax.discover(CURVE, data, holdout=0.3))


@pytest.mark.slow
def test_collinear_terms_are_reported_as_alternatives():
    x = np.random.default_rng(0).uniform(-1, 1, 200)
    discovery = gajax.discover(CURVE, {"x": x, "z": 2 * x, "y": x + create_curve_data(0)["z"] / 10})
    assert {discovery.candidates[0].terms, discovery.rivals[0].terms} == {("x",), ("z",)}
    assert discovery.probabilities["x"] == pytest.approx(0.5, abs=0.1)
    assert discovery.rivals[0].fit.loss == pytest.approx(discovery.best.loss)


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["cauchy", "mae"])
def test_robust_loss_recovers_terms_despite_outliers(loss):
    data = create_curve_data(1)
    data["y"][::10] += 30
    assert get_best_terms(gajax.discover(CURVE, data, loss=loss)) == {"1", "x*z", "z^3"}


@pytest.mark.slow
def test_fixed_term_needs_no_guess_and_unused_line_is_dropped():
    t = np.linspace(0, 10, 200)
    y = 2 * np.sin(7.3 * t) + 0.05 * t**2 + 0.1 * np.random.default_rng(0).normal(size=200)
    model = "h = exp(-r*t); y = a*sin(w*t) + terms(t, degree=3) + terms(h)"
    discovery = gajax.discover(model, {"t": t, "y": y}, bounds={"r": (0.5, 2)})
    assert discovery.candidates[0].name == "y = a*sin(w*t) + c1*t^2"
    assert abs(discovery.best.params["w"]) == pytest.approx(7.3, abs=0.01)


@pytest.mark.slow
def test_second_order_ode_with_hidden_state_is_recovered():
    data = simulate_trajectory(lambda x, v: (v, -0.3 * v - 2 * x**3), [1.5, 0], "x")
    discovery = gajax.discover("x'' = terms(x, x', degree=3)", data)
    assert get_best_terms(discovery) == {"x'", "x^3"}


@pytest.mark.allows_fit_warnings
@pytest.mark.exhaustive
@pytest.mark.slow
def test_chaotic_system_is_scored_in_segments():
    def lorenz(x, y, z):
        return 10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z

    data = simulate_trajectory(lorenz, [-8, 7, 27], "xyz", end=30, rows=1000, noise=0.3)
    discovery = gajax.discover("; ".join(f"{s}' = terms(x, y, z, degree=2)" for s in "xyz"), data)
    assert get_best_terms(discovery) == {
        "x': x",
        "x': y",
        "y': x",
        "y': y",
        "y': x*z",
        "z': z",
        "z': x*y",
    }
    assert discovery.best.params["c3"] == pytest.approx(28, rel=0.02)
    assert "pieces" in discovery.warnings[0]


@pytest.mark.slow
def test_poisson_likelihood_selects_terms_for_counts():
    data = create_curve_data(0)
    data["y"] = np.random.default_rng(1).poisson(np.exp(2 - data["x"] * data["z"]))
    discovery = gajax.discover("y ~ poisson(exp(terms(x, z, degree=3)))", data)
    assert get_best_terms(discovery) == {"1", "x*z"}
