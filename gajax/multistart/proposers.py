"""Starts derived from a new incumbent: integer neighbors, symmetries and periodogram peaks."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from gajax.backend.batched import assign_groups
from gajax.multistart.collinear import solve_collinear
from gajax.multistart.continuation import Stage
from gajax.multistart.engine import Engine, Groups
from gajax.multistart.periodogram import Periodogram
from gajax.multistart.step import Incumbents, update_incumbents
from gajax.objective.preference import get_loss_magnitude, take_solution
from gajax.parameters import Space
from gajax.records import Floats
from gajax.solvers.levenberg_marquardt import Solutions

_MAX_PASSES = 100  # Each moves an integer by one.
_MIN_PIVOT = 1e-11  # Normal equations with a smaller pivot have lost their accuracy.


def improve_incumbents(
    engine: Engine,
    groups: Groups,
    stage: Stage,
    previous: Incumbents,
    incumbents: Incumbents,
    solutions: Solutions,
    get_periodogram: Callable[[int], Periodogram | None] | None,
) -> Incumbents:
    """Solve from proposals for as long as they change an incumbent.

    Args:
        previous: The incumbents before `solutions`. Unchanged groups get no proposals.
        get_periodogram: Returns the periodogram for one of `groups.indices`.
    """
    config, result = engine.config, Incumbents(incumbents.values.copy(), incumbents.losses.copy())
    is_full_stage, group_indices = (
        stage == config.continuation.full_stage,
        np.arange(len(groups.indices)),
    )
    for _ in range(_MAX_PASSES):
        has_changed = (incumbents.values != previous.values).any(axis=0)
        if not (
            changed_indices := np.flatnonzero(has_changed | (incumbents.losses < previous.losses))
        ).size:
            break
        pivots = take_solution(solutions.pivots, solutions.losses.argmin(axis=0))[changed_indices]
        groups, group_indices = (
            groups.select_subset(changed_indices),
            group_indices[changed_indices],
        )
        previous_losses, previous = (
            previous.losses[changed_indices],
            result.select_subset(group_indices),
        )
        if is_full_stage and not config.is_batch:
            for group_index in np.flatnonzero(pivots < _MIN_PIVOT).tolist():
                _solve_collinear(engine, groups.select_subset([group_index]), previous, group_index)
            assign_groups(result, group_indices, previous)

        values, constants = previous.values, groups.constants
        proposals = [*propose_integer_neighbors(config.problem.space, values)]
        proposals += config.symmetries.propose_equivalents(values, constants.preference)
        if is_full_stage and get_periodogram:
            magnitudes = get_loss_magnitude(constants.tolerances, previous.losses)
            is_new = (
                previous.losses
                < previous_losses - constants.tolerances.min_relative_reduction * magnitudes
            )
            proposals += _propose_frequencies(groups, previous, is_new, get_periodogram)
        if groups.budget.was_cancelled or not proposals:
            break
        if (
            proposal_solutions := solve_proposals(engine, groups, stage, previous, proposals)
        ) is None:
            break
        solutions = proposal_solutions
        incumbents = update_incumbents(
            constants, previous, solutions, config.find_integration_artifacts
        )
        assign_groups(result, group_indices, incumbents)
    return result


def solve_proposals(
    engine: Engine, groups: Groups, stage: Stage, incumbents: Incumbents, proposals: list[Floats]
) -> Solutions | None:
    """Solve from each float[parameters, groups], where it differs from the incumbent."""
    starts, start_count = np.stack(proposals, axis=1), engine.config.start_count
    is_valid = (starts != incumbents.values[:, None]).any(axis=0) & np.isfinite(starts).all(axis=0)
    if not (max_proposal_count := int(is_valid.sum(axis=0).max())):
        return None
    order = np.argsort(~is_valid, axis=0, stable=True)[:max_proposal_count]
    packed_starts = np.full(
        (len(starts), -(-max_proposal_count // start_count) * start_count, starts.shape[2]), np.nan
    )
    packed_starts[:, :max_proposal_count] = np.take_along_axis(
        np.where(is_valid, starts, np.nan), order[None], axis=1
    )
    block_solutions = [
        engine.solve_schedule(groups, (stage,), start_block, incumbents.losses)
        for start_block in np.split(packed_starts, packed_starts.shape[1] // start_count, axis=1)
    ]
    return Solutions(
        *(np.concatenate(arrays, axis=-2) for arrays in zip(*block_solutions, strict=True))
    )


def propose_integer_neighbors(space: Space, values: Floats) -> Iterator[Floats]:
    """Yield float[parameters, groups] with one integer lower or higher by 1, within its bounds."""
    for index in np.flatnonzero(space.is_integer):
        for step in (-1, 1):
            neighbor = values.copy()
            neighbor[index] = np.clip(values[index] + step, space.lower[index], space.upper[index])
            yield neighbor


def _propose_frequencies(
    groups: Groups,
    incumbents: Incumbents,
    is_new: Any,
    get_periodogram: Callable[[int], Periodogram | None],
) -> list[Floats]:
    is_selected = is_new & (groups.get_remaining_evaluations() > 0)
    groups.spend_evaluations(is_selected)
    proposals: list[Floats] = []
    is_selected &= incumbents.losses > groups.constants.criteria.target_loss
    for group_index in np.flatnonzero(is_selected):
        if not (periodogram := get_periodogram(groups.indices[group_index])):
            continue
        for rank, start in enumerate(periodogram.propose_starts(incumbents.values[:, group_index])):
            if rank == len(proposals):
                proposals.append(incumbents.values.copy())
            proposals[rank][:, group_index] = start
    return proposals


def _solve_collinear(
    engine: Engine, group: Groups, incumbents: Incumbents, group_index: int
) -> None:
    """Improve one incumbent, in place, by an orthogonal solve for its linear parameters."""
    problem, linear_indices = engine.config.problem, engine.config.solver.linear
    cost = len(linear_indices) + 2
    if not problem.likelihood.is_least_squares or cost > group.get_remaining_evaluations()[0]:
        return
    group.spend_evaluations(cost)
    solution = solve_collinear(problem, linear_indices, incumbents.values[:, group_index].copy())
    # Terms that are exactly collinear give no reduction, and keep their smaller values.
    if solution and solution[1] < (1 - 1e-7) * incumbents.losses[group_index]:
        incumbents.values[:, group_index], incumbents.losses[group_index] = solution
