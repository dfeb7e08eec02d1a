"""Files written by earlier releases load completely and resume with the same results."""

import json
import math
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from runs import describe_fit

import gajax
from gajax.api.load import restore_fit
from gajax.pipeline.context import advance_runs
from gajax.storage import archive

FORMAT_1 = Path(__file__).with_name("format-1")
EXPECTED = json.loads((FORMAT_1 / "expected.json").read_text())
FORMAT_2 = FORMAT_1.with_name("format-2")
EXPECTED_2 = json.loads((FORMAT_2 / "expected.json").read_text())
pytestmark = pytest.mark.filterwarnings("ignore:The run resumes on another platform")


@pytest.mark.parametrize(
    ("directory", "name"),
    [(FORMAT_1, name) for name in EXPECTED] + [(FORMAT_2, name) for name in EXPECTED_2],
    ids=lambda value: getattr(value, "name", value),
)
def test_released_format_loads_and_round_trips(directory, name, tmp_path):
    fit = gajax.load(directory / f"{name}.gajax")
    expected = json.loads((directory / "expected.json").read_text())[name]
    assert fit.params == expected["params"]
    assert fit.warnings == expected.get("warnings", fit.warnings)
    assert [run.loss for run in fit.runs] == pytest.approx(expected["run_losses"], rel=1e-12)
    assert [run.steps for run in fit.runs] == expected["run_steps"]
    assert {n: None if math.isnan(x) else x for n, x in fit.stderr.items()} == expected["stderr"]
    fit.save(tmp_path / "again")
    assert describe_fit(gajax.load(tmp_path / "again")) == describe_fit(fit)
    assert str(fit) and fit.plot(Figure()).axes  # noqa: PT018


def test_format_2_ragged_data_sets_keep_labels_and_read_errors(tmp_path):
    gajax.load(FORMAT_2 / "each_ragged.gajax").save(tmp_path / "upgraded.gajax")
    fits = gajax.load(tmp_path / "upgraded.gajax")
    assert fits.to_frame()["status"].to_dict() == {"a": "ok", "bé": "ok", "c": "bad data"}
    assert fits.params["r"][:2] == pytest.approx([1.000149, 0.9995], abs=1e-6)
    assert fits.collection.lengths.tolist() == [12, 9, 0]
    with pytest.raises(ValueError, match="'oops' in row 21"):
        fits["c"]


def test_format_2_fit_each_file_loads():
    expected = pd.read_csv(FORMAT_2 / "each_expected.csv", index_col=[0, 1])
    actual = gajax.load(FORMAT_2 / "each.gajax").to_frame()
    pd.testing.assert_frame_equal(actual, expected, check_dtype=False, check_categorical=False)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ga", "hybrid"])
def test_a_format_2_checkpoint_resumes(name):
    expected = EXPECTED_2[f"unfinished_{name}"]
    restored_fit = restore_fit(FORMAT_2 / f"unfinished_{name}.gajax", {}, None, None)
    last_steps = [step_count + 2 for step_count in expected["run_steps"]]
    _, runs = advance_runs(restored_fit.context, False, until=last_steps)
    assert [run.steps for run in runs] == last_steps
    assert [run.loss for run in runs] == pytest.approx(expected["run_losses"], rel=1e-9)


def test_an_old_ode_still_starts_at_its_first_row():
    fit = gajax.load(FORMAT_1 / "late_start.gajax")
    times = fit.problem.dataset.tables[0].numbers("t")
    assert fit.simulate({"t": times})["C"].tolist() == pytest.approx(
        EXPECTED["late_start"]["simulated"]
    )
    assert math.isfinite(fit.log_likelihood)


def test_resumed_ga_is_bitwise_equal_to_uninterrupted_run():
    extended_fit = gajax.resume(FORMAT_1 / "ga.gajax", method=gajax.GA(generations=90))
    assert {run.steps for run in extended_fit.runs} == {90}
    assert gajax.replay(extended_fit)


def test_an_unfinished_ga_keeps_its_pools(tmp_path):
    method = gajax.GA(generations=402_500)
    fit = gajax.resume(FORMAT_1 / "unfinished_ga.gajax", method=method, checkpoint=tmp_path / "a")
    assert (fit.params, fit.interrupted) == (EXPECTED["unfinished_ga"]["params"], False)
    assert [int(state.memory.generation) for state in fit.trail.states] == [402_500] * 2


def test_unfinished_hybrid_resumes_from_incumbent():
    restored_fit = restore_fit(FORMAT_1 / "unfinished_hybrid.gajax", {}, None, None)
    _, runs = advance_runs(restored_fit.context, False, until=[3742, 3896])
    assert [run.steps for run in runs] == [3742, 3896]
    assert np.all(
        np.array([run.loss for run in runs]) <= EXPECTED["unfinished_hybrid"]["run_losses"]
    )


def test_state_field_names_are_stable_and_keys_are_documented(tmp_path):
    gajax.load(FORMAT_1 / "ga.gajax").save(tmp_path / "a")
    names = "best best_error era_stalled errors generation pool stalled went_extinct"
    assert " ".join(archive.read_any_archive(tmp_path / "a").trail.states[0].memory) == names
    text = zipfile.ZipFile(tmp_path / "a").read("result.json").decode()
    page = (FORMAT_1.parents[2] / "docs" / "file-format.md").read_text("utf-8")
    content = json.loads(text)["content"]
    run_state, findings = content["trail"], content["findings"]
    sections = (
        content,
        run_state,
        run_state["job"],
        run_state["states"][0],
        findings,
        findings["runs"][0],
    )
    assert [name for section in sections for name in section if f"`{name}`" not in page] == []


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("part", ["formula", "data"])
def test_checksum_mismatch_raises(version, part, tmp_path):
    source = FORMAT_1 / "ga.gajax"
    if version == 2:
        gajax.load(source).save(source := tmp_path / "new")
    with (
        zipfile.ZipFile(source) as source_archive,
        zipfile.ZipFile(tmp_path / "spoilt", "w") as corrupted_archive,
    ):
        text, arrays = source_archive.read("result.json"), source_archive.read("arrays.bin")
        corrupted_archive.writestr(
            "result.json", text.replace(b"+ b*u", b"- b*u", part == "formula")
        )
        corrupted_archive.writestr(
            "arrays.bin", arrays if part == "formula" else b"\1" * 8 + arrays[8:]
        )
    with pytest.raises(ValueError, match="checksum"):
        gajax.load(tmp_path / "spoilt")
