import math
import random

import jax
import numpy as np
import pytest

from gajax import backend
from gajax.equations.equation import read_equation
from gajax.equations.expression import Call, Line, Name, evaluate_expression
from gajax.equations.syntax import parse_equation
from gajax.models.difference import DifferenceSystem


def evaluate_text(text, **names):
    with backend.pin_jax_config():
        return float(
            evaluate_expression(
                parse_equation(f"y = {text}")[0][0].expression, lambda use: names[use.name]
            )
        )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("-x^2", -9),
        ("2^3^2", 512),
        ("2*x^2 + 1", 19),
        ("x**-1", 1 / 3),
        ("1 - 2 - x", -4),
        ("12/x/2", 2),
        ("2·x² − 1", 17),
        ("(-x)^x", -27),
        ("where(x > 2, 5, sqrt(-x)) + (x <= 2)", 5),
        ("max(1, x, 2) + clip(x, 0, 1) + ln(1)", 4),
        ("x +\n 1 # a comment; with = signs\n + 007", 11),
        ("cos(pi)", -1),
        ("gamma(x + 1) + sinc(0) + j0(0)", 8),
        ("10²³/10^22 + x⁴ + x⁻¹", 91 + 1 / 3),
        ("np.power(x, 2).*2.*math.cos(0)", 18),
    ],
)
def test_expressions_evaluate_to_expected_values(text, expected):
    assert evaluate_text(text, x=3.0) == pytest.approx(expected)


@pytest.mark.parametrize("text", ["sqrt(-x) > 0", "where(sqrt(-x) > 0, 1, 2)", "min(sqrt(-x), 1)"])
def test_nan_propagates_through_comparisons(text):
    assert math.isnan(evaluate_text(text, x=3.0))


def generate_expression(rng, depth):
    if depth == 0:
        return rng.choice(["a", "b", "2", "0.5", "1e-1"])
    left, right = (generate_expression(rng, rng.randrange(depth)) for _ in range(2))
    forms = ["{}+{}", "{} - {}", "{}*{}", "{}/({})", "-{}*{}", "abs({})^tanh({})", "({})^2*{}"]
    return rng.choice([*forms, "sin({})-{}"]).format(left, right)


@pytest.mark.parametrize("seed", range(4))
def test_random_expressions_agree_with_python(seed):
    rng = random.Random(seed)
    for _ in range(25):
        text, names = generate_expression(rng, 5), {"a": np.float64(0.7), "b": np.float64(-1.3)}
        try:
            expected = eval(text.replace("^", "**"), {"sin": np.sin, "tanh": np.tanh}, names)
        except ZeroDivisionError:
            continue
        assert evaluate_text(text, **names) == pytest.approx(expected, rel=1e-9, nan_ok=True), text


