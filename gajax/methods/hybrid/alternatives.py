"""The other local minima of a run that fit nearly as well, which the diagnostics examine."""

import numpy as np

from gajax.multistart.engine import Groups
from gajax.multistart.step import Incumbents
from gajax.objective.preference import get_loss_magnitude, get_tie_threshold
from gajax.records import Floats

_MAX_DISTANCE = 10.0  # From the best loss, in squared standard errors.
_MAX_COUNT = 16


def update_alternatives(
    previous_minima: list[Floats | None], groups: Groups, incumbents: Incumbents
) -> list[Floats | None]:
    """Return each group's `RunState.valleys`, with the solutions in its log added."""
    tolerances, preference = groups.constants[:2]
    thresholds = preference.penalize_losses(
        incumbents.values[:, None], incumbents.losses[None], tolerances
    )[0]
    thresholds = get_tie_threshold(tolerances, thresholds)
    magnitudes = get_loss_magnitude(tolerances, incumbents.losses)
    thresholds += _MAX_DISTANCE * magnitudes / preference.degrees_of_freedom

    row_blocks = [[] if rows is None else [rows] for rows in previous_minima]
    for indices, (values, losses, *_) in groups.solution_log or ():
        is_new = (losses <= thresholds[indices]) & (losses < np.inf)
        is_new &= preference.are_distinct(values, incumbents.values[:, indices])
        for position in np.flatnonzero(is_new.any(axis=0)):
            rows = np.vstack([values[..., position], losses[:, position]]).T
            row_blocks[indices[position]].append(rows[is_new[:, position]])

    def select_distinct(index: int, rows: Floats) -> Floats | None:
        values = rows[:, :-1].T[..., None]
        penalized_losses = preference.penalize_losses(values, rows[:, -1:], tolerances)[:, 0]
        order = np.argsort(penalized_losses, stable=True)
        order = order[penalized_losses[order] <= thresholds[index]]
        selected_indices: list[int] = []
        reference = incumbents.values[:, index, None]
        while len(selected_indices) < _MAX_COUNT:
            if not (
                order := order[preference.are_distinct(values[:, order], reference)[:, 0]]
            ).size:
                break
            selected_indices.append(order[0])
            reference, order = values[:, order[0]], order[1:]
        return rows[selected_indices] if selected_indices else None

    return [
        select_distinct(i, np.vstack(rows)) if rows else None for i, rows in enumerate(row_blocks)
    ]
