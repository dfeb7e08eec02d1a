"""The solution and the status of each data set."""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np


class Status(IntEnum):
    """How a data set's fit ended. The values are stored in files."""

    UNFINISHED = 0
    BAD_DATA = 1
    TOO_FEW_SAMPLES = 2
    NO_FINITE_LOSS = 3
    INACCURATE_INTEGRATION = 4
    NOT_FIXED = 5
    NOT_CONVERGED = 6
    AT_A_BOUND = 7
    PATTERNED_RESIDUALS = 8
    OK = 9
    OVERFLOW = 10
    AMBIGUOUS_DOSES = 11
    OVERDISPERSED = 12

    @property
    def label(self) -> str:
        """The text in `Fits.status`."""
        return self.name.lower().replace("_", " ")


class BatchSolutions(NamedTuple):
    """The solutions of many data sets. Every array has a last axis of data sets."""

    status: Any
    values: Any  # float[free parameters]
    errors: Any  # float[free parameters]: standard errors, as in `Uncertainty`.
    degrees_of_freedom: Any
    losses: Any
    iteration_counts: Any
    # The calibrated options.
    loss_scale: Any  # float[outputs]
    steps: Any
    is_stiff: Any
    correlations: Any  # float[pairs of free parameters], in the order of `np.triu_indices`.
    ranking_losses: Any  # The reduced χ² where the noise level is known, else the loss.
    is_autocorrelated: Any  # Whether the errors allow for noise that is correlated in time.
    holdout_losses: Any  # NaN without `holdout`.

    @classmethod
    def create_unfinished(
        cls, parameter_count: int, output_count: int, solution_count: int
    ) -> BatchSolutions:
        """Return `solution_count` unfinished solutions."""

        def create_nans(*shape: int) -> Any:
            return np.full((*shape, solution_count), np.nan)

        return cls(
            status=np.full(solution_count, Status.UNFINISHED, np.int8),
            values=create_nans(parameter_count),
            errors=create_nans(parameter_count),
            degrees_of_freedom=create_nans(),
            losses=create_nans(),
            iteration_counts=np.zeros(solution_count, np.int16),
            loss_scale=create_nans(output_count),
            steps=np.zeros(solution_count, np.int16),
            is_stiff=np.zeros(solution_count, bool),
            correlations=create_nans(parameter_count * (parameter_count - 1) // 2),
            ranking_losses=create_nans(),
            is_autocorrelated=np.zeros(solution_count, bool),
            holdout_losses=create_nans(),
        )

    def get_correlation_matrices(self) -> Any:
        """Return float[free parameters, free parameters, data sets]."""
        matrices = np.eye(len(self.values))[..., None].repeat(len(self.status), axis=-1)
        rows, columns = np.triu_indices(len(self.values), 1)
        matrices[rows, columns] = matrices[columns, rows] = self.correlations
        return matrices

    def assign_subset(self, indices: Any, subset: BatchSolutions) -> None:
        """Store `subset` at `indices`."""
        for array, values in zip(self, subset, strict=True):
            array[..., indices] = values