@pytest.mark.parametrize("seed", range(4))
def test_fuzzed_text_parses_or_raises_descriptive_error(seed):
    rng = random.Random(seed)
    originals = ["s[k] = x[k-1] + g*u[k-n]; x[k] = clip(s[k], 0, 1)\ny = x; x[0] = y[0]"]
    originals += ["dy/dt = (g*u(t - d) - y)/tau; y(0) = 1", "y = a*exp(-b*u)^2 + `c d`"]
    fragments = [
        *"()[]=+-*/^,;.'`\"<>:\\\n\0 0kty",
        "lambda",
        "1e999",
        "**",
        "if",
        "[0]",
        "()",
        "é",
    ]
    accepted_count = 0
    for _ in range(1500):
        text = list(rng.choice(originals))
        for _ in range(rng.randint(1, 3)):
            index = rng.randrange(len(text))
            text[index : index + rng.randint(0, 2)] = rng.choices(fragments, k=rng.randint(0, 2))
        try:
            accepted_count += bool(read_equation("".join(text), ("u", "y", "t")))
        except ValueError as error:
            assert len(str(error)) > 25  # noqa: PT017
    assert 50 < accepted_count < 1400


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("y[k] = a*z[k-1]", r"'z'.*'x', 'u', 'y'"),
        ("y = a*X", r"'X'.*'x', 'u', 'y'"),
        ("y[k] = y[k+1]", r"y\[k\+1\].*future"),
        ("y[k] = a*y[k]", r"y\[k\]"),
        ("y[k] = u[k-0.5]", r"u\[k-0.5\]"),
        ("y[k] = u[j-1]", r"u\[j-1"),
        ("y = 2x", r"'2x'.*2\*x"),
        ("y = a*sin(2πx)", r"2\*pi\*x"),
        ("y = a*sin(2*πx)", r"pi\*x"),
        ("y = 2 a x", r"2\*a\*x"),
        ("y = a*sin x", r"sin\(x\)"),
        ("y = a*sin²(x)", r"sin\(x\)\^2"),
        ("y = 1 000*x", "1000"),
        ("y = a*x if x < c else b", r"where\(x < c, a\*x, b\)"),
        ("y = x < c ? a*x : b", r"where\(x < c, a\*x, b\)"),
        ("y = 2*(x if x < c else b)", r"where\(condition"),
        ("y = IF(x < c, a, b)", r"where\(condition"),
        ("y = x*(x > 1 and x < 2)", r"\(a < x\)\*\(x < b\)"),
        ("y = a*heaviside(x)", r"\(x >= 0\)"),
        ("y = a*|x|", r"abs\(x\)"),
        ("y = a*√x", r"sqrt\(x\)"),
        ("y = a/x!", r"gamma\(n \+ 1\)"),
        ("y = exp(-0,8*x)", "decimal point, as 0.8"),
        ("y = log(x, 3)", r"log\(x\)/log\(b\)"),
        ("x^2 + y^2 = r^2", "Move all other columns to the right"),
        ("y = terms(x, degree=2)", "gajax.discover"),
        ("y ~ normal(a*x)", r"normal\(mean, sigma\)"),
        ("y ~ Normal(a*x, s)", r"'Normal' is not.*normal\(mean, sigma\)"),
        ("y ~ gamma(a*x, s)", "distributions"),
        ("y = normal(a*x, s)", "right side of ~"),
        ("y ~ a*x + normal(0, s)", "entire right side"),
        ("y(0) ~ normal(0, 1)", "y0 ~ normal"),
        ("y ~ a*x = b", "exactly one"),
        ("y = ½*x", "fraction"),
        ("y = a*e^(-b*x)", r"exp\("),
        ("y = sin(2*Pi*x)", "Write pi"),
        ("log(y) = a*x", "Solve for y"),
        ("y = a*[1 - x]", "parentheses"),
        ("y = p[0]*x", "p0, p1"),
        ("y = 2(x)", r"2\*\("),
        ("y = frob(x)", "frob"),
        ("y = Exp(x)", "did you mean exp"),
        ("y = exp(x, 1)", "exp.*not 2"),
        ("y = a.real", "a.real"),
        ('y = open("f")', "open"),
        ("y = (x", "brackets"),
        ("y = 1,5*x", "decimal separator"),
        ("a*x", "'='"),
        (" ", "empty"),
        ("y[k] = k*y[k-1]", "'k' is both"),
        ("y = a*t", "'t'.*dt="),
        ("Y = a*x", "'Y'.*no such column"),
        ("z = a*x; y = b*x", "'z'.*no output depends on it"),
        ("y = x; y = u", "set twice"),
        ("y = x; z[0] = 1", "initializes 'z'"),
        ("y = x; y[0] = 1", "no effect"),
        ("y(k) = a*y(k-1)", r"y\[k\]"),
        ("y = " + "(" * 150 + "-x" + "*2)" * 150, "nesting"),
        ("y = x" + "+x" * 300_000, "limit is 500,000"),
        ("y = x" + "*x" * 20_000, "too long|nesting"),
        ("y[k] = u[k-1e9]", "limit of 100,000"),
    ],
    ids=lambda text: text[:24],
)
def test_invalid_syntax_raises_descriptive_error(text, message):
    with pytest.raises(ValueError, match=message):
        DifferenceSystem(read_equation(text, ("x", "u", "y")), {}, False)


