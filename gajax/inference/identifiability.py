"""Local identifiability analysis: which parameters the data do not determine."""

from typing import NamedTuple

import numpy as np

from gajax.inference.linearization import Linearization
from gajax.records import Floats

CHI2_THRESHOLD = 4.0  # A χ² increase that lies outside a 95% interval.
MAX_RELATIVE_ERROR = (
    3.0  # A standard error above this multiple of the typical scale is unidentifiable.
)
# Relative to the data's magnitude. A search stops as exact at a tenth of this.
_MIN_RELATIVE_NOISE = 1e-11
_MAX_PROBED_PARAMETERS = 8
_MAX_FACTORS = 3
_PROBE_DISTANCES = 2.0 ** np.arange(-27, 5)  # As fractions of a parameter's typical scale.


class Identifiability(NamedTuple):
    """The unidentifiable parameters, and the errors of those with zero derivative."""

    is_unidentifiable: np.ndarray  # bool[free parameters]
    # By index, the standard errors of parameters with zero derivative, found by probing.
    probed_errors: dict[int, float]


def analyze_identifiability(linearization: Linearization) -> Identifiability:
    """Find the parameters with no independent effect, or an effect far below the noise."""
    # An exact fit has no noise, but rounding still limits what is identifiable.
    space, errors = linearization.problem.space, linearization.classical_errors
    errors = np.maximum(
        errors,
        _MIN_RELATIVE_NOISE
        * np.sqrt(linearization.data_sum_of_squares)
        * linearization.unit_errors,
    )
    is_unidentifiable = linearization.is_in_null_space | (2 * errors > space.upper - space.lower)
    if (errors > MAX_RELATIVE_ERROR * np.abs(linearization.values)).any():
        is_unidentifiable |= errors > MAX_RELATIVE_ERROR * estimate_typical_scales(linearization)
    is_unidentifiable |= _find_redundant_terms(linearization, errors)
    probed_errors = {}
    for index in np.flatnonzero(linearization.jacobian_norms == 0)[
        :_MAX_PROBED_PARAMETERS
    ].tolist():
        error = (_probe_integer_error if space.is_integer[index] else _probe_stepwise_error)(
            linearization, index
        )
        probed_errors[index], is_unidentifiable[index] = error, error == np.inf
    for index in np.flatnonzero(space.is_integer & (linearization.jacobian_norms == 0)).tolist():
        if index not in probed_errors:
            probed_errors[index], is_unidentifiable[index] = np.nan, False
    return Identifiability(is_unidentifiable, probed_errors)


def estimate_typical_scales(linearization: Linearization) -> Floats:
    """Return each parameter's magnitude, or if that is near zero, the scale its units suggest."""
    problem, magnitudes = linearization.problem, np.abs(linearization.values)
    # Without a scale estimate: the change that moves the outputs by their full magnitude.
    sensitivity_scales = np.sqrt(linearization.data_sum_of_squares) / (
        linearization.jacobian_norms + 1e-150
    )
    fallback_scales = np.where(
        linearization.jacobian_norms > 0,
        np.minimum(sensitivity_scales, 1e3 * np.maximum(magnitudes, 1)),
        1,
    )
    scale_estimates = (
        problem.analysis.parameter_scales.get(entry.name) for entry in problem.space.free
    )
    dimensional_scales = np.array(
        [estimate.scale or 0 if estimate else 0 for estimate in scale_estimates]
    )
    return np.maximum(
        magnitudes, np.where(dimensional_scales > 0, dimensional_scales, fallback_scales)
    )


def _find_redundant_terms(linearization: Linearization, errors: Floats) -> np.ndarray:
    """Return a mask of factors consistent with zero, and parameters that then have no effect.

    The a and r of a redundant a*exp(-r*x) have finite derivatives, so the Jacobian misses this.
    """
    space, magnitudes = linearization.problem.space, np.abs(linearization.values)
    is_unidentifiable = np.zeros(len(magnitudes), bool)
    may_vanish = (magnitudes < 4 * errors) & (space.lower <= 0) & (space.upper >= 0)
    if not may_vanish.any():
        return is_unidentifiable
    is_linear = np.array(
        [entry.name in linearization.problem.analysis.structure.linear for entry in space.free]
    )
    is_weakly_identified = ~is_linear & (errors > 0.1 * magnitudes)
    factors = np.flatnonzero(may_vanish & (is_linear | ~is_linear.any()))
    for index in factors[np.argsort((magnitudes / errors)[factors])][:_MAX_FACTORS]:
        is_other = np.arange(len(magnitudes)) != index
        if (is_weakly_identified & is_other).any():
            reduced_linearization = Linearization(
                linearization.problem, linearization.values * is_other, linearization.cells
            )
            is_insensitive = (reduced_linearization.jacobian_norms == 0) & (
                linearization.jacobian_norms > 0
            )
            min_loss = reduced_linearization.loss - reduced_linearization.predict_loss_reduction(
                ~is_other
            )
            if is_insensitive.any() and min_loss <= _predict_min_loss(linearization) + (
                1 + is_insensitive.sum()
            ) * _compute_loss_margin(linearization):
                is_unidentifiable |= is_insensitive | ~is_other
    return is_unidentifiable


