"""Parsing of terms(...), and the sum of products that represents it during a search."""

import jax
import numpy as np
import pytest

import gajax
from gajax import backend
from gajax.discovery.library import Library
from gajax.equations.products import sum_of_products


def test_terms_are_all_products_up_to_the_degree():
    library = Library("y[k] = terms(y[k-1], abs(u[k] - 1), a + b, degree=2)  # terms(z)")
    assert [library.format_term(index) for index in range(len(library))] == [
        *("1", "y[k-1]", "abs(u[k] - 1)", "(a + b)", "y[k-1]^2", "y[k-1]*abs(u[k] - 1)"),
        *("y[k-1]*(a + b)", "abs(u[k] - 1)^2", "abs(u[k] - 1)*(a + b)", "(a + b)^2"),
    ]


@pytest.mark.parametrize(
    ("text", "subset", "expected"),
    [
        ("y = terms(x)", (), "y = 0"),
        ("y = a*x + terms(z)", (), "y = a*x"),
        ("y = a - terms(x)", (0, 1), "y = a - (c1 + c2*x)"),
        ("y = terms(x)\n  *z", (0, 1), "y = (c1 + c2*x)\n  *z"),
        ("y = terms(x)*terms(z)", (0, 1, 3), "y = (c1 + c2*x)*(c3*z)"),
        ("y = C1 + terms(`a, (b`, min(x, 2))", (1, 2), "y = C1 + cc1*`a, (b` + cc2*min(x, 2)"),
        ("x' = terms(v); v' = terms(x) - u", (1, 2), "x' = c1*v; v' = c2 - u"),
    ],
)
def test_subset_is_formatted_as_equation(text, subset, expected):
    assert Library(text).format_equation(subset) == expected


def test_labels_distinguish_sums():
    library = Library("dx/dt = terms(x)*(x >= 1)\ny = terms(x)/terms(x)")
    assert [library.format_label(i) for i in (1, 2, 5)] == [
        "dx/dt: x",
        "y, sum 1: 1",
        "y, sum 2: x",
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("y = a*x", "no candidate terms"),
        ("y = terms()", "At least one variable"),
        ("y = terms(x", "never closed"),
        ("y = terms(x, 3)", "Write degree=3"),
        ("y = terms(x, order=3)", "only option is degree="),
        ("y = terms(x, degree=1.5)", "integer from 1 to 12"),
        ("y = terms(terms(x))", "is nested in"),
        (
            "y = terms(a, b, c, d, e, f, g, h, degree=12)",
            "125,970 candidate terms.* limit is 2,000",
        ),
        (len, "requires an equation"),
    ],
)
def test_invalid_library_raises_before_data_is_read(text, message):
    with pytest.raises(ValueError, match=message):
        gajax.discover(text, "no such file.csv")


def test_sum_and_derivatives_match_explicit_polynomial():
    factors = np.array([[0, 0, 0], [1, 0, 0], [1, 1, 2], [2, 2, 2]], float)[..., None]
    point = np.array([[0.5], [-2], [3], [0.7]]), np.array([1.3]), np.array([0.0]) - 0.4

    def compute_library_sum(c, x, y):
        return sum_of_products(c, factors, x, y, x * np.nan)[0]  # The last is never picked.

    def compute_polynomial(c, x, y):
        return (c[0] + c[1] * x + c[2] * x**2 * y + c[3] * y**3)[0]

    with backend.pin_jax_config():
        actual, expected = (
            (f(*point), *jax.jacfwd(f, (0, 1, 2))(*point))
            for f in (compute_library_sum, compute_polynomial)
        )
    for actual_value, expected_value in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_value, expected_value, rtol=1e-12)
