from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from evosax import algorithms

import gajax
from gajax.methods.ask_tell import AskTell

BOUNDS = {"x": gajax.Param(-4, 4, shape=(3,))}
START = np.array([1.0, -2.0, 0.5])


def rosenbrock(x):
    return jnp.sum(10 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def compute_loss(p):
    return rosenbrock(p["x"])


@pytest.mark.allows_fit_warnings
@pytest.mark.slow
def test_results_match_direct_evosax_loop():
    method = AskTell(
        algorithms.CMA_ES, 8, params={"std_init": 0.01}, generations=30, start={"x": START}
    )
    run = gajax.minimize(compute_loss, BOUNDS, method=method, seeds=3).runs[2]
    with jax.enable_x64(True):
        strategy = algorithms.CMA_ES(population_size=8, solution=jnp.zeros(3))
        params = strategy.default_params.replace(std_init=0.01)
        key = jax.random.wrap_key_data(np.random.SeedSequence(0, spawn_key=(2,)).generate_state(2))
        unit = 8 / 4
        state, best_losses = strategy.init(key, START / unit, params), []
        for n in range(30):
            _, ask_key, tell_key = jax.random.split(jax.random.fold_in(key, n), 3)
            candidates, state = strategy.ask(ask_key, state, params)
            losses = jax.vmap(rosenbrock)(unit * candidates)
            state, _ = strategy.tell(tell_key, candidates, losses, state, params)
            best_losses.append(float(state.best_fitness))
    np.testing.assert_allclose(run.history.get_losses_at(np.arange(1, 31)), best_losses, rtol=1e-6)
    np.testing.assert_allclose(
        list(run.params.values()), unit * np.array(state.best_solution), 1e-6
    )
    assert run.evaluations == 240


@pytest.mark.allows_fit_warnings
@pytest.mark.slow
def test_population_respects_bounds_budget_and_checkpoint(tmp_path):
    data = {"x": [1, 2, 3], "y": [4, 7, 10]}
    bounds = {"a": (0, 2.5), "b": gajax.Param(-9, 9, integer=True)}

    def run_fit(generations, **options):
        method = AskTell(algorithms.DifferentialEvolution, 16, generations=generations)
        return gajax.fit("y = a*x + b", data, bounds=bounds, method=method, seeds=2, **options)

    uninterrupted_fit = run_fit(80)
    assert uninterrupted_fit.params == pytest.approx({"a": 2.5, "b": 2}, abs=1e-3)
    assert uninterrupted_fit.params["a"] <= 2.5
    run_fit(7, checkpoint=tmp_path / "run.gajax")
    assert run_fit(80, checkpoint=tmp_path / "run.gajax").params == uninterrupted_fit.params


@pytest.mark.slow
def test_restarts_escape_local_minimum():
    def count_successes(restart_after):
        method = AskTell(
            algorithms.CMA_ES, 4, params={"std_init": 0.01}, restart_after=restart_after
        )
        multimodal_loss = lambda p: jnp.sum((p["x"] - 3) ** 2 / 99 - jnp.cos(p["x"] - 3))
        runs = gajax.minimize(
            multimodal_loss, {"x": gajax.Param(-5, 5, shape=2)}, method=method
        ).runs
        return sum(run.loss < -1.999 for run in runs)

    assert count_successes(None) < count_successes(10) == 8


@pytest.mark.allows_fit_warnings
@pytest.mark.exhaustive(cases=slice(1))
@pytest.mark.slow
@pytest.mark.parametrize(
    "algorithm",
    [partial(algorithms.Open_ES, optimizer=optax.adam(0.1)), algorithms.SNES, algorithms.PSO],
)
def test_other_algorithms_work_in_compare(algorithm):
    bounds, sphere = {"x": gajax.Param(-5, 5, shape=3)}, lambda p: jnp.sum((p["x"] - 1) ** 2)
    methods = {"it": AskTell(algorithm)}
    method_result = gajax.compare(
        sphere, bounds=bounds, methods=methods, evaluations=5000, seeds=4
    )["it"]
    assert method_result.evaluations == 4992
    assert method_result.quartiles.median < 0.2


@pytest.mark.parametrize(
    ("arguments", "settings", "message"),
    [
        (["CMA_ES"], {}, "algorithm must be a class"),
        ([algorithms.Open_ES, 7], {}, "must be even"),
        ([algorithms.CMA_ES, 8], {"params": {"sigma": 1}}, "std_init"),
        ([algorithms.CMA_ES, 8], {"evaluations": 5}, "too few"),
    ],
)
def test_invalid_settings_raise(arguments, settings, message):
    with pytest.raises(ValueError, match=message):
        gajax.minimize(compute_loss, BOUNDS, method=AskTell(*arguments, **settings))


@pytest.mark.allows_fit_warnings
@pytest.mark.slow
def test_concurrent_decompositions_do_not_deadlock():
    bounds, method = {"x": gajax.Param(-4, 4, shape=24)}, AskTell(algorithms.CMA_ES, generations=99)
    runs = gajax.minimize(compute_loss, bounds, method=method, seeds=32).runs
    assert all(run.steps == 99 and run.loss < run.history.losses[0] for run in runs)
