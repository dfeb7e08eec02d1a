"""Search distributions for a parameter that is unbounded, or has far wider bounds than its scale.

The gene of such a parameter selects a quantile from a sample of plausible values.
"""

import math

import numpy as np

from gajax.parameters.spec import Param
from gajax.records import Floats, ParameterScale

KNOT_COUNT = 513

_UNIFORM_QUANTILES = (np.arange(KNOT_COUNT // 2) + 0.5) / (KNOT_COUNT // 2)
_LOGISTIC_QUANTILES = np.log(_UNIFORM_QUANTILES / (1 - _UNIFORM_QUANTILES))
_KNOT_FRACTIONS = np.linspace(0, 1, KNOT_COUNT)

# Decades per unit of a logistic distribution. With a known scale, half of the sample lies within a
# factor of 4 of it; otherwise within a factor of 20 of 1, and the tails reach 1e±7.
_DECADES_WITH_SCALE, _DECADES_WITHOUT_SCALE = 0.55, 1.2
# A range up to this many times the typical scale is searched uniformly.
_MAX_UNIFORM_RATIO = 10


def compute_log_quantiles(param: Param) -> Floats:
    """Return KNOT_COUNT log-spaced values between the finite bounds of `param`."""
    return np.geomspace(*param.limits, KNOT_COUNT)


def is_narrow_range(param: Param, parameter_scale: ParameterScale) -> bool:
    """Return whether a uniform search within the finite bounds is likely to resolve `param`."""
    lower, upper = param.limits
    if parameter_scale.value_range is not None:
        return upper - lower <= _MAX_UNIFORM_RATIO * (
            parameter_scale.value_range[1] - parameter_scale.value_range[0]
        )
    typical_magnitude = max(
        parameter_scale.scale or 1.0, parameter_scale.nyquist or 0.0, lower, -upper
    )
    return upper - lower <= _MAX_UNIFORM_RATIO * typical_magnitude


def compute_prior_quantiles(
    param: Param, parameter_scale: ParameterScale, search_scale: float
) -> Floats:
    """Return KNOT_COUNT ascending values within the bounds. `search_scale` widens their range."""
    lower, upper = param.limits
    scale = parameter_scale.scale or 1.0
    decades = _DECADES_WITH_SCALE if parameter_scale.scale else _DECADES_WITHOUT_SCALE
    factors = 10 ** (decades * search_scale * _LOGISTIC_QUANTILES)
    magnitudes = scale * factors

    # Physical constants are more often positive than negative.
    components = [magnitudes, -magnitudes[::2]]
    if parameter_scale.value_range is not None:
        lower_bound, upper_bound = parameter_scale.value_range
        range_samples = lower_bound + (upper_bound - lower_bound) * (1.2 * _UNIFORM_QUANTILES - 0.1)
        components = [
            (lower_bound + upper_bound) / 2 + (upper_bound - lower_bound) * factors[::8] * sign
            for sign in (1, -1)
        ]
        components += [magnitudes[::8], range_samples, range_samples]
    if parameter_scale.nyquist is not None:
        components = [
            magnitudes,
            *[parameter_scale.nyquist * _UNIFORM_QUANTILES**parameter_scale.power] * 2,
        ]
    if parameter_scale.is_phase:
        components = [math.pi * (2 * _UNIFORM_QUANTILES - 1)]
    if not param.is_unbounded:
        components.append(lower + (upper - lower) * _UNIFORM_QUANTILES[::2])
        if lower > 0:
            components.append(compute_log_quantiles(param)[::4])
    elif lower > scale / 100 or upper < -scale / 100:  # The scale may be out of bounds.
        bound = lower if lower > 0 else upper
        components.append(bound * (1 + factors[::2]))

    sample = np.concatenate([*components, -magnitudes] if upper <= 0 else components)
    sample = np.sort(sample[(sample > lower) & (sample < upper)])
    finite_bounds = [[bound] if abs(bound) < 1e300 else [] for bound in (lower, upper)]
    sample = np.concatenate([finite_bounds[0], sample, finite_bounds[1]])
    return np.interp(_KNOT_FRACTIONS * (sample.size - 1), np.arange(sample.size), sample)
