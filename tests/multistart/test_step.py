"""The pure parts of the search: selection, termination and packing."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gajax import backend
from gajax.backend.batched import BatchedFunction, BlockLayout, pack_groups
from gajax.multistart.termination import (
    StoppingRule,
    TerminationState,
    find_met_rules,
    record_iteration,
)
from gajax.objective.model_analysis import Tolerances
from gajax.objective.preference import Preference, select_solution

TOLERANCES = Tolerances(tie=1e-8)
# An amplitude, and a frequency whose Nyquist limit is 10.
PREFERENCE = Preference(
    scales=np.ones((2, 1)),
    widths=np.full((2, 1), np.inf),
    centers=np.zeros((2, 1)),
    nyquists=np.array([[np.nan], [10]]),
    powers=np.array([[0], [1]]),
    sign_priorities=np.array([[2], [3]]),
    degrees_of_freedom=np.array([100]),
)
# The incumbent and a candidate, each as (amplitude, frequency, loss), and which is selected.
SELECTIONS = {
    "a lower loss": ((1, 3, 1), (-5, 7, 0.9), 1),
    "a higher loss": ((-5, 7, 1), (1, 3, 1.1), 0),
    "the same solution, lower by rounding": ((1, 3, 1), (1, 3.0001, 1 - 1e-10), 0),
    "a tie at a lower frequency": ((1, 7, 1), (1, 3, 1 + 1e-10), 1),
    "a tie with a positive amplitude": ((-1, 3, 1), (1, 3, 1), 1),
    "an alias that gains one squared error": ((1, 3, 1), (1, 23, 0.99), 0),
    "an alias that gains thirty": ((1, 3, 1), (1, 23, 0.7), 1),
    "no finite loss": ((0, 0, np.inf), (np.nan, np.nan, np.inf), 0),
    "a first finite loss": ((0, 0, np.inf), (1, 3, 1e9), 1),
}


@pytest.mark.parametrize("xp", [np, jnp])
def test_each_group_selects_its_solution_independently(xp):
    table = np.array([pair for *pair, _ in SELECTIONS.values()]).T
    with backend.pin_jax_config(), np.errstate(all="ignore"):
        indices = select_solution(PREFERENCE, TOLERANCES, xp.array(table[:2]), xp.array(table[2]))
    assert dict(zip(SELECTIONS, indices.tolist(), strict=True)) == {
        name: expected for name, (*_, expected) in SELECTIONS.items()
    }


def test_lower_minimum_resets_termination_state_of_its_group_only():
    state, is_set = TerminationState.create_initial(2), np.ones((2, 2), bool)
    rules = [StoppingRule("hits", 1, min_hits=3), StoppingRule("stall", 2)]
    incumbents, met_rules = np.full(2, np.inf), []
    for losses in np.array([[[5, 5], [5, 5]], [[5, 3], [9, 5]], [[9, 3], [9, 9]]], float):
        incumbents = np.minimum(incumbents, losses.min(axis=0))
        state = record_iteration(state, TOLERANCES, incumbents, losses, is_set, is_set)
        met_rules.append(find_met_rules(state, rules).T.tolist())
    assert (state.hit_count.tolist(), state.last_improvement_iteration.tolist()) == ([3, 2], [1, 2])
    assert [flags[0] for flags in met_rules] == [[False, False], [True, False], [True, True]]
    assert not np.any([flags[1] for flags in met_rules])


def scale_rows(offset, *, factor, arrays):
    matrix, is_selected = arrays
    return {
        "sum": jnp.where(is_selected, factor * matrix.sum(axis=0) + offset, 0),
        "flag": ~is_selected,
    }


@pytest.mark.parametrize("layout", [BlockLayout(1, 1), BlockLayout(4, 8)])
def test_batched_function_accepts_any_group_selection(layout):
    random = np.random.default_rng(0)
    matrix, is_selected = random.integers(9, size=(2, 3, 30)) * 1.0, random.random(30) < 0.5
    indices = random.permutation(30)[:19]
    function = BatchedFunction(scale_rows, 0.5, layout, {"factor": np.float64(2)})
    result = function({}, {"arrays": (pack_groups((matrix, is_selected), 30), indices)}).unpack()
    assert_array_equal(result["sum"], np.where(is_selected, 2 * matrix.sum(0) + 0.5, 0)[:, indices])
    assert_array_equal(result["flag"], ~is_selected[indices], strict=True)
