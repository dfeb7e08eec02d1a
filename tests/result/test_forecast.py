import numpy as np
import pytest
from cases import ARX, EXACT_DATA, simulate_arx

import gajax

HIDDEN = "x[k] = a*x[k-1] + b*u[k-1]; y[k] = x[k]^3; x[0] = x0"


def create_cubed_data(start):
    return {
        "u": EXACT_DATA["u"],
        "y": np.array(simulate_arx(0.5, 1.5, EXACT_DATA["u"], start)) ** 3,
    }


def test_simulate_applies_column_mapping_and_returns_row_per_input():
    fit = gajax.fit(
        ARX,
        {"in": EXACT_DATA["u"], "out": EXACT_DATA["y"]},
        columns={"u": "in", "y": "out"},
        holdout=0.3,
    )
    frame = fit.simulate({"in": [1, 0, 2, 5], "out": [4, 0, 0, 0]})
    assert list(frame.columns) == ["y"]
    np.testing.assert_allclose(frame["y"], [4, 3.5, 1.75, 3.875])
    np.testing.assert_allclose(
        fit.simulate({"in": [1, 0, 2]}, initial="rest")["y"], [0, 1.5, 0.75], atol=1e-12
    )
    with pytest.raises(ValueError, match=r"'y' is missing in row 0.*initial='rest'"):
        fit.simulate({"in": [1, 0, 2]})


def test_column_named_like_parameter_is_ignored():
    fit = gajax.fit(ARX, EXACT_DATA)
    np.testing.assert_allclose(
        fit.simulate(EXACT_DATA | {"a": np.zeros(8)})["y"], EXACT_DATA["y"], atol=1e-9
    )


@pytest.mark.slow
@pytest.mark.parametrize("per_experiment", [False, True])
def test_warmup_refits_only_initial_state_from_warmup_rows(per_experiment):
    fit = gajax.fit(
        HIDDEN, create_cubed_data(1), bounds={"x0": gajax.Param(per_experiment=per_experiment)}
    )
    experiments = [create_cubed_data(-4), create_cubed_data(7)]
    corrupted_experiments = [
        data | {"y": np.where(np.arange(8) < 3, data["y"], 99)} for data in experiments
    ]
    predicted = fit.simulate(corrupted_experiments, warmup=3)["y"]
    np.testing.assert_allclose(
        predicted, np.concatenate([data["y"] for data in experiments]), atol=1e-6
    )
    with pytest.raises(ValueError, match="Increase warmup"):
        fit.simulate({"u": EXACT_DATA["u"]}, warmup=3)


@pytest.mark.slow
def test_sparse_data_is_integrated_with_step_size_of_fit():
    t = np.linspace(0, 2, 300)
    fit = gajax.fit("dy/dt = -r*y", {"t": t, "y": np.exp(-3 * t)})
    assert fit.simulate({"t": [0, 2], "y": [1, np.nan]})["y"][1] == pytest.approx(np.exp(-6))
