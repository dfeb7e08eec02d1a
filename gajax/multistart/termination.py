"""When a group's search ends: counts of what its restarts reached, and rules on those counts."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gajax.objective.model_analysis import Tolerances
from gajax.objective.preference import get_loss_magnitude


class TerminationState(NamedTuple):
    """Each field is float[groups]. A restart is independent if it used no incumbent's value."""

    iteration_count: Any
    last_improvement_iteration: (
        Any  # The last iteration that reached a significantly lower minimum,
    )
    last_improvement_loss: Any  # and its loss.
    restart_count: Any  # Independent restarts.
    hit_count: Any  # Independent restarts since that improvement that reached the incumbent.
    # Those that ended at its loss. That is weaker evidence: all restarts that fail to locate a
    # narrow peak also have equal losses.
    tie_count: Any

    @classmethod
    def create_initial(cls, group_count: int) -> TerminationState:
        """Return the state before the first iteration."""
        state = cls(*np.zeros((len(cls._fields), group_count)))
        state.last_improvement_loss[:] = np.inf
        return state


class StoppingRule(NamedTuple):
    """A search ends when all the conditions of any rule hold."""

    reason: str
    min_stall_iterations: int  # Iterations without a significant improvement.
    # A search that improved late must also stall for this multiple of that iteration's number,
    stall_factor: int = 0
    max_stall_iterations: float = np.inf  # up to this.
    min_hits: int = 0
    min_hit_fraction: float = 0
    min_ties: int = 0


def get_tie_margins(tolerances: Tolerances, losses: Any) -> Any:
    """Return the difference below which another loss ties with each of `losses`."""
    return (
        tolerances.relative_loss_tolerance * get_loss_magnitude(tolerances, losses)
        + tolerances.negligible
    )


def get_significant_reductions(tolerances: Tolerances, losses: Any) -> Any:
    """Return the reduction by which a loss must fall to count as another minimum."""
    min_reduction = (
        tolerances.min_relative_reduction * get_loss_magnitude(tolerances, losses)
        + tolerances.min_reduction
    )
    return losses.__array_namespace__().maximum(get_tie_margins(tolerances, losses), min_reduction)


def record_incumbents(
    state: TerminationState, tolerances: Tolerances, losses: Any
) -> TerminationState:
    """Reset the counts of each group whose incumbent, of loss `losses`, improved significantly."""
    xp = losses.__array_namespace__()
    has_improved = (
        losses + get_significant_reductions(tolerances, losses) < state.last_improvement_loss
    )
    return state._replace(
        last_improvement_iteration=xp.where(
            has_improved, state.iteration_count, state.last_improvement_iteration
        ),
        last_improvement_loss=xp.where(has_improved, losses, state.last_improvement_loss),
        hit_count=state.hit_count * ~has_improved,
        tie_count=state.tie_count * ~has_improved,
    )


def record_iteration(
    state: TerminationState,
    tolerances: Tolerances,
    incumbent_losses: Any,
    losses: Any,
    is_independent: Any,
    is_near: Any,
) -> TerminationState:
    """Count an iteration. The last three arguments describe its solutions, as [starts, groups]."""
    state = state._replace(iteration_count=state.iteration_count + 1)
    state = record_incumbents(state, tolerances, incumbent_losses)
    is_counted = is_independent & (losses < np.inf)
    is_hit = losses <= incumbent_losses + get_significant_reductions(tolerances, incumbent_losses)
    is_tie = losses <= incumbent_losses + get_tie_margins(tolerances, incumbent_losses)
    return state._replace(
        restart_count=state.restart_count + is_independent.sum(axis=0),
        hit_count=state.hit_count + (is_counted & is_hit & is_near).sum(axis=0),
        tie_count=state.tie_count + (is_counted & is_tie).sum(axis=0),
    )


def find_met_rules(state: TerminationState, rules: Sequence[StoppingRule]) -> Any:
    """Return bool[rules, groups]: which rules each group meets."""
    columns = np.array([rule[1:] for rule in rules], float).T[..., None]
    min_stall, stall_factor, max_stall, min_hits, min_hit_fraction, min_ties = columns
    stall = np.maximum(
        min_stall, np.minimum(stall_factor * state.last_improvement_iteration, max_stall)
    )
    return (
        (state.iteration_count - state.last_improvement_iteration >= stall)
        & (state.hit_count >= np.maximum(min_hits, min_hit_fraction * state.restart_count))
        & (state.tie_count >= min_ties)
    )
