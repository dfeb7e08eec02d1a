"""The peers' optimizers. Each attempt takes a seed and returns a point refined by least squares."""

from functools import partial

import cma
import jax
import jax.numpy as jnp
import numpy as np
from evosax.algorithms import DifferentialEvolution
from scipy import optimize


def refine_solution(problem, point):
    point = np.clip(np.array(point, float), *np.array(problem.box).T)
    point[list(problem.integers)] = point[list(problem.integers)].round()
    return problem.refine_point(point, max_nfev=100 * len(point))


def run_differential_evolution(problem, popsize, generations, seed):
    result = optimize.differential_evolution(
        problem.losses,
        problem.box,
        popsize=popsize,
        maxiter=generations,
        polish=False,
        vectorized=True,
        updating="deferred",
        callback=lambda intermediate_result: intermediate_result.fun < problem.target_loss,
        rng=seed,
    )
    return refine_solution(problem, result.x)


def run_scipy_defaults(problem, seed):
    """Run differential evolution with no target loss, so that it stops by its own criterion."""
    settings = {"polish": False, "vectorized": True, "updating": "deferred", "rng": seed}
    return refine_solution(
        problem, optimize.differential_evolution(problem.losses, problem.box, **settings).x
    )


def run_least_squares(problem, method, seed):
    start = np.random.default_rng(seed).uniform(*np.array(problem.box).T)
    return problem.refine_point(start, method=method, max_nfev=30 * len(start))


def run_bipop_cma(problem, evaluations, seed):
    lower, upper = np.array(problem.box, float).T
    rng = np.random.default_rng(seed)
    unit_point, _ = cma.fmin2(
        lambda x: problem.loss(lower + (upper - lower) * np.asarray(x)),
        lambda: rng.random(len(lower)),
        0.25,
        {
            "bounds": [0, 1],
            "ftarget": problem.target_loss,
            "maxfevals": evaluations,
            "seed": seed + 1,
        }
        | {"verbose": -9, "verb_log": 0, "verb_disp": 0},
        restarts=9,
        bipop=True,
    )
    return refine_solution(problem, lower + (upper - lower) * unit_point)


def create_evosax_attempt(problem, population=64):
    """Return differential evolution as one jitted call, with the error summed in a scan's carry."""
    lower, upper = jnp.array(problem.box, jnp.float32).T
    max_lag, is_robust = problem.max_lag, problem.options.get("loss") == "cauchy"
    windows = jnp.asarray(np.lib.stride_tricks.sliding_window_view(problem.u, max_lag + 1))
    strategy = DifferentialEvolution(population, lower)
    settings = strategy.default_params

    def compute_error(p):
        def advance_row(carry, row):
            past_outputs, squared_error_sum = carry
            y = problem.step(p, row[0], past_outputs, max_lag, jnp)
            square = (y - row[1]) ** 2
            return (
                (*past_outputs, y)[1:],
                squared_error_sum + (jnp.log1p(square) if is_robust else square),
            ), None

        start = tuple(jnp.float32(y) for y in problem.y[:max_lag]), 0.0
        squared_error_sum = jax.lax.scan(
            advance_row, start, (windows, jnp.asarray(problem.y[max_lag:]))
        )[0][1]
        return jnp.nan_to_num(squared_error_sum, nan=jnp.inf)

    @jax.jit
    def run_search(generations, seed):
        def run_generation(index, state):
            key = jax.random.fold_in(jax.random.key(seed), index)
            candidates, state = strategy.ask(key, state, settings)
            candidates = jnp.clip(candidates, lower, upper)
            return strategy.tell(
                key, candidates, jax.vmap(compute_error)(candidates), state, settings
            )[0]

        key = jax.random.key(seed)
        candidates = jax.random.uniform(key, (population, len(lower)), None, lower, upper)
        state = strategy.init(key, candidates, jax.vmap(compute_error)(candidates), settings)
        return jax.lax.fori_loop(0, generations, run_generation, state).best_solution

    run_search(1, 0)
    return lambda generations, seed: refine_solution(
        problem, np.nan_to_num(run_search(generations, seed))
    )


def create_peer_attempts(problem):
    """Return each peer's attempt functions at several settings, by name."""
    evolve = create_evosax_attempt(problem)
    scipy_settings = [(5, 5), (15, 30), (15, 300), (40, 1000)]
    return {
        "SciPy DE": [
            partial(run_differential_evolution, problem, *setting) for setting in scipy_settings
        ],
        "multi-start": [partial(run_least_squares, problem, method) for method in ("lm", "trf")],
        "BIPOP-CMA": [partial(run_bipop_cma, problem, budget) for budget in (300, 30_000)],
        "evosax DE": [partial(evolve, generations) for generations in (10, 100, 1000)],
    }