def test_variables_are_classified_and_ordered():
    text = "y[k] = c*x[k] + `odd name`; x[k+1] = a*x[k] + b*u[k]; x[0] = y[0]/c"
    equation = read_equation(text, ("spare", "u", "y"))
    assert (equation.outputs, equation.inputs, equation.hidden) == (("y",), ("u",), ("x",))
    assert equation.parameters == ("c", "odd name", "a", "b")
    assert [line.name for line in equation.values] == ["x", "y"]


def test_filter_with_hundreds_of_terms_is_parsed():
    text = "y[k] = " + " + ".join(f"b{i}*u[k-{i}]" for i in range(600))
    assert len(read_equation(text, ("u", "y")).parameters) == 600


def test_division_before_floor_is_exact():
    expression = parse_equation("y = floor(x/49)")[0][0].expression
    with backend.pin_jax_config():
        actual = jax.jit(lambda x: evaluate_expression(expression, lambda _: x))(
            49.0 * np.arange(100)
        )
    assert actual.tolist() == list(range(100))


@pytest.mark.parametrize(
    "text",
    [
        "; ".join(f"h{i + 1} = h{i} + a{i}" for i in range(2000)) + "; y[k+1] = h2000*y[k]",
        "; ".join(f"h{i} = h{i + 1} + a{i}" for i in range(2000)) + "; y[k+1] = h0*y[k]",
        "y = b + " + " + ".join(f"a{i}*u" for i in range(2000)),
    ],
    ids=["chain", "backward chain", "sum"],
)
def test_thousands_of_lines_or_parameters_are_parsed(text):
    assert len(read_equation(text, ("u", "y")).parameters) == 2001


def test_stateful_helper_is_not_duplicated():
    text = "p = q[k-1] + u; q = a*p; r = 2*q; x[k+1] = r; y = x"
    assert set(read_equation(text, ("u", "y")).hidden) == {"p", "q", "r", "x", "r`1"}


def test_variable_shadows_special_function():
    def parse_right_sides(text, *columns):
        return [line.expression for line in parse_equation(text, columns)[0]]

    delayed_time = Call("+", (Name("t"), Call("-", (Name("d"),))))
    assert parse_right_sides("y = gamma(t - d)") == [Call("gamma", (delayed_time,))]
    (reference,) = parse_right_sides("y = gamma(t - d)", "gamma")
    assert (reference.name, reference.delay) == ("gamma", Call("+", (Name("d"),)))
    assert parse_right_sides("y = gamma(gamma)", "gamma") == [Call("gamma", (Name("gamma"),))]
    state = Name("j0", timed=True)
    assert parse_right_sides("y(0) = j0(0); dj0/dt = j0(t); j0(0) = 1") == [state, state, 1]


def test_distribution_lines_are_parsed():
    text = "y[k] ~ student_t(4, u[k-1], s)"
    noise = Call("student_t", (4.0, Name("u", 1, timed=True), Name("s")))
    assert parse_equation(text) == ((Line("noise", "y", noise, text),), "k")
    assert parse_equation("y ~ exp(x)")[0][0][:3] == parse_equation("y = exp(x)")[0][0][:3]


def test_parameter_order_ignores_comments_and_function_names():
    text = "# z first\ndy/dt = max(a, u(t - d))*max + dt*z; y(0) = b"
    assert read_equation(text, ("t", "u", "y")).parameters == ("a", "d", "max", "dt", "z", "b")


def test_constant_base_gives_exact_integer_powers():
    assert [evaluate_text("2^x", x=np.float64(n)) for n in range(9)] == [2**n for n in range(9)]
