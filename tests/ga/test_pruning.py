from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gajax import ga
from gajax.ga.pruning import compute_pruned_errors

GENOME = ga.Genome([6, 5, 4], ["ones_complement", "unsigned", "gray"])
PLAN = ga.Plan(genome=GENOME, population=120, parents=30)
KEY = np.array([3, 4], np.uint32)


def compute_residuals(pool):
    """Return integer residuals with many ties, and NaN for a quarter of all chromosomes."""
    gene_integers = ga.decode(pool, GENOME)
    return jnp.where(
        gene_integers[2] > 11, jnp.nan, jnp.abs(gene_integers - np.array([[0], [20], [3]]))
    )


BOUNDS = {
    "tight": lambda pool: compute_residuals(pool).sum(0),
    "a part": lambda pool: compute_residuals(pool)[0],
    "misleading": lambda pool: compute_residuals(pool)[2] / 500,
    "none": lambda pool: jnp.zeros(pool.shape[1]),
}


def evolve(plan, bounds=None):
    def step_generation(state, _):
        compute_errors = lambda pool: compute_residuals(pool).sum(0)
        if bounds:
            compute_errors = partial(compute_pruned_errors, compute_errors, bounds, plan, state)
        return (ga.step(KEY, state, compute_errors, plan, ga.rates(0.03, 4)),) * 2

    return jax.tree.map(np.asarray, jax.lax.scan(step_generation, ga.init(plan), length=40)[1])


@pytest.mark.allows_fit_warnings
@pytest.mark.exhaustive(cases=slice(0, None, 2))
@pytest.mark.slow
@pytest.mark.parametrize(
    ("bounds", "parents"),
    [
        ("a part", 30),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [("tight", 2), ("misleading", 30), ("none", 120)]
        ),
    ],
)
def test_pruning_changes_only_errors_that_selection_ignores(bounds, parents):
    plan = replace(PLAN, parents=parents)
    pruned_state, unpruned_state = evolve(plan, BOUNDS[bounds]), evolve(plan)
    assert unpruned_state.went_extinct.any()
    jax.tree.map(
        np.testing.assert_array_equal,
        pruned_state._replace(errors=0),
        unpruned_state._replace(errors=0),
    )
    is_pruned = pruned_state.errors != unpruned_state.errors
    assert np.isinf(pruned_state.errors[is_pruned]).all()
    assert is_pruned.any() == (parents < plan.population)
