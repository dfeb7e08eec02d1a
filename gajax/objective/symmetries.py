"""Selects deterministically among solutions of equal loss, by lowest frequency and magnitude."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from gajax.objective.periodic_parameters import PeriodicTerms
from gajax.objective.preference import Preference, select_solution
from gajax.objective.problem import Problem
from gajax.records import Floats, ParameterScale, Run

_MAX_PROPOSED_PARAMETERS = 4  # Each conjectured symmetry of a parameter costs a local solve.


class Symmetries:
    """The symmetries of a problem's loss, as transformations of its free parameter values."""

    def __init__(self, problem: Problem) -> None:
        space, structure = problem.space, problem.analysis.structure
        self.space, self.parameter_scales = (
            space,
            [problem.analysis.parameter_scales.get(e.name, ParameterScale()) for e in space.free],
        )
        self.problem = problem
        self.scales = np.array([scale_info.scale or 1.0 for scale_info in self.parameter_scales])
        self.is_linear = np.array([entry.name in structure.linear for entry in space.free], bool)
        self.frequency_indices = [
            i for i, scale_info in enumerate(self.parameter_scales) if scale_info.nyquist
        ]
        self.phase_indices = [
            i for i, scale_info in enumerate(self.parameter_scales) if scale_info.is_phase
        ]
        self.periodic_terms = PeriodicTerms(problem)
        factor_indices = (
            index
            for name in self.periodic_terms.phase_factors
            for index in space.indices_by_name[name]
        )
        self.periodic_indices = sorted(
            {*self.frequency_indices, *self.phase_indices, *factor_indices}
        )
        self.nonlinear_indices = sorted(
            {*np.flatnonzero(~self.is_linear)} - {*self.periodic_indices}
        )
        # In a curve, two parameters with the same units may be interchangeable even if the
        # equation's form does not show it.
        can_propose = (
            len(self.nonlinear_indices) <= _MAX_PROPOSED_PARAMETERS
            and not problem.description.simulation
        )
        pairs = itertools.combinations(self.nonlinear_indices if can_propose else (), 2)
        self.same_scale_pairs = [
            (i, j)
            for i, j in pairs
            if self.parameter_scales[i].scale
            and math.isclose(self.scales[i], self.scales[j], rel_tol=1e-6)
        ]
        parameter_indices = space.indices_by_name
        flips = [{i for name in flip for i in parameter_indices[name]} for flip in structure.flips]
        self.flips: list[tuple[int, list[int]]] = []
        # Each sign flip is assigned one parameter to make positive: a frequency, or else an
        # amplitude.
        for pivot_index in (
            [*self.frequency_indices, *np.flatnonzero(self.is_linear), *range(len(space))]
            if flips
            else ()
        ):
            if matching_flip := next((flip for flip in flips if pivot_index in flip), None):
                flips = [
                    flip ^ matching_flip if pivot_index in flip else flip
                    for flip in flips
                    if flip is not matching_flip
                ]
                self.flips.append((pivot_index, sorted(matching_flip)))
        self.swaps = []
        # Interchangeable terms are sorted by frequency first, and by phase and linear factor last.
        order = np.where(
            self.is_linear, 3, 1 + np.isin(np.arange(len(space)), self.periodic_indices)
        )
        order[self.frequency_indices] = 0
        for terms in structure.swaps:
            rows = [[i for name in term for i in parameter_indices[name]] for term in terms]
            if len({tuple(len(parameter_indices[name]) for name in term) for term in terms}) == 1:
                self.swaps.append(np.array(rows)[:, np.argsort(order[rows[0]], stable=True)])

    def create_preference(
        self, parameter_scales: Sequence[ParameterScale], sample_counts: Any
    ) -> Preference:
        """Return the `Preference` for `parameter_scales`, whose fields may have a batch axis."""

        def stack_entries(entries: Iterable[Any]) -> Floats:
            return np.array(np.broadcast_arrays(*map(np.atleast_1d, entries)), float)

        scales = stack_entries(
            1.0 if scale_info.scale is None else scale_info.scale for scale_info in parameter_scales
        )
        lower, upper = (
            stack_entries(
                (scale_info.value_range or (0, 0))[bound_index] for scale_info in parameter_scales
            )
            for bound_index in (0, 1)
        )
        nyquists = stack_entries(
            np.nan if scale_info.nyquist is None else scale_info.nyquist
            for scale_info in parameter_scales
        )
        powers, priorities = np.zeros((2, len(parameter_scales), 1))
        powers[self.frequency_indices, 0] = [
            parameter_scales[index].power for index in self.frequency_indices
        ]
        (
            priorities[self.nonlinear_indices],
            priorities[self.is_linear],
            priorities[self.frequency_indices],
        ) = 1, 2, 3
        return Preference(
            scales=np.where(scales > 0, scales, 1),
            widths=np.where(upper > lower, upper - lower, np.inf),
            centers=(lower + upper) / 2,
            nyquists=nyquists if self.frequency_indices else None,
            powers=powers,
            sign_priorities=priorities,
            degrees_of_freedom=np.maximum(
                np.atleast_1d(sample_counts) - len(parameter_scales), 1.0
            ),
        )

    @cached_property
    def preference(self) -> Preference:
        """The `Preference` for the problem's data."""
        return self.create_preference(self.parameter_scales, self.problem.description.scored)

    def canonicalize_values(self, values: Floats, preference: Preference | None = None) -> Floats:
        """Map float[parameters, ...] to the preferred solutions that are provably equivalent."""
        for pivot_index, indices in self.flips:
            values = self._replace(values, indices, -values[indices], values[pivot_index] < 0)
        for rows in self.swaps:
            terms = values[rows]
            order = np.lexsort(terms.swapaxes(0, 1)[::-1], axis=0)
            values = self._replace(values, rows, np.take_along_axis(terms, order[:, None], 0))
        return self.periodic_terms.wrap_phases(values, preference.centers if preference else None)

    def get_exact_equivalents(self, values: Floats) -> Iterator[Floats]:
        """Yield the solutions one sign flip or one swap away, if they are within the bounds."""
        replacements: list[tuple[Any, Floats]] = [
            (indices, -values[indices]) for _, indices in self.flips
        ]
        replacements += [(rows[:2], values[rows[:2][::-1]]) for rows in self.swaps]
        equivalents = (self._replace(values, *replacement) for replacement in replacements)
        return (equivalent for equivalent in equivalents if (equivalent != values).any())

    def propose_equivalents(self, values: Floats, preference: Preference) -> Iterator[Floats]:
        """Yield low-frequency aliases, half-period shifts and swaps, for a local solve to confirm.

        Arrays are float[parameters, groups]. A proposal equals `values` where it does not apply.
        """
        for index in self.frequency_indices:
            nyquist, power = preference.nyquists[index], self.parameter_scales[index].power
            half_cycles = (values[index] / nyquist) ** power
            folded_half_cycles = half_cycles - 2 * np.rint(half_cycles / 2)
            is_aliased = (np.abs(half_cycles) > 1) & (np.abs(folded_half_cycles) > 0)
            yield self._replace(values, [index], nyquist * folded_half_cycles**power, is_aliased)
        for name, period in self.periodic_terms.compute_periods(values):
            shifted_values = values.copy()
            shifted_values[self.space.indices_by_name[name]] += period / 2
            shifted_values = self.periodic_terms.wrap_phases(shifted_values, preference.centers)
            is_valid = self._are_within_bounds(shifted_values)
            # The local solve flips the linear parameters itself.
            yield np.where(
                is_valid & (values[self.is_linear] < 0).any(axis=0), shifted_values, values
            )
            is_negative = is_valid & (values[self.nonlinear_indices] < 0)
            is_negative &= is_negative.cumsum(axis=0) <= _MAX_PROPOSED_PARAMETERS
            for index, is_selected in zip(self.nonlinear_indices, is_negative, strict=True):
                if is_selected.any():
                    flipped_values = self._replace(shifted_values, [index], -values[index])
                    yield np.where(is_selected, flipped_values, values)
        for first_index, second_index in self.same_scale_pairs:
            is_unsorted = values[first_index] > values[second_index]
            yield self._replace(
                values,
                [first_index, second_index],
                values[[second_index, first_index]],
                is_unsorted,
            )

    def penalize_losses(self, values: Floats, losses: Floats) -> Floats:
        """Apply `Preference.penalize_losses` to float[parameters, solutions] of the problem."""
        tolerances = self.problem.tolerances
        return self.preference.penalize_losses(values[..., None], losses[:, None], tolerances)[:, 0]

    def compute_nyquist_ratios(self, values: Floats) -> Floats:
        """Return each frequency in `values`, float[parameters], divided by its Nyquist limit."""
        if not self.frequency_indices:
            return np.zeros(0)
        return self.preference.compute_nyquist_ratios(values[:, None, None])[
            self.frequency_indices, 0, 0
        ]

    def select_run(self, runs: Sequence[Run]) -> Run:
        """Return the run that `select_solution` prefers."""
        if len(runs) == 1 or not len(self.space):
            return runs[0]
        runs = sorted(runs, key=lambda run: run.loss)
        values = self.space.to_values_array([run.params for run in runs]).T[..., None]
        losses, problem = np.array([[run.loss] for run in runs]), self.problem
        with np.errstate(all="ignore"):
            (index,) = select_solution(
                self.preference, problem.tolerances, values, losses, problem.find_artifacts
            )
        return runs[index]

    def _replace(
        self, values: Floats, indices: Any, new_values: Any, condition: Any = True
    ) -> Floats:
        """Set `values[indices]` in the solutions that meet `condition` and stay within bounds."""
        updated_values = values.copy()
        updated_values[indices] = new_values
        return np.where(condition & self._are_within_bounds(updated_values), updated_values, values)

    def _are_within_bounds(self, values: Floats) -> Any:
        return ((self.space.lower <= values.T) & (self.space.upper >= values.T)).all(axis=-1).T
