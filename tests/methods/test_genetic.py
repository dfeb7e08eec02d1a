import gc

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import ARX, NOISY, B, summarize_runs

import gajax
from experiments import systems
from gajax.backend import device_state, placement
from gajax.methods import evolution
from gajax.models.difference import DifferenceSystem
from gajax.records import History
from gajax.runner import schedule, seeds

FURNACE = (
    "CO2[k] = a*CO2[k-1] + b0*InputGasRate[k-3] + b1*InputGasRate[k-4] + b2*InputGasRate[k-5] + c"
)


@pytest.mark.slow
def test_gas_furnace_loss_is_near_optimum(shared_data):
    bounds = {"a": (-1, 1), "b0": (-2, 2), "b1": (-2, 2), "b2": (-2, 2), "c": (0, 60)}
    path = shared_data / "gas_furnace" / "gas_furnace.csv"
    fit = gajax.fit(FURNACE, path, bounds=bounds, method=gajax.GA(), seeds=64)
    assert 0.68992 < fit.loss < 1.1 * 0.68993


@pytest.mark.parametrize(
    "create_method", [lambda i: gajax.GA(mutation=0.01 * i, patience=9 + i), gajax.Hybrid]
)
@pytest.mark.slow
def test_new_data_bounds_and_rates_are_not_traced_again(create_method, monkeypatch):
    def run_fit(i):
        data = NOISY | {"y": np.array(NOISY["y"]) + 0.01 * i}
        gajax.fit(
            ARX,
            data,
            bounds=B | {"b": (0, 2 + i)},
            method=create_method(1000 + i if create_method is gajax.Hybrid else i),
        )

    run_fit(1)
    chex.clear_trace_counter()
    monkeypatch.setattr(
        DifferenceSystem,
        "advance_state",
        chex.assert_max_traces(DifferenceSystem.advance_state, n=0),
    )
    for i in range(2, 6):
        run_fit(i)
    with pytest.raises(AssertionError, match="traced"):
        gajax.fit("y[k] = a*y[k-1] + 0.123*u[k]", NOISY, method=gajax.GA(generations=1))


@pytest.mark.allows_fit_warnings
@pytest.mark.slow
def test_repeated_fits_do_not_leak_objects():
    def count_objects_after_fits(count):
        for i in range(count):
            data = NOISY | {"y": np.array(NOISY["y"]) + i}
            gajax.fit(ARX, data, bounds=B, method=gajax.GA(generations=5), seeds=2)
        gc.collect()
        return len(gc.get_objects())

    baseline_count = count_objects_after_fits(20)
    assert count_objects_after_fits(200) < baseline_count + 200


@pytest.mark.allows_fit_warnings
@pytest.mark.slow
def test_fixed_point_parameters_lie_on_grid():
    bounds = {"a": gajax.FixedPoint(6, 7), "b": gajax.FixedPoint(9, 3, signed=False)}
    for sign, expected in ((1, {"a": -32 + 2**-7, "b": 0}), (-1, {"a": 32 - 2**-7, "b": 511.875})):
        fit = gajax.minimize(lambda p, s=sign: s * (p["a"] + p["b"]), bounds, method=gajax.GA())
        assert fit.params == expected
    fit = gajax.minimize(
        lambda p: (p["a"] + 0.3) ** 2 + (p["b"] - 0.3) ** 2, bounds, method=gajax.GA()
    )
    assert fit.params == {"a": -38 / 128, "b": 0.25}


def test_accuracy_determines_gene_length():
    assert gajax.Param(-1, 1, accuracy=0.01).gene_length == 8
    assert gajax.Param(0, 255, accuracy=1).gene_length == 8
    assert gajax.Param(0, 256, accuracy=1).gene_length == 9


def test_evaluations_count_new_chromosomes():
    method = gajax.GA(generations=40, extinction_after=2, mutation=0.3)
    run = gajax.fit(ARX, NOISY, bounds=B, method=method).best
    extinctions = len(run.history.extinctions)
    assert extinctions > 3
    assert run.evaluations == 240 + 239 * extinctions + 210 * (39 - extinctions)


def test_roulette_selection_disables_extinction_by_default():
    def count_extinctions(**settings):
        method = gajax.GA(selection="roulette", generations=200, **settings)
        return len(gajax.fit(ARX, NOISY, bounds=B, method=method, seeds=1).best.history.extinctions)

    assert count_extinctions() == 0 < count_extinctions(extinction_after=15)


def test_longer_run_history_extends_shorter_run():
    short_fit, long_fit = (
        gajax.fit(ARX, NOISY, bounds=B, method=gajax.GA(generations=n, precision="float64"))
        for n in (7, 3000)
    )
    assert long_fit.history.shape == (8, 1000)
    history_prefixes = [run.history.get_losses_at(short_fit.history_steps) for run in long_fit.runs]
    np.testing.assert_allclose(history_prefixes, short_fit.history, rtol=1e-12)
    assert summarize_runs(short_fit.runs) != summarize_runs(long_fit.runs)


