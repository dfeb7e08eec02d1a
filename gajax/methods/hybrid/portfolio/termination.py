"""Counts of the restarts that reached a seed's best point, and the stopping rules on them.

Only loss differences are compared, so a constant added to the function changes nothing but their
rounding.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from gajax.records import Floats
from gajax.solvers.quasi_newton import LOSS_ROUNDING

_MIN_EXACT_HITS = 4
_EVALUATIONS_PER_PARAMETER = 15_000  # The default limit of a seed that does not stop sooner.
_MAX_EVALUATIONS = 400_000  # The cap on that limit.


class PortfolioTermination(NamedTuple):
    """The termination state: the incumbent, and counts of the finished restarts."""

    values: Any  # The best point at which a restart has ended,
    loss: float = math.inf  # and its loss.
    typical: float = -math.inf  # The loss of a random point.
    found_after: int = 0  # The evaluations used to reach that basin.
    attempts: int = 0  # Restarts that were independent of the incumbent.
    sightings: int = 0  # Independent restarts that ended in its basin.
    repeats: int = 0  # Independent restarts that ended at it, to rounding error.

    def record_restart(
        self, values: Floats, loss: float, distance: float, is_independent: bool, evaluations: int
    ) -> PortfolioTermination:
        """Count a restart that ended at `distance` from the incumbent, in axis scales."""
        min_loss = min(loss, self.loss)
        loss_range, loss_difference = max(self.typical - min_loss, 0), abs(loss - self.loss)
        rounding = 16 * LOSS_ROUNDING * abs(min_loss)
        # On a plateau all restarts end at one loss, which is no evidence of convergence.
        margin = rounding + loss_range * (1e-16 if distance < 1e-6 else 1e-22)
        is_exact_hit = bool(
            loss_range > rounding and (loss_difference <= margin or distance < 1e-11)
        )
        is_hit = is_exact_hit or bool(
            distance < 1e-4 and loss_difference <= rounding + 1e-6 * loss_range
        )
        updated_state = self._replace(attempts=self.attempts + is_independent)
        if loss < self.loss:
            updated_state = updated_state._replace(
                values=values, loss=loss, repeats=self.repeats * is_exact_hit
            )
            if not is_hit:
                updated_state = updated_state._replace(found_after=evaluations, sightings=0)
            is_exact_hit = is_hit = True
        return updated_state._replace(
            sightings=updated_state.sightings + (is_hit and is_independent),
            repeats=updated_state.repeats + (is_exact_hit and is_independent),
        )

    @property
    def prefers_local_solves(self) -> bool:
        """Whether fully converged local solves alone may still be the cheapest way to terminate."""
        failure_count = self.attempts - self.repeats
        return self.loss == math.inf or (failure_count < 3 and self.repeats < _MIN_EXACT_HITS)

    def get_stop_reason(self, evaluations: int, wide_restart_count: int) -> str | None:
        """Return the stop reason, or None. `wide_restart_count` counts restarts of kind WIDE."""
        parameter_count = np.size(self.values)
        if self.repeats >= max(_MIN_EXACT_HITS, 0.6 * self.attempts):
            return "most descents found the same optimum"
        if wide_restart_count >= 2 and self.sightings >= 3 and evaluations >= 3 * self.found_after:
            return "several searches found the same optimum, and none a better"
        evaluation_limit = min(_EVALUATIONS_PER_PARAMETER * parameter_count, _MAX_EVALUATIONS)
        if evaluations >= min(max(evaluation_limit, 1.2 * self.found_after), 2 * evaluation_limit):
            return "many more searches found nothing better"
        return None
