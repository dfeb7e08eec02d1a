"""Transfer functions and higher-order equations, compared with SciPy's simulations."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import signal
from scipy.integrate import solve_ivp

import gajax
from gajax import backend
from gajax.data import load_experiments
from gajax.equations.expression import evaluate_expression
from gajax.equations.syntax import parse_equation
from gajax.objective import FitProblem, Setup

RNG = np.random.default_rng(0)
T = np.arange(120) * 0.1
U, W = np.repeat(RNG.normal(size=(2, 12)), 10, axis=1)


def simulate_response(numerator, denominator, u=U):
    return signal.lsim((numerator, denominator), u, T, interp=False)[1]


def delay_signal(u, rows):
    return np.pad(u, (rows, 0))[: len(u)]


def simulate_model(model, y, u=U, **options):
    problem = FitProblem(
        Setup(model=model, **options), load_experiments({"t": T, "u": u, "w": W, "y": y})
    )
    return problem.predict_experiments(np.zeros(0))[0][:, 0]


CONTINUOUS = {
    "y(s) = 2*(1 - s)/((3*s + 1)*(s + 1))*u(s)": simulate_response([-2, 2], [3, 4, 1]),
    "Y(s)/U(s) = (s^2 + 3)/(2*s^2 + s + 4)": simulate_response([1, 0, 3], [2, 1, 4]),
    "(s + 2)^3*y(s) = s*u(s)": simulate_response([1, 0], [1, 6, 12, 8]),
    "y(s) = exp(-0.7*s)*(s + 3)/(s + 1)*u(s) + 5/s": 5
    + simulate_response([1, 3], [1, 1], delay_signal(U, 7)),
    "G = 4/(s*(s + 1)); miss(s) = u(s) - y(s); y(s) = G*miss(s)": simulate_response([4], [1, 1, 4]),
    "y'' + 3*y' + 2*y = 4*du/dt + u": simulate_response([4, 1], [1, 3, 2]),
    "2*d²y/dt² + dy/dt + 3*y = u; y'(0) = 0": simulate_response([1], [2, 1, 3]),
    "u = y''' + 2*y'' + 2*y' + y; y'(0) = 0; y''(0) = 0": simulate_response([1], [1, 2, 2, 1]),
}


@pytest.mark.parametrize("model", CONTINUOUS)
def test_continuous_forms_match_scipy(model):
    expected = CONTINUOUS[model]
    if "5/s" in model:
        assert_allclose(
            simulate_model(model, expected, initial="rest", steps=2), expected, atol=1e-5
        )
    assert_allclose(simulate_model(model, expected, steps=2), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("model", "numerator"),
    [
        ("y(s) = exp(-0.5*s)*(4*s + 2)/(s^2 + s + 1)*u(s)", [4, 2]),
        ("y(s) = exp(-0.5*s)*(s^2 + 4*s + 2)/(s^2 + s + 1)*(u(s) - 1) + 2", [1, 4, 2]),
    ],
)
def test_a_transfer_function_starts_steady_at_the_first_output(model, numerator):
    expected = 2 * 7 + simulate_response(numerator, [1, 1, 1], delay_signal(U - 7, 5))
    assert_allclose(simulate_model(model, expected, steps=2), expected, atol=1e-4)


def test_two_input_transfer_function_matches_scipy():
    w = W - W[0]
    expected = simulate_response([1], [1, 0]) + simulate_response([2], [1, 1], delay_signal(w, 10))
    model = f"y(s) = u(s)/s + 2*e^(-s)/(s + 1)*(w(s) - {W[0]})"
    assert_allclose(simulate_model(model, expected, steps=2), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("model", "numerator", "denominator"),
    [
        ("y(z) = (1 + 2*z^-1)/(1 - 0.5*z^-1)*u(z)", [1, 2], [1, -0.5]),
        ("y(z) = (z + 3)/((2*z - 1)*(z + 0.4))*u(z)", [0, 1, 3], [2, -0.2, -0.4]),
        ("y(z) = z^-n/(1 - 0.5/z)*u(z)", [0, 0, 0, 1], [1, -0.5]),
        ("2*y[k+2] - y[k+1] + 0.2*y[k] = u[k+1] - u[k]", [0, 1, -1], [2, -1, 0.2]),
    ],
)
def test_discrete_forms_match_scipy(model, numerator, denominator):
    expected = signal.lfilter(numerator, denominator, U)
    assert_allclose(
        simulate_model(model, expected, bounds={"n": 3} if "^-n" in model else None), expected
    )


def test_coupled_accelerations_are_solved_together():
    def compute_rates(_, state):
        _, v, angle, angular_velocity = state
        masses = [[2, np.cos(angle)], [np.cos(angle), 1]]
        linear_acceleration, angular_acceleration = np.linalg.solve(
            masses, [angular_velocity**2 * np.sin(angle), -3 * np.sin(angle)]
        )
        return [v, linear_acceleration, angular_velocity, angular_acceleration]

    expected = solve_ivp(
        compute_rates, T[[0, -1]], [0, 0.1, 1, 0], t_eval=T, rtol=1e-10, atol=1e-12
    ).y[0]
    model = """2*y'' + q''*cos(q) = q'^2*sin(q)
               y''*cos(q) + q'' + 3*sin(q) = 0
               q(0) = 1; q'(0) = 0; dy/dt(0) = 0.1"""
    assert_allclose(simulate_model(model, expected, steps=8), expected, atol=1e-5)