def _compute_loss_margin(linearization: Linearization) -> float:
    return (
        CHI2_THRESHOLD * linearization.loss_per_unit_chi2
        + 1e-18 * linearization.data_sum_of_squares
    )


def _probe_integer_error(linearization: Linearization, index: int) -> float:
    """Return 0 if both adjacent integers fit significantly worse after refitting, else inf."""
    space = linearization.problem.space
    for step in (-1, 1):
        values = linearization.values + step * (np.arange(len(space)) == index)
        if space.lower[index] <= values[index] <= space.upper[index]:
            neighbor = Linearization(linearization.problem, values, linearization.cells)
            if _predict_min_loss(neighbor) <= _predict_min_loss(
                linearization
            ) + _compute_loss_margin(linearization):
                return np.inf
    return 0.0


def _predict_min_loss(linearization: Linearization) -> float:
    return linearization.loss - float(linearization.optimum_offset @ linearization.optimum_offset)


def _probe_stepwise_error(linearization: Linearization, index: int) -> float:
    """Return half the distance at which the fit is significantly worse, as for c in (x > c)."""
    space, value = linearization.problem.space, linearization.values[index]
    bounds = space.lower[index], space.upper[index]
    distances = []
    for sign in (-1, 1):
        candidates = np.tile(linearization.values, (len(_PROBE_DISTANCES), 1))
        probe_values = np.clip(
            value + sign * estimate_typical_scales(linearization)[index] * _PROBE_DISTANCES, *bounds
        )
        candidates[:, index] = probe_values
        is_worse = linearization.compute_loss_changes(candidates) > _compute_loss_margin(
            linearization
        )
        distances.append(abs(probe_values[is_worse.argmax()] - value) if is_worse.any() else np.inf)
    return float(max(distances)) / 2


def group_unidentifiable(
    linearization: Linearization, is_unidentifiable: np.ndarray
) -> list[list[int]]:
    """Group the indices of unidentifiable parameters that can compensate for each other."""
    indices = np.flatnonzero(is_unidentifiable)
    directions = np.hstack([linearization.inverse_information_root, linearization.null_steps])[
        indices
    ]
    directions /= np.abs(directions).max(axis=1, keepdims=True)
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    adjacency = np.abs(directions @ directions.T) > 0.3
    adjacency[:, linearization.jacobian_norms[indices] == 0] = adjacency[
        linearization.jacobian_norms[indices] == 0
    ] = False
    adjacency |= np.eye(len(indices), dtype=bool)
    for _ in range(len(indices).bit_length()):
        adjacency = adjacency @ adjacency
    return [
        list(group) for group in dict.fromkeys(tuple(indices[row].tolist()) for row in adjacency)
    ]


def find_identifiable_combination(linearization: Linearization, group: list[int]) -> str | None:
    """Format the identifiable sum or product of the parameters in `group`, or return None."""
    free_parameters, values = linearization.problem.space.free, linearization.values[group]
    null_vectors = linearization.null_steps[group] * linearization.jacobian_norms[group, None]
    if len(group) < 2 or not linearization.is_in_null_space[group].all():
        return None
    left_vectors, singular_values, _ = np.linalg.svd(null_vectors)
    if np.count_nonzero(singular_values > 1e-7 * singular_values[0]) != len(group) - 1:
        return None
    coefficients = left_vectors[:, -1] * linearization.jacobian_norms[group]
    coefficients, exponents = (
        coefficients / coefficients[0],
        coefficients * values / (coefficients[0] * values[0]),
    )
    keys = [free_parameters[index].key for index in group]
    is_linear = all(
        free_parameters[index].name in linearization.problem.analysis.structure.linear
        for index in group
    )
    is_sum, is_product = (
        np.allclose(np.abs(array), 1, rtol=1e-6) for array in (coefficients, exponents)
    )
    if is_product and not is_linear:
        factors = (
            ("*" if n > 0 else "/") + key for n, key in zip(exponents[1:], keys[1:], strict=True)
        )
        return f"{keys[0]}{''.join(factors)} = {np.prod(values ** np.sign(exponents)):.6g}"
    if is_linear or is_sum:
        terms = (
            f" {'+' if coefficient > 0 else '-'} {abs(coefficient):.4g}*{key}".replace(
                " 1*", " ", 1
            )
            for coefficient, key in zip(coefficients[1:], keys[1:], strict=True)
        )
        return f"{keys[0]}{''.join(terms)} = {coefficients @ values:.6g}"
    return None
