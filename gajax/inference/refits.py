"""Refitting from the estimate, for the profile likelihood and the bootstrap."""

import numpy as np

from gajax.inference.linearization import Linearization
from gajax.multistart.local_fit import LocalFitter
from gajax.objective.simulation import Samples
from gajax.records import Floats
from gajax.solvers.levenberg_marquardt import Solutions
lazy from gajax.inference.diagnosis import Diagnosis

_MAX_STEPS = 100
# A refit ends when the predicted χ² reduction is below this: 0.01 standard errors.
_CHI2_TOLERANCE = 1e-4


class Refitter:
    """Runs refits with the default method's local solver, which is already compiled."""

    def __init__(self, diagnosis: Diagnosis, purpose: str) -> None:
        if diagnosis.linearization is None or diagnosis.linearization.degrees_of_freedom < 1:
            reason = diagnosis.skip_reason or "no degrees of freedom remain to estimate the noise"
            raise ValueError(f"This fit has no {purpose}, as it has no standard errors: {reason}.")
        self.linearization: Linearization = diagnosis.linearization
        problem = self.problem = self.linearization.problem
        tolerance = _CHI2_TOLERANCE / min(
            self.linearization.degrees_of_freedom, self.linearization.sample_count
        )
        self.fitter = LocalFitter(problem, _MAX_STEPS, tolerance)
        self.bounds = problem.space.lower, problem.space.upper
        self.is_free, self.data = self.fitter.is_free, self.fitter.samples

    @property
    def evaluation_count(self) -> int:
        """The evaluations of all refits so far."""
        return self.fitter.evaluation_count

    def refit_starts(
        self, starts: list[Floats], is_free: np.ndarray, batch: list[Samples]
    ) -> list[Solutions]:
        """Solve each of `starts`, float[parameters, batch], on its data, skipping NaN columns."""
        # The kink of |r| would stall the solver at its start.
        if self.problem.likelihood.is_nonsmooth:
            for scales in np.outer([0.3, 1e-2], self._compute_residual_scales()):
                smoothed_batch = [data._replace(smoothing=scales) for data in batch]
                starts = [
                    solution.values
                    for solution in self._solve_batch(starts, is_free, smoothed_batch)
                ]
        return self._solve_batch(starts, is_free, batch)

    def _solve_batch(
        self, starts: list[Floats], is_free: np.ndarray, batch: list[Samples]
    ) -> list[Solutions]:
        pairs = zip(starts, batch, strict=True)
        return [self.fitter.solve_starts(start, is_free, data) for start, data in pairs]

    def _compute_residual_scales(self) -> Floats:
        linearization, scales = self.linearization, self.data.loss_scale.copy()
        for output in np.unique(linearization.cells.outputs):
            median_residual = np.median(
                np.abs(linearization.raw_residuals[linearization.cells.get_output_slice(output)])
            )
            scales[output] = max(scales[output], median_residual)
        return scales
