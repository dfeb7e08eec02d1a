"""`rows=` and the block order of long-form data select what is scored, not what is simulated."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import lfilter

import gajax

TIMES = np.arange(48.0)
IS_DOSED = TIMES % 12 == 0
DOSES = np.where(IS_DOSED, 100.0, np.nan)
TRUTH = {"ke": 0.05, "V": 20}
BOLUS = "dA/dt = -ke*A; A(0) = 0; A += dose; C = A/V"
INFUSION = "dA/dt = rate - ke*A; A(0) = 0; C = A/V"
SINGLE_DOSE = "dA/dt = -ke*A; A(0) = 100; C = A/V"


def sum_doses(times, dose_times, is_trough=False):
    elapsed_time = np.subtract.outer(times, dose_times)
    return np.where(
        elapsed_time > 0 if is_trough else elapsed_time >= 0, 5 * np.exp(-0.05 * elapsed_time), 0
    ).sum(1)


def create_infusion_data():
    rates, decay = 10.0 * (TIMES % 12 < 3), np.exp(-0.05)
    amounts = lfilter([0, (1 - decay) / 0.05], [1, -decay], rates)
    return {"t": TIMES, "rate": rates, "C": amounts / 20}


BOLUS_DATA = {"t": TIMES, "dose": DOSES, "C": sum_doses(TIMES, TIMES[IS_DOSED])}
CASES = {
    "bolus": (BOLUS, BOLUS_DATA),
    "infusion": (INFUSION, create_infusion_data()),
    "single dose": (SINGLE_DOSE, {"t": TIMES, "C": sum_doses(TIMES, [0])}),
    "difference": (
        "A[k] = exp(-ke)*A[k-1] + u[k]; C[k] = A[k]/V",
        {"u": 100.0 * (TIMES % 12 == 1), "C": sum_doses(TIMES, TIMES[IS_DOSED] + 1)},
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_rows_before_selection_affect_state(name):
    model, data = CASES[name]
    fit = gajax.fit(model, data, rows=slice(36, None), seeds=2)
    assert fit.params == pytest.approx(TRUTH, rel=1e-4)
    assert (fit.description.scored, fit.description.skipped, fit.warnings) == (12, 0, [])
    for rows in slice(36, None), slice(5, 20):
        assert_allclose(fit.simulate(data, rows=rows)["C"], data["C"][rows], rtol=1e-4)


def test_rows_between_selected_rows_affect_state():
    fit = gajax.fit(BOLUS, BOLUS_DATA, rows=slice(1, None, 5), seeds=2)
    assert fit.params == pytest.approx(TRUTH, rel=1e-4)
    assert fit.description.scored == 10


def test_unselected_outputs_are_never_read():
    data = BOLUS_DATA | {"C": ["lost", *[1e6] * 35, *BOLUS_DATA["C"][36:]]}
    fit = gajax.fit(BOLUS, data, rows=slice(36, None), seeds=2)
    assert fit.params == pytest.approx(TRUTH, rel=1e-4)


def test_weights_holdout_and_saving_refer_to_the_selected_rows(tmp_path):
    options = {"rows": slice(36, None), "weights": np.arange(1.0, 13), "holdout": 0.25}
    fit = gajax.fit(BOLUS, BOLUS_DATA, seeds=2, **options)
    assert (fit.description.scored, fit.description.held_out) == (9, 3)
    fit.save(path := tmp_path / "fit.gajax")
    assert gajax.replay(path).fit.params == fit.params
    assert gajax.replay(path, data=BOLUS_DATA).fit.params == fit.params


@pytest.mark.slow
def test_first_row_starts_at_the_first_selected_row():
    model, data = CASES["single dose"]
    fit = gajax.fit(model, data, rows=slice(36, None), start_time="first_row", seeds=2)
    assert fit.params["V"] == pytest.approx(20 * np.exp(0.05 * 36), rel=1e-4)
    assert_allclose(fit.simulate(data, rows=slice(36, None))["C"], data["C"][36:], rtol=1e-4)


@pytest.mark.allows_fit_warnings
@pytest.mark.parametrize(
    ("rows", "start_time"), [(slice(12, None), 0), (slice(2), 0), (slice(44, None), 45)]
)
def test_initial_value_applies_at_time_zero_unless_offset_is_large(rows, start_time):
    data = {"t": TIMES + 1, "C": sum_doses(TIMES + 1, [0])}
    fit = gajax.fit("dC/dt = -ke*C; C(0) = C0", data, rows=rows, seeds=2)
    assert fit.params["C0"] == pytest.approx(5 * np.exp(-0.05 * start_time), rel=1e-4)


@pytest.mark.slow
def test_rows_before_time_decrease_are_separate_experiment():
    data = {name: np.tile(column, 2) for name, column in BOLUS_DATA.items()}
    fit = gajax.fit(BOLUS, data, rows=slice(84, None), seeds=2)
    assert fit.params == pytest.approx(TRUTH, rel=1e-4)


def test_an_unreadable_earlier_dose_is_an_error():
    data = BOLUS_DATA | {"dose": ["100 mg", *DOSES[1:]]}
    with pytest.raises(ValueError, match="'100 mg' in row 0"):
        gajax.fit(BOLUS, data, rows=slice(36, None))


@pytest.mark.slow
@pytest.mark.parametrize("is_table", [False, True])
def test_fit_each_keeps_earlier_doses(is_table):
    data = BOLUS_DATA | {"C": np.outer([1, 2], BOLUS_DATA["C"])}
    if is_table:
        data = [BOLUS_DATA | {"C": row} for row in data["C"]]
    fits = gajax.fit_each(BOLUS, data, rows=slice(36, None))
    assert_allclose(fits.params["V"], [20, 10], rtol=1e-4)


def create_long_blocks(is_trough):
    times = np.array([0, 1, 2, 4, 8, 12, 13, 14, 16, 20, 24.0])
    samples = pd.DataFrame({"t": times, "name": "C", "value": sum_doses(times, [0, 12], is_trough)})
    return [samples, pd.DataFrame({"t": [0, 12.0], "name": "dose", "value": 100.0})]


@pytest.mark.allows_fit_warnings
@pytest.mark.parametrize("is_trough", [True, False])
@pytest.mark.parametrize("direction", [1, -1])
def test_block_order_does_not_change_fit_and_simultaneous_dose_warns(direction, is_trough):
    data = pd.concat(create_long_blocks(is_trough)[::direction])
    fit = gajax.fit(BOLUS, data, long=("name", "value"), seeds=2)
    assert fit.params == pytest.approx(TRUTH, rel=1e-4)
    (warning,) = fit.warnings
    assert "at the time of a dose" in warning
    is_sample = (data["name"] == "C").to_numpy()
    assert_allclose(fit.simulate(data)["C"][is_sample], data["value"][is_sample], atol=1e-4)


def test_a_chronological_file_keeps_its_order_without_a_warning():
    data = pd.concat(create_long_blocks(is_trough=True)).sort_values("t", kind="stable")
    fit = gajax.fit(BOLUS, data, long=("name", "value"), seeds=2)
    assert (fit.params, fit.warnings) == (pytest.approx(TRUTH, rel=1e-4), [])


@pytest.mark.allows_fit_warnings
def test_selecting_a_block_of_samples_keeps_the_doses():
    data = pd.concat(create_long_blocks(is_trough=True))
    fit = gajax.fit(BOLUS, data, long=("name", "value"), rows=slice(6, 11), seeds=2)
    assert fit.params == pytest.approx(TRUTH, rel=1e-4)
    assert_array_equal(fit.findings.curves.traces[0].x, [13, 14, 16, 20, 24])
