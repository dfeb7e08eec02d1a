"""The batched least-squares solvers, against NumPy and SciPy."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize

from gajax import backend
from gajax.solvers.least_squares import compute_bounded_step, solve_linear
from gajax.solvers.levenberg_marquardt import (
    SolverConfig,
    StoppingCriteria,
    advance_solver,
    init_solver,
    solve_locally,
)
from gajax.solvers.quadratic import create_quadratic, eliminate_unknowns

BATCH_SIZE = 8
TIMES = np.linspace(0, 4, 30)
MEASURED = 3 * np.exp(-1.5 * TIMES) + 0.5 + np.random.default_rng(0).normal(0, 0.02, 30)
UNBOUNDED = np.full(3, -np.inf), np.full(3, np.inf)
CRITERIA = StoppingCriteria(np.int32(200), *map(np.float64, (1e-14, 0, np.nan)))


def compute_residuals(values, xp=np):
    return values[0] * xp.exp(-values[1] * TIMES) + values[2] - MEASURED


@dataclass(frozen=True)
class Decay:
    """A minimal implementation of the objective interface, without a model or data set."""

    def compute_gram(self, values, data, indices):
        def compute_gram(point):
            residuals = compute_residuals(point, jnp)
            jacobian = jax.jacfwd(compute_residuals)(point, jnp)[:, np.array(indices)]
            columns = jnp.column_stack([jacobian, residuals])
            return residuals @ residuals, columns.T @ columns

        return jax.vmap(compute_gram, -1, -1)(values)


def draw_starts():
    return np.random.default_rng(1).uniform(0.2, 1.2, (3, BATCH_SIZE))


def draw_systems():
    """Return float[batch, rows, unknowns + 1], and its Gram matrices with the batch axis last."""
    systems = np.random.default_rng(2).normal(size=(BATCH_SIZE, 12, 5))
    return systems, np.einsum("bri,brj->ijb", systems, systems)


def test_elimination_solves_the_normal_equations_and_skips_a_repeated_column():
    systems, _ = draw_systems()
    systems[..., 3] = 2 * systems[..., 0]
    with backend.pin_jax_config():
        gram = jnp.einsum("bri,brj->ijb", systems, systems)
        table, pivots = map(np.asarray, eliminate_unknowns(gram, range(4)))
    for index, system in enumerate(systems):
        solution, (squares,), *_ = np.linalg.lstsq(system[:, :3], system[:, -1])
        assert_allclose(table[[0, 1, 2, 4], -1, index], [*solution, squares], rtol=1e-9)
    assert (np.abs(pivots[3]) < 1e-14).all()


def test_a_bounded_step_is_the_constrained_minimum():
    systems, gram = draw_systems()
    lower, upper = np.full((4, BATCH_SIZE), -0.1), np.full((4, BATCH_SIZE), 0.2)
    with backend.pin_jax_config():
        model = create_quadratic(Decay(), jnp.asarray(gram), (0, 1, 2, 3))
        bounded_steps = np.asarray(compute_bounded_step(model, 0 * lower, lower, upper))
    expected = [optimize.lsq_linear(x[:, :-1], -x[:, -1], (-0.1, 0.2), "bvls").x for x in systems]
    assert_allclose(bounded_steps.T, expected, atol=1e-12)
    assert np.isin(bounded_steps, [-0.1, 0.2]).any()


def test_linear_parameters_are_solved_exactly():
    starts, bounds = draw_starts(), tuple(bound[:, None] for bound in UNBOUNDED)
    with backend.pin_jax_config():
        values, losses = map(
            np.asarray, solve_linear(Decay(), (0, 2), jnp.array(starts), None, bounds)
        )
    for index, rate in enumerate(starts[1]):
        design = np.column_stack([np.exp(-rate * TIMES), np.ones(30)])
        solution, (squares,), *_ = np.linalg.lstsq(design, MEASURED)
        assert_allclose([*values[[0, 2], index], losses[index]], [*solution, squares], rtol=1e-8)


@pytest.mark.parametrize("linear", [(), (0, 2)])
@pytest.mark.parametrize("max_rate", [np.inf, 1.25])
def test_levenberg_marquardt_reaches_scipys_minimum(linear, max_rate):
    bounds = UNBOUNDED[0], np.array([np.inf, max_rate, np.inf])
    task = draw_starts(), np.ones((3, BATCH_SIZE), bool), CRITERIA
    solution = backend.call_program(
        solve_locally, SolverConfig(Decay(), linear), None, bounds, *task
    )
    expected = optimize.least_squares(
        compute_residuals, [1, 1, 1], bounds=bounds, xtol=1e-14, ftol=1e-14
    )
    assert_allclose(solution.values.T, [expected.x] * BATCH_SIZE, rtol=1e-6)
    assert_allclose(solution.losses, 2 * expected.cost, rtol=1e-9)


def test_masked_parameter_is_unchanged_and_nan_start_is_skipped():
    starts, is_movable = draw_starts(), np.ones((3, BATCH_SIZE), bool)
    starts[:, 0], is_movable[1] = np.nan, False
    solution = backend.call_program(
        solve_locally, SolverConfig(Decay()), None, UNBOUNDED, starts, is_movable, CRITERIA
    )
    assert_array_equal(solution.values[1], starts[1])
    assert (solution.losses[0], solution.iterations[0]) == (np.inf, 0)
    start_losses = [np.sum(compute_residuals(start) ** 2) for start in starts.T[1:]]
    assert (solution.losses[1:] < start_losses).all()


def test_chunked_solve_is_bitwise_equal_to_single_call():
    config, is_movable = SolverConfig(Decay()), np.ones((3, BATCH_SIZE), bool)

    def solve(step_count):
        state = init_solver(config, draw_starts())
        while state.is_active.any():
            task = state, is_movable, CRITERIA, np.int32(step_count)
            state = backend.call_program(advance_solver, config, None, UNBOUNDED, *task)
        return state.values

    assert_array_equal(solve(2), solve(200))