@pytest.mark.parametrize(
    "text",
    [
        "3 + 1/(1/2 + 4*(2j*pi*x)^0.7)",
        "tanh(sqrt(1j*x*900))/sqrt(1j*x) - exp(-2j*x)/(1 + 1j*x)^3",
        "log(1j*x - 2)*conj(x + 1j)^-2 + log10(2 - 1j)",
        "(1 + 1j)^(x*1j) + sin(x*1j + 1)*cos(x - 1j) + tan(x + 1j) + sinh(1j*x)*cosh(x + 1j)",
        "abs(1/(1e-170 + 1e-170j*x))*1j + angle(-1 - 1j*x) + real(1j*x + 2)*imag(3j)",
    ],
)
def test_complex_arithmetic_matches_numpy(text):
    x = np.array([0.01, 0.7, 3.0, 40.0])
    expected = eval(text.replace("^", "**"), vars(np) | {"x": x})
    with backend.pin_jax_config():
        lines = parse_equation(f"Z = {text}", ("x", "Z", "Z.real", "Z.imag"))[0]
        real, imag = (evaluate_expression(line.expression, lambda _: x) for line in lines)
    assert_allclose(np.asarray(real) + 1j * np.asarray(imag), expected, 1e-11)


def add_noise(y):
    return y + 0.01 * np.std(y) * np.random.default_rng(1).normal(size=len(y))


@pytest.mark.allows_fit_warnings
@pytest.mark.exhaustive(cases=slice(1))
@pytest.mark.slow
@pytest.mark.parametrize(
    ("textbook", "long_form", "y"),
    [
        (
            "y(s) = K/(a*s^2 + b*s + 1)*u(s)",
            "dy/dt = v; dv/dt = (K*u - b*v - y)/a; v(0) = 0",
            simulate_response([3], [0.5, 0.4, 1]),
        ),
        (
            "y(z) = (b0 + b1*z^-1)/(1 + a1*z^-1)*u(z)",
            "y[k] = b0*u[k] + b1*u[k-1] - a1*y[k-1]",
            signal.lfilter([1, 2], [1, -0.8], U),
        ),
    ],
    ids=["s", "z"],
)
def test_transfer_function_fit_matches_explicit_form_and_round_trips(textbook, long_form, y):
    data = {"t": T, "u": U, "y": add_noise(y)}
    textbook_fit, explicit_fit = (
        gajax.fit(model, data, seeds=2) for model in (textbook, long_form)
    )
    assert textbook_fit.params == pytest.approx(explicit_fit.params, rel=1e-4)
    assert list(textbook_fit.params) == sorted(textbook_fit.params, key=textbook.index)
    assert gajax.fit(textbook_fit.equation(), data, seeds=1).loss == pytest.approx(
        textbook_fit.loss, rel=1e-3
    )