def test_history_is_bounded_and_independent_of_chunking():
    step_numbers = np.arange(1, 300_000)
    full_history, chunked_history = (
        History().append_steps(step_numbers, step_numbers, 1 / step_numbers, step_numbers),
        History(),
    )
    for chunk in np.array_split(step_numbers, 37):
        chunked_history = chunked_history.append_steps(chunk, chunk, 1 / chunk, chunk)
    assert all(np.array_equal(*pair) for pair in zip(full_history, chunked_history, strict=True))
    assert len(full_history.steps) < 6000
    assert full_history.steps[-1] == step_numbers[-1]


@pytest.mark.parametrize(
    "setting",
    [
        {"population": 1},
        {"parents": 500},
        {"survival": 2},
        {"mutation": -0.1},
        {"extinction_after": 0},
        {"patience": 1.5},
        {"target": float("nan")},
        {"generations": 0},
        {"selection": "tournament"},
        {"precision": "half"},
    ],
    ids=str,
)
def test_invalid_settings_raise(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        gajax.GA(**setting)


def test_parents_accepts_fraction():
    genome = gajax.ga.Genome([4])
    parent_counts = [
        gajax.GA(population=n, parents=0.25).create_plan(genome).parents for n in (240, 90, 4)
    ]
    assert parent_counts == [60, 22, 2]
    with pytest.raises(ValueError, match="parents"):
        gajax.GA(parents=1.5)


@pytest.mark.slow
def test_custom_operators_are_applied():
    def run_fit(**operators):
        method = gajax.GA(generations=6, extinction_after=None, **operators)
        return gajax.fit(ARX, NOISY, bounds=B, method=method, seeds=2)

    def apply_uniform_crossover(key, first, second, genome):
        swapped_bits = (first ^ second) & jax.random.bits(key, first.shape, "uint32")
        return jnp.concatenate([first ^ swapped_bits, second ^ swapped_bits], axis=1)

    assert summarize_runs(
        run_fit(mutate=gajax.ga.mutate, crossover=gajax.ga.crossover).runs
    ) == summarize_runs(run_fit().runs)
    assert [run.params for run in run_fit(crossover=apply_uniform_crossover).runs] != [
        run.params for run in run_fit().runs
    ]
    # If every child is the corner of the bounds, the first pool's best stays the best.
    zero_mutation_fit = run_fit(mutate=lambda key, pool, genome, table: pool * 0)
    assert [run.history.steps.tolist() for run in zero_mutation_fit.runs] == [[1], [1]]
    with pytest.raises(ValueError, match=r"must return uint32 of shape \(2, 6\)"):
        run_fit(crossover=lambda key, first, second, genome: first)


@pytest.mark.allows_fit_warnings
@pytest.mark.slow
def test_pruning_does_not_change_runs(monkeypatch):
    experiments = [
        systems.simulate_filter_data(systems.step_linear_filter, n, 300 + 100 * n) for n in range(2)
    ]
    method = gajax.GA(generations=40, extinction_after=3)
    fit = lambda: gajax.fit(systems.LINEAR, experiments, bounds=(-3, 3), method=method, seeds=2)
    unpruned_fit = fit()
    monkeypatch.setattr(evolution, "_MIN_PRUNING_SAMPLES", 0)
    pruned_fit = fit()
    assert summarize_runs(pruned_fit.runs) == summarize_runs(unpruned_fit.runs)
    pruned_counts = [
        np.isinf(result.trail.states[0].memory.errors).sum()
        for result in (pruned_fit, unpruned_fit)
    ]
    assert pruned_counts[0] > pruned_counts[1]


@pytest.mark.slow
def test_populations_stay_on_device_as_seeds_finish(monkeypatch):
    method = gajax.GA(patience=20, generations=200, precision="exact")
    baseline = gajax.fit(ARX, NOISY, bounds=gajax.FixedPoint(3, 12), method=method, seeds=5)
    monkeypatch.setattr(placement, "CPU", placement.ACCELERATOR._replace(block=3))
    monkeypatch.setattr(schedule, "_TIME_SLICE_SECONDS", 0)
    stack_and_pad, transfer_sizes = device_state._stack_and_pad, []
    monkeypatch.setattr(
        device_state,
        "_stack_and_pad",
        lambda states, size: transfer_sizes.append(size) or stack_and_pad(states, size),
    )
    actual = gajax.fit(ARX, NOISY, bounds=gajax.FixedPoint(3, 12), method=method, seeds=5)
    assert transfer_sizes == []  # Even the first pools are made on the device.
    assert len({run.steps // 16 for run in actual.runs}) > 1
    assert [(r.params, r.steps) for r in actual.runs] == [
        (r.params, r.steps) for r in baseline.runs
    ]
    assert type(actual.trail.states[0].memory.pool) is np.ndarray


def test_memory_limit_includes_step_workspace(monkeypatch):
    """Each candidate stores 2,000 past samples, which is far larger than the gene pool."""
    monkeypatch.setattr(seeds, "MAX_BYTES", 2 * 10**7)
    with pytest.raises(ValueError, match="a step would allocate"):
        gajax.fit(
            "y[k] = a*y[k-2000] + b*u[k]",
            NOISY,
            bounds=B,
            initial="rest",
            seeds=1,
            method=gajax.GA(population=5000, generations=1),
        )
