"""Selecting one of several solutions: the lowest penalized loss, and the simplest among ties.

The functions take NumPy or JAX arrays whose last axis indexes independent groups.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gajax.objective.model_analysis import Tolerances

# The loss reduction, in squared standard errors, that a frequency above the Nyquist limit must
# give, besides twice the logarithm of its ratio to that limit. Among so many frequencies, some fit
# the noise slightly better.
_ALIAS_PENALTY = 6.0
_KEY_TOLERANCE = 1e-4  # Sort keys that differ by less than this fraction are equal.


class Preference(NamedTuple):
    """Criteria for ranking solutions. Arrays are [parameters, groups], or one shared column."""

    scales: Any  # Typical magnitudes.
    widths: Any  # For a position such as the b of x - b, the range of its column. Otherwise inf.
    centers: Any  # The middle of that range, or 0.
    nyquists: Any  # None if no parameter is a frequency or a period.
    powers: Any  # 1 for a frequency, -1 for a period, and otherwise 0.
    sign_priorities: Any  # 3 for a frequency, 2 for a linear parameter, 0 for a phase, else 1.
    degrees_of_freedom: Any  # float[groups]

    def compute_nyquist_ratios(self, values: Any) -> Any:
        """Return each frequency over its Nyquist limit, of float[parameters, solutions, groups]."""
        xp = values.__array_namespace__()
        ratios = xp.clip(xp.abs(values) / self.nyquists[:, None], 1e-100, 1e100)
        return _apply_powers(ratios, self.powers[:, None])

    def penalize_losses(self, values: Any, losses: Any, tolerances: Tolerances) -> Any:
        """Add a penalty to float[solutions, groups] for each frequency above the Nyquist limit."""
        if self.nyquists is None:
            return losses
        xp, nyquist_ratios = values.__array_namespace__(), self.compute_nyquist_ratios(values)
        penalties = xp.where(
            nyquist_ratios > 1, _ALIAS_PENALTY + 2 * xp.log(xp.clip(nyquist_ratios, 1, 1e9)), 0
        )
        magnitudes = get_loss_magnitude(tolerances, losses)
        return losses + penalties.sum(axis=0) * magnitudes / self.degrees_of_freedom

    def are_distinct(self, values: Any, reference: Any) -> Any:
        """Return which solutions differ from float[parameters, groups] by more than 0.1%."""
        xp = values.__array_namespace__()
        return ~_are_within(values, reference, 1e-3 * xp.minimum(xp.abs(reference), self.widths))

    def are_near(self, values: Any, reference: Any) -> Any:
        """Return which solutions are within about 5% of float[parameters, groups]."""
        xp = values.__array_namespace__()
        radii = xp.minimum(0.05 * xp.abs(reference) + 0.01 * self.scales, 0.05 * self.widths)
        return _are_within(values, reference, radii)

    def compute_sort_keys(self, values: Any) -> list[Any]:
        """Return sort keys that prefer low frequencies, then positive signs, then small values."""
        xp = values.__array_namespace__()
        relative_magnitudes = xp.abs(values) / self.scales[:, None]
        return [
            _apply_powers(relative_magnitudes, self.powers[:, None]).sum(axis=0),
            *(
                ((values < 0) & (self.sign_priorities[:, None] == priority)).sum(axis=0)
                for priority in (3, 2, 1)
            ),
            relative_magnitudes.sum(axis=0),
            *xp.where(self.sign_priorities[:, None] == 1, values, 0),
        ]


def _apply_powers(ratios: Any, powers: Any) -> Any:
    xp = ratios.__array_namespace__()
    inverses = 1 / xp.where(ratios > 0, ratios, xp.inf)
    return xp.where(powers > 0, ratios, xp.where(powers < 0, inverses, 0))


def _are_within(values: Any, reference: Any, radii: Any) -> Any:
    return (abs(values - reference[:, None]) <= radii[:, None]).all(axis=0)


def get_loss_magnitude(tolerances: Tolerances, losses: Any) -> Any:
    """Return `Tolerances.get_magnitude` for an array, with 0 where a loss is infinite."""
    xp = losses.__array_namespace__()
    magnitudes = xp.where(tolerances.unit > 0, tolerances.unit, xp.abs(losses - tolerances.origin))
    return xp.where(losses < np.inf, magnitudes, 0)


def get_tie_threshold(tolerances: Tolerances, losses: Any) -> Any:
    """Return the highest loss that ties with each of `losses`."""
    threshold = losses + tolerances.tie * get_loss_magnitude(tolerances, losses)
    return losses.__array_namespace__().maximum(threshold, tolerances.exact)


def select_solution(
    preference: Preference,
    tolerances: Tolerances,
    values: Any,
    losses: Any,
    find_artifacts: Callable[[Any], Any] | None = None,
) -> Any:
    """Return each group's index into float[parameters, solutions, groups].

    Solution 0 is kept unless another has a lower penalized loss, or ties and is simpler.
    `find_artifacts` takes float[candidates, parameters]. Those that it marks lose any tie.
    """
    xp = values.__array_namespace__()
    penalized_losses = preference.penalize_losses(values, losses, tolerances)
    is_tied = penalized_losses <= get_tie_threshold(tolerances, penalized_losses.min(axis=0))
    indices = xp.where(is_tied[0], 0, penalized_losses.argmin(axis=0))
    is_alternative = is_tied & (losses < np.inf)
    is_alternative &= preference.are_distinct(values, take_solution(values, indices))
    if xp is np and not is_alternative.any():
        return indices

    is_default = np.arange(len(losses))[:, None] == indices
    is_candidate, keys = is_alternative | is_default, preference.compute_sort_keys(values)
    if find_artifacts:
        is_tested = is_candidate & is_alternative.any(axis=0)
        keys.insert(0, np.zeros(losses.shape))
        keys[0][is_tested] = find_artifacts(values[:, is_tested].T)
    for key in keys:
        minimum = xp.where(is_candidate, key, np.inf).min(axis=0)
        is_candidate &= ~(key > minimum + _KEY_TOLERANCE * xp.abs(minimum))
        if xp is np and is_candidate.sum() == len(indices):
            break
    return xp.where((is_candidate & is_default).any(axis=0), indices, is_candidate.argmax(axis=0))


def take_solution(array: Any, indices: Any) -> Any:
    """Index the solution axis of array[..., solutions, groups] with int[groups]."""
    if isinstance(array, np.ndarray):
        return array[..., indices, np.arange(len(indices))]
    selected_values = array[..., 0, :]
    for index in range(1, array.shape[-2]):
        selected_values = array.__array_namespace__().where(
            indices == index, array[..., index, :], selected_values
        )
    return selected_values
