import numpy as np
import pytest

from gajax.equations.dimensional_analysis import estimate_parameter_scales
from gajax.equations.equation import read_equation
from gajax.equations.structure import find_structure


def analyze_structure(text):
    equation = read_equation(text, ("x", "y", "t"))
    return find_structure(equation, frozenset(equation.parameters))


@pytest.mark.parametrize(
    ("text", "linear"),
    [
        ("y = a + b*exp(-r*x)", "ab"),
        ("y = a*b*x", "a"),
        ("y = (a + b*x)/(1 + c*x)", "ab"),
        ("y = g*(a*x + b*x^2)", "ab"),
        ("y = a*x + a^2", ""),
        ("y = where(x > c, a, b*x)", "ab"),
        ("y[k] = a*y[k-1] + b*x[k-n] + c", "bc"),
        ("y[k] = a*tanh(y[k-1]) + b*x[k]", ""),
        ("s[k] = a*s[k-1] + b*x[k]; s[0] = z; y = s + c", "bzc"),
        ("dy/dt = (g*x(t - d) - y)/tau; y(0) = z", "gz"),
    ],
)
def test_linear_parameters_are_detected(text, linear):
    assert analyze_structure(text).linear == tuple(linear)


@pytest.mark.parametrize(
    ("text", "flips"),
    [
        ("y = a*sin(w*x + p)", ["awp"]),
        ("y = a*cos(w*x)", ["w"]),
        ("y = a*exp(-(x - m)^2/s^2)", ["s"]),
        ("y = a*x + b", []),
        ("s[k] = a*s[k-1] + b*x[k]; s[0] = 0; y = c*s", ["bc"]),
        ("s[k] = a*s[k-1] + b*x[k]; s[0] = 1; y = c*s", []),
    ],
)
def test_sign_symmetries_are_detected(text, flips):
    assert analyze_structure(text).flips == tuple(map(frozenset, flips))


def test_interchangeable_terms_are_detected():
    assert analyze_structure("y = a*exp(-r*x) + b*exp(-s*x) + c").swaps == (
        (("a", "r"), ("b", "s")),
    )
    assert analyze_structure("y = a*exp(-r*x) + b*exp(-s*x) + r").swaps == ()
    assert analyze_structure("y[k] = a*x[k-1] + b*x[k-2]").swaps == ()


def test_parameter_scales_follow_unit_changes():
    equation = read_equation("y = a*exp(-((x - m)/s)^2) + b*x*sin(2*pi*f*x + p)", ("x", "y"))
    time_series = np.column_stack([np.arange(100, 200) / 10, np.linspace(1, 2, 100)])
    baseline, rescaled_parameters = (
        estimate_parameter_scales(equation, [time_series * units], {})
        for units in ([1, 1], [1e3, 1e-6])
    )
    factors = {name: rescaled_parameters[name].scale / baseline[name].scale for name in baseline}
    assert factors == pytest.approx({"a": 1e-6, "m": 1e3, "s": 1e3, "b": 1e-9, "f": 1e-3, "p": 1})
    assert baseline["m"].value_range == (10, 19.9)
    assert baseline["f"].nyquist == pytest.approx(5)
    assert baseline["p"].is_phase
