"""Long-form data, with one row per measurement, compared with the equivalent wide form."""

import json

import numpy as np
import pandas as pd
import pytest

import gajax
from gajax.cli import main
from gajax.data import load_experiments
from gajax.objective import Setup
from gajax.pipeline.context import read_problem

LONG = ("what", "value")
CHAIN = "dA/dt = -a*A; dB/dt = a*A - b*B"
WIDE = pd.DataFrame({"t": [0, 1, 2, 4], "A": [5, 2.5, 1.2, 0.3], "B": [1, 3.1, 3.6, 3.2]})
STACKED = WIDE.melt("t", var_name="what")


def test_numeric_names_become_columns_with_censoring():
    data = {"t": [0, 0, 1, 2], "id": [1.0, 2.0, None, 1.0], "DV": ["3", "<1", ".", "4"]}
    (table,) = load_experiments(data, long=("id", "DV"), columns={"C": "1"})
    np.testing.assert_equal(table.numbers("C"), [3, np.nan, np.nan, 4])
    np.testing.assert_equal(table.censored("2"), ([np.nan, 1, np.nan, np.nan], [0, -1, 0, 0]))


def test_long_and_wide_forms_have_equal_loss():
    values = np.array([[0.7, 0.2]])
    wide_problem = read_problem(Setup(model=CHAIN), WIDE)
    long_problem = read_problem(Setup(model=CHAIN, long=LONG), STACKED)
    assert long_problem.score_candidates(values) == pytest.approx(
        wide_problem.score_candidates(values), rel=1e-12
    )
    assert (long_problem.description.skipped, long_problem.description.unused_columns) == (0, ())


@pytest.mark.slow
def test_cli_fits_saves_replays_and_simulates_in_file_order(tmp_path, capsys):
    STACKED.to_csv(path := tmp_path / "long.csv", index=False)
    output_path = str(tmp_path / "long.gajax")
    assert (
        main(["fit", CHAIN, str(path), "--long", "what,value", "--json", "--out", output_path]) == 0
    )
    wide_fit = gajax.fit(CHAIN, WIDE)
    assert json.loads(capsys.readouterr().out)["params"] == pytest.approx(wide_fit.params, rel=1e-5)
    assert gajax.replay(output_path, data=path)
    expected = np.tile(wide_fit.simulate(WIDE)["B"], 2)
    assert gajax.load(output_path).simulate(path)["B"].to_numpy() == pytest.approx(
        expected, rel=1e-5
    )


@pytest.mark.parametrize(
    ("model", "data", "long", "message"),
    [
        (CHAIN, STACKED, "what", "long must name two columns"),
        (CHAIN, STACKED.replace({"what": {"B": ""}}), LONG, "'what' is empty in row 4"),
        (CHAIN, STACKED.replace({"what": {"B": "t"}}), LONG, "name 't', which is also a column"),
        (CHAIN, STACKED.replace({"value": {3.6: "high"}}), LONG, "'B' has 'high' in row 6"),
        (CHAIN, pd.concat([STACKED, STACKED]), LONG, "split the experiments with by="),
        ("A[k] = a*A[k-1]", STACKED, LONG, "cannot read data in long form"),
    ],
)
def test_invalid_long_form_data_raises(model, data, long, message):
    with pytest.raises(ValueError, match=message):
        gajax.fit(model, data, long=long)


@pytest.mark.parametrize("typo", ["b", "B.", "\N{FULLWIDTH LATIN CAPITAL LETTER B}"])
def test_inconsistently_spelled_name_warns(typo):
    data = STACKED.assign(what=[*"AAAABB", typo, "B"])
    (warning,) = read_problem(Setup(model=CHAIN.replace("b*", "r*"), long=LONG), data).warnings
    assert f"{typo!r} looks like 'B'" in warning
