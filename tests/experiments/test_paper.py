import json
import tomllib

import numpy as np
import pytest

import gajax
from experiments import systems
from experiments.paper import filters, signals, tasks, theory
from experiments.paper.__main__ import CONFIG_DIRECTORY, STUDIES, main
from experiments.paper.common import GENE, VARIANTS, run_ga

pytestmark = pytest.mark.filterwarnings("ignore::gajax.FitWarning")


@pytest.mark.slow
def test_ga2_has_lower_loss_than_ga1_on_linear_filter():
    data = systems.simulate_filter_data(systems.step_linear_filter, 0)
    ga2, ga1 = (
        np.array([run.loss for run in run_ga(systems.LINEAR, data, VARIANTS[name], 1000, 64)])
        for name in ("GA2", "GA1")
    )
    assert np.median(ga2) < np.median(ga1) / 2
    assert (
        np.mean(ga2 <= 1.1 * filters.compute_reference_error(systems.step_linear_filter, data))
        > 0.5
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "task", "size"),
    [
        (tasks.FEED_FORWARD, tasks.create_rotation_task(), 24),
        (tasks.RECURRENT, tasks.create_rotation_task(), 19),
        (tasks.create_network((), recurrent=True), tasks.create_serial_rotation_task(), 15),
    ],
)
def test_most_seeds_learn_the_rotation(model, task, size):
    method_result = gajax.compare(
        model,
        task.data,
        bounds=GENE,
        holdout=tasks.HOLDOUT_FRACTION,
        methods={"GA2": gajax.GA(generations=200)},
        success=tasks.create_success_test(model, task),
        seeds=16,
    )["GA2"]
    assert len(method_result.runs[0].params) == size
    assert method_result.success_rate > 0.5
    # The test of success must read the weights as the network does.
    measured = np.transpose([task.data[name] for name in tasks.OUTPUTS])
    squared_errors = (
        tasks.compute_outputs(model, method_result.runs[0].params, task.inputs) - measured
    ) ** 2
    assert np.nanmean(squared_errors[: len(squared_errors) * 2 // 3]) == pytest.approx(
        method_result.losses[0]
    )


def test_rotation_task_matches_paper():
    task = tasks.create_rotation_task()
    np.testing.assert_array_equal(task.target_bits, task.inputs[:, [2, 0, 1]])
    assert len(np.unique(task.inputs[64:], axis=0)) == 8


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "signal"),
    [
        (systems.FM_CASCADE, systems.compute_fm_cascade),
        (systems.FM_PARALLEL, systems.compute_fm_parallel),
    ],
)
def test_most_seeds_match_the_fm_signals(model, signal):
    limit = 1.5 * systems.NOISE_VARIANCE
    runs = run_ga(
        model, systems.simulate_fm_data(signal, 0), gajax.GA(target=limit), 1000, 8, signals.GENE
    )
    assert sum(run.loss <= limit for run in runs) > 4


@pytest.mark.slow
def test_population_error_increases_are_counted():
    data = theory.simulate_noise_free_data(theory.TRUTH)
    assert theory.count_error_increases(VARIANTS["conventional"], data, 2, 40) == 2


@pytest.mark.parametrize("name", ["full", "quick"])
def test_each_config_covers_every_study(name):
    config = tomllib.loads((CONFIG_DIRECTORY / f"{name}.toml").read_text())
    assert set(config) == {"all", *STUDIES}


@pytest.mark.slow
def test_cli_writes_figures_and_appends_results(tmp_path):
    for study in ("rates", "fig5"):
        main([study, "--quick", "--out", str(tmp_path)])
        assert (tmp_path / f"paper-{study}.png").read_bytes().startswith(b"\x89PNG")
    results = json.loads((tmp_path / "results.json").read_text())
    assert list(results) == ["rates", "fig5"]
    assert results["fig5"]["first rate"]["paper"] == 154027