@pytest.mark.slow
def test_unspecified_initial_derivative_is_fitted_per_experiment():
    runs = [{"t": T, "y": np.exp(-0.2 * T) * np.cos(2 * T + phase)} for phase in (1, -2)]
    fit = gajax.fit("y'' + c*y' + k*y = 0", runs, seeds=2)
    initial_derivatives = [-0.2 * np.cos(phase) - 2 * np.sin(phase) for phase in (1, -2)]
    assert list(fit.params.values()) == pytest.approx([0.4, 4.04, *initial_derivatives], rel=1e-3)
    assert fit.equation(3) == "y'' + 0.4*y' + 4.04*y = 0"
    assert fit.equation(3, experiment=0).endswith("\ny'(0) = -1.79")


@pytest.mark.slow
def test_impedance_is_fitted_saved_and_plotted(tmp_path):
    f = np.logspace(-1, 5, 40)
    data = {"f": f, "Z": 20 + 1 / (1 / 250 + 3e-5 * (2j * np.pi * f) ** 0.85)}
    gajax.fit("s = j*2*pi*f; Z = R0 + 1/(1/R1 + Q*s^n)", data, seeds=2).save(tmp_path / "z.gajax")
    fit = gajax.load(tmp_path / "z.gajax")
    assert fit.params == pytest.approx({"R0": 20, "R1": 250, "Q": 3e-5, "n": 0.85}, rel=1e-6)
    assert_allclose(fit.simulate({"f": f})["Z"], data["Z"], 1e-6)
    curve, points, _ = fit.nyquist().axes[0].lines
    assert_allclose(points.get_ydata(), -data["Z"].imag)
    assert curve.get_xdata()[0] == pytest.approx(data["Z"][0].real)
    assert_allclose(fit.bode().axes[1].lines[1].get_ydata(), np.angle(data["Z"], deg=True))


@pytest.mark.parametrize(
    ("model", "suggestion"),
    [
        ("y = K/(tau*s + 1)*u", "'y(s) = K/(tau*s + 1)*u(s)'"),
        ("y = u/(z - a)", "'y(z) = u(z)/(z - a)'"),
        ("y = (u - m)/s", None),
        ("y = a*exp(-u/s)", None),
        ("y = a*u/(s + u)", None),
    ],
)
def test_transfer_function_without_arguments_warns(model, suggestion):
    warnings = FitProblem(Setup(model=model), load_experiments({"u": U, "y": W})).warnings
    assert [suggestion in warning for warning in warnings] == ([True] if suggestion else [])


def test_function_of_column_s_is_not_parsed_as_transfer_function():
    (line,) = parse_equation("v(s) = Vmax*s/(Km + s)", ("s", "v"))[0]
    assert line[:3] == parse_equation("v = Vmax*s/(Km + s)")[0][0][:3]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("y(s) = (s + 1)*u(s)", "input's derivative"),
        ("y(s) = K*u(s)", "degree in s is 0"),
        ("y(z) = z*u(z)", "future inputs"),
        ("y(s) = exp(d*s)/(s + 1)*u(s)", r"future inputs.*exp\(-d\*s\)"),
        ("y(s) = u(s)/(s^0.5 + 1)", "an integer"),
        ("y(s) = sin(s)*u(s)", "ratio of polynomials"),
        ("y(s) = exp(-s)/s*(u(s) - y(s))", "dead time in the loop"),
        ("y(s) = v(s)/(s + 1)", "'v' is neither a function nor one of the"),
        ("y(s) = u(z)/(s + 1)", "in s or in z"),
        ("g/u(s) = 1/s", "must contain the output"),
        ("y(s) = u(s)/(s + a)^40", "10 factors"),
        ("y''^2 + y = u", "implicit"),
        ("y' + y^2 = u'", "linear in its output"),
        ("y' = u; w = y''", "exceeds the order"),
        ("y'' = u; y' = w", "set twice"),
        ("u*y = 1", "must contain one output"),
        ("dy/dx = u", "variable of integration t"),
        ("y = 1/(1 + 1j*u)", r"complex, but 'y' is not a complex column.*abs\("),
        ("Z = floor(1j*u)", "'floor' does not support complex"),
        (
            "a = 1j*u; "
            + "".join(f"{'a' * (i + 1)} = {'a' * i}/(1 + {'a' * i}); " for i in range(1, 40)),
            "operations",
        ),
    ],
    ids=lambda text: text[:24],
)
def test_unsupported_forms_raise(text, message):
    with pytest.raises(ValueError, match=message):
        parse_equation(text, ("t", "u", "w", "y", "Z", "Z.real", "Z.imag"))
