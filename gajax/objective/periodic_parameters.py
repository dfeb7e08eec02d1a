"""Wraps the phases and sets the frequencies of a problem's periodic terms."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from gajax.equations.expression import find_names
from gajax.equations.periodicity import Periodicity, PeriodicTerm, find_periodicity
from gajax.equations.polynomials import evaluate_with_numpy
from gajax.models.symbolic import SymbolicSystem
from gajax.objective.fit_problem import FitProblem
from gajax.objective.problem import Problem
from gajax.records import Floats


class PeriodicTerms:
    """The periodic terms of a problem. There are none unless its model is an equation."""

    def __init__(self, problem: Problem) -> None:
        self.space = space = problem.space
        periodicity = Periodicity()
        if isinstance(problem, FitProblem) and isinstance(problem.system, SymbolicSystem):
            periodicity = find_periodicity(problem.system.equation, frozenset(space.fixed_values))
        self.terms, self.phase_factors = periodicity.terms, dict(periodicity.phases)
        self.centers = np.zeros((len(space), 1))  # Of the range in which each phase is reported.
        for name in self.phase_factors:
            self.centers[space.indices_by_name[name]] = np.mean(
                problem.analysis.parameter_scales[name].value_range or 0.0
            )

    def compute_periods(self, values: Floats) -> Iterator[tuple[str, Any]]:
        """Yield each phase, such as p in sin(w*x + p) or b in sin(w*(x - b)), and its period.

        `values` is float[parameters, ...]. A period is NaN where the phase's terms share none.
        """
        named_values = self.space.group_by_name(values) if self.phase_factors else {}
        for name, factors in self.phase_factors.items():
            with np.errstate(all="ignore"):
                magnitudes = np.abs(
                    np.broadcast_arrays(
                        *(evaluate_with_numpy(factor, named_values) for factor in factors)
                    )
                )
                multiples, period = (
                    magnitudes / magnitudes.min(axis=0),
                    2 * math.pi / magnitudes.min(axis=0),
                )
                is_periodic = (np.abs(multiples - multiples.round()) < 1e-12).all(axis=0)
            if period.size <= named_values[name].size and not self.space.params[name].integer:
                yield name, np.where(is_periodic, period, np.nan)

    def wrap_phases(self, values: Floats, centers: Floats | None = None) -> Floats:
        """Shift each phase by whole periods toward `centers`, float[parameters, groups]."""
        centers = self.centers if centers is None else centers
        centers = centers if values.ndim > 1 else centers[:, 0]
        for name, period in self.compute_periods(values):
            indices, (lower, upper) = (
                self.space.indices_by_name[name],
                self.space.params[name].limits,
            )
            half_width = np.minimum(period, upper - lower) / 2
            center = np.clip(centers[indices[0]], lower + half_width, upper - half_width)
            wrapped_phases = values[indices] - period * np.round(
                (values[indices] - center) / period
            )
            is_valid, values = (lower <= wrapped_phases) & (wrapped_phases <= upper), values.copy()
            values[indices] = np.where(is_valid, wrapped_phases, values[indices])
        return values

    def find_tunable_terms(self) -> dict[str, PeriodicTerm]:
        """Map each parameter that sets a frequency to the first periodic term that it controls."""
        terms: dict[str, PeriodicTerm] = {}
        for term in self.terms:
            names = [
                use.name
                for use in find_names(term.angular_frequency)
                if use.name in self.space.indices_by_name
            ]
            if names and not term.is_modulated and not self.space.params[names[0]].integer:
                terms.setdefault(names[0], term)
        return terms

    def set_frequency(
        self,
        values: Floats,
        name: str,
        term: PeriodicTerm,
        frequency: float,
        position: float,
        angle: float,
    ) -> Floats:
        """Return `values` with this angular `frequency` and, if possible, `angle` at `position`."""
        values, indices = values.copy(), self.space.indices_by_name[name]
        for _ in range(2):  # Newton's method in logarithms, which is exact for a power.
            current_frequency = self.compute_frequency(values, term)
            values[indices] *= 2
            power = np.log2(self.compute_frequency(values, term) / current_frequency)
            values[indices] *= abs(frequency / current_frequency) ** (1 / power) / 2
        offset_names = {use.name for use in find_names(term.offset)}
        for phase in [
            phase_name for phase_name in self.phase_factors if phase_name in offset_names
        ][:1]:
            previous_angle = self.compute_angle(values, term, position)
            phase_step = 1 / abs(
                np.ravel(
                    evaluate_with_numpy(
                        self.phase_factors[phase][0], self.space.group_by_name(values)
                    )
                )[0]
            )
            values[self.space.indices_by_name[phase]] += phase_step
            angle_change = self.compute_angle(values, term, position) - previous_angle
            values[self.space.indices_by_name[phase]] += phase_step * (
                (angle - previous_angle) / angle_change - 1
            )
        return values

    def compute_frequency(self, values: Floats, term: PeriodicTerm) -> Any:
        """Return the frequency of `term` in the first experiment, in radians per variable unit."""
        return np.ravel(
            evaluate_with_numpy(term.angular_frequency, self.space.group_by_name(values))
        )[0]

    def compute_angle(self, values: Floats, term: PeriodicTerm, position: Any) -> Any:
        """Return the angle of `term` in the first experiment, with its variable at `position`."""
        offset = np.ravel(evaluate_with_numpy(term.offset, self.space.group_by_name(values)))[0]
        return self.compute_frequency(values, term) * position + offset
