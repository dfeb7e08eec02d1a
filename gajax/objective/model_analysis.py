"""Analysis of a problem before a search: parameter scales, structure and loss tolerances."""

import math
from collections.abc import Mapping
from functools import cached_property
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from gajax.objective.dataset import DataSet
from gajax.objective.discontinuities import add_reset_ranges
from gajax.objective.observers import Observer
from gajax.parameters import Space
from gajax.records import Floats, ModelStructure, ParameterScale


class Tolerances(NamedTuple):
    """The thresholds below which two losses are equal. Fractions multiply `get_magnitude`."""

    exact: float = -math.inf  # At or below this loss, the residuals are rounding errors.
    negligible: float = 0.0  # Losses with a smaller absolute difference are equal.
    relative_loss_tolerance: float = 1e-6  # Losses with a smaller relative difference are equal.
    tie: float = 0.0  # Among solutions within this smaller fraction, the simplest is preferred.
    # An incumbent that improves by less than this fraction, as along a kink, is at the same
    # optimum.
    min_relative_reduction: float = 1e-3
    min_reduction: float = 0.0  # The same threshold as an absolute loss reduction.
    origin: float = 0.0  # The loss of a perfect fit.
    unit: float = 0.0  # If not 0, the magnitude of every loss, as for a log-likelihood.

    def get_magnitude(self, loss: float) -> float:
        """Return the magnitude of `loss` that the relative tolerances multiply."""
        return self.unit or abs(loss - self.origin)

    def get_tie_threshold(self, loss: float) -> float:
        """Return the highest loss that ties with `loss`."""
        return max(loss + self.tie * self.get_magnitude(loss), self.exact)


class ProblemAnalysis:
    """The default analysis, for a problem of unknown structure."""

    is_network = False  # Whether only the loss matters, not the individual parameters.
    guess: Floats | None = None  # The user's guess, with NaN for each unspecified value.
    noise_parameters: tuple[str, ...] = ()  # Parameters that affect no prediction.

    @property
    def parameter_scales(self) -> Mapping[str, ParameterScale]:
        """The typical scale and search range of each parameter, by name."""
        return {}

    @property
    def structure(self) -> ModelStructure:
        """The parameters that are linear or symmetric."""
        return ModelStructure()

    @property
    def supports_float32(self) -> bool:
        """Whether float32 has enough range and precision to distinguish the candidates."""
        return False


class ModelAnalysis(ProblemAnalysis):
    """The analysis of a model's equations and data. Each property is computed on first use."""

    def __init__(
        self, observer: Observer, dataset: DataSet, space: Space, is_one_step: bool, guess: Any
    ) -> None:
        self.observer, system = observer, observer.system
        self.system, self.dataset, self.space, self.is_one_step = (
            system,
            dataset,
            space,
            is_one_step,
        )
        self.is_network, self.noise_parameters = system.is_network, system.noise_parameters
        self.guess = None if guess is None else _validate_guess(guess, space)

    @cached_property
    def parameter_scales(self) -> Mapping[str, ParameterScale]:
        params = self.space.params
        fixed_values = {name: param.limits[0] for name, param in params.items() if param.is_fixed}
        return add_reset_ranges(
            self.observer.estimate_scales(self.dataset.training, fixed_values), self.dataset
        )

    @cached_property
    def structure(self) -> ModelStructure:
        params, training = self.space.params.items(), self.dataset.training
        free_names = frozenset(
            name for name, param in params if not param.is_fixed and not param.integer
        )
        # One-step prediction reads the data, except where a sample is missing.
        measured_outputs = frozenset(
            name
            for name in (self.system.outputs if self.is_one_step else ())
            if not any(
                np.isnan(rows[:, self.system.get_column_index(name)]).any() for rows in training
            )
        )
        return self.observer.analyze_structure(free_names, measured_outputs)

    @property
    def supports_float32(self) -> bool:
        if self.system.is_continuous:
            return False
        columns = np.concatenate(self.dataset.training)
        min_values = np.append(np.fmin.reduce(columns), np.maximum(self.space.lower, -1e6))
        max_values = np.append(np.fmax.reduce(columns), np.minimum(self.space.upper, 1e6))
        magnitude = np.maximum(np.abs(min_values), np.abs(max_values))
        is_representable = (magnitude == 0) | ((magnitude > 1e-9) & (magnitude < 1e9))
        is_resolved = (max_values == min_values) | (max_values - min_values > magnitude / 100)
        has_short_genes = all(entry.param.gene_length <= 22 for entry in self.space.free)
        return (
            bool((is_representable & is_resolved).all())
            and has_short_genes
            and len(columns) <= 2**18
        )


def _validate_guess(guess: Any, space: Space) -> Floats:
    """Return `guess` as free values. A name sets all its entries, and a key like "ka[3]" one."""
    valid_keys = {identifier for entry in space.entries for identifier in entry[:2]}
    if not isinstance(guess, Mapping) or not guess.keys() <= valid_keys:
        raise ValueError(
            f"guess must be a dict of values for some of {list(space.params)}, not {guess!r}."
        )
    values = [guess.get(key, guess.get(name)) for key, name, _ in space.free]
    for value, (key, _, param) in zip(values, space.free, strict=True):
        lower, upper = param.limits
        if value is not None and not (isinstance(value, Real) and lower <= float(value) <= upper):
            raise ValueError(
                f"The guess for {key!r} is {value!r}. Pass a number from {lower:g} to {upper:g}."
            )
    return space.project_values(np.array(values, np.float64))
