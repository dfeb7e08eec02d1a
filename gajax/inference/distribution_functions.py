"""The F and Student's t distributions. SciPy's take longer to import than a fit takes to run."""

import math
from functools import lru_cache
from statistics import NormalDist

_ASYMPTOTIC_DOF = 1e4  # With more degrees of freedom, Fisher's series for t is exact to rounding.


def compute_f_p_value(f_statistic: float, numerator_dof: float, denominator_dof: float) -> float:
    """Return the probability that an F-distributed variable exceeds `f_statistic`."""
    scaled_statistic, a, b = (
        numerator_dof * f_statistic / denominator_dof,
        denominator_dof / 2,
        numerator_dof / 2,
    )
    if not 0 < scaled_statistic < math.inf:
        return float(scaled_statistic <= 0)
    x, complement = 1 / (1 + scaled_statistic), scaled_statistic / (1 + scaled_statistic)
    factor = math.exp(
        b * math.log(complement) - a * math.log1p(scaled_statistic) - _compute_log_beta(a, b)
    )
    if x < (a + 1) / (a + b + 2):
        return factor * _evaluate_beta_fraction(a, b, x)
    return 1 - factor * _evaluate_beta_fraction(b, a, complement)


@lru_cache(maxsize=256)
def compute_t_quantile(confidence_level: float, dof: float) -> float:
    """Return the two-sided Student's t quantile at `confidence_level`, for `dof` >= 1."""
    z = -NormalDist().inv_cdf((1 - confidence_level) / 2)
    third_term = (3 * z**6 + 19 * z**4 + 17 * z**2 - 15) / 384
    terms = (z**2 + 1) / 4, (5 * z**4 + 16 * z**2 + 3) / 96, third_term
    t = z * (1 + sum(term * dof**-power for power, term in enumerate(terms, 1)))
    if not (dof < _ASYMPTOTIC_DOF and t > 0):
        return t
    for _ in range(50):  # Newton's method in log-log space, where a heavy tail is linear.
        tail_probability = compute_f_p_value(t * t, 1, dof)
        log_density = -(dof + 1) / 2 * math.log1p(t * t / dof) - _compute_log_beta(dof / 2, 0.5)
        derivative = 2 * t * math.exp(log_density) / math.sqrt(dof) / tail_probability
        step = math.log(tail_probability / (1 - confidence_level)) / derivative
        t *= math.exp(step)
        if abs(step) < 1e-7:  # Convergence is quadratic.
            break
    return t


def _compute_log_beta(a: float, b: float) -> float:
    return math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)


def _evaluate_beta_fraction(a: float, b: float, x: float) -> float:
    """Evaluate the continued fraction of the incomplete beta function by Lentz's method."""
    value, numerator_ratio, denominator_ratio = 1 / a, math.inf, 1.0
    for n in range(1, 100_000):
        m = n // 2
        term = -(a + m) * (a + b + m) if n % 2 else m * (b - m)
        term *= x / ((a + n - 1) * (a + n))
        numerator_ratio, denominator_ratio = (
            1 + term / numerator_ratio,
            1 / (1 + term * denominator_ratio),
        )
        value *= numerator_ratio * denominator_ratio
        if abs(numerator_ratio * denominator_ratio - 1) < 1e-15:
            break
    return value
