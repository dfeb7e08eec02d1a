from dataclasses import replace

import pytest
from cases import NOISY
from runs import fit_arx

import gajax
from gajax.storage import run_state


@pytest.mark.allows_fit_warnings
def test_time_budget_replays_recorded_step_counts():
    fit = fit_arx(method=gajax.Hybrid(seconds=0.2))
    assert {run.stop_reason for run in fit.runs} == {"time budget used"}
    replay = gajax.replay(fit)
    assert [run.steps for run in replay.fit.runs] == [run.steps for run in fit.runs]
    assert str(replay) == "The bits match, in all 3 runs."


def test_replay_reports_one_ulp_difference_and_changed_version(monkeypatch):
    fit = fit_arx(30)
    perturbed_run = replace(fit.runs[2], loss=fit.runs[2].loss * (1 + 2**-52))
    monkeypatch.setattr(run_state, "__version__", "9.9")
    replay = gajax.replay(replace(fit, runs=(*fit.runs[:2], perturbed_run)))
    assert not replay
    assert "differ in 1 of 3 runs:\n  run 2 differs in loss" in str(replay)
    assert replay.differences == (f"gajax was {gajax.__version__!r}, and is now '9.9'",)


def test_replay_reports_changed_data():
    replay = gajax.replay(fit_arx(30), data=NOISY | {"y": [*NOISY["y"][:7], 1.0]})
    assert not replay.matches
    assert replay.differences == (
        "the data's 'y' in the data was -0.859375 in row 7, and is now 1.0",
    )
