"""Estimates, statuses, inputs and files of `fit_each`, with one compiled decay model."""

import json
import threading
import warnings
import zipfile

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy.optimize import curve_fit

import gajax
from gajax.cli import main
from gajax.inference.batched.solutions import BatchSolutions
from gajax.pipeline import batch_chunks
from gajax.pipeline.batch_solve import BatchSolver

MODEL = "y = a*exp(-r*t) + c"
T = np.linspace(0, 4, 24)


def compute_decay(t, a, r, c):
    return a * np.exp(-r * t) + c


def create_datasets(count, seed=0):
    random = np.random.default_rng(seed)
    truth = random.uniform([[1], [0.7], [-1]], [[5], [3], [1]], (3, count))
    return truth, compute_decay(T, *truth[..., None]) + 0.03 * random.standard_normal(
        (count, len(T))
    )


TRUTH, Y = create_datasets(12)


@pytest.fixture(scope="module")
def fits():
    return gajax.fit_each(MODEL, {"t": T, "y": Y})


def to_matrix(fits):
    return fits.to_frame().drop(columns="status").to_numpy()


def test_estimates_and_errors_match_scipy(fits):
    errors = []
    for index, y in enumerate(Y):
        expected, covariance = curve_fit(compute_decay, T, y, TRUTH[:, index], ftol=1e-14)
        actual = [fits.params[name][index] for name in "arc"]
        assert np.abs((actual - expected) / np.sqrt(covariance.diagonal())).max() < 1e-3
        assert fits.loss[index] == pytest.approx(np.mean((compute_decay(T, *expected) - y) ** 2))
        errors.append([fits.stderr[name][index] for name in "arc"] / np.sqrt(covariance.diagonal()))
    # One data set in twenty is classified as having noise proportional to the output.
    assert np.isclose(errors, 1, rtol=1e-3).all(axis=1).sum() >= 10
    assert fits.ok.all()


def test_intervals_cover_the_truth():
    truth, y = create_datasets(2000, seed=1)
    intervals = gajax.fit_each(MODEL, {"t": T, "y": y}).intervals()
    for name, true_values in zip("arc", truth, strict=True):
        lower, upper = intervals[name]
        assert 0.93 < np.mean((lower < true_values) & (true_values < upper)) < 0.97


def test_proportional_noise_widens_errors_as_in_fit():
    noise = np.random.default_rng(2).lognormal(0, 0.02, (6, len(T)))
    fits = gajax.fit_each(MODEL, {"t": T, "y": compute_decay(T, 5, 1, 0.2) * noise})
    classical_errors = [fit.uncertainty("classical").stderr["a"] for fit in fits]
    assert np.max(fits.stderr["a"] / classical_errors) > 1.5
    intervals = np.transpose(fits.intervals()["a"])
    np.testing.assert_allclose(intervals, [fit.intervals()["a"] for fit in fits], rtol=1e-5)


def test_results_scale_with_units_of_each_dataset(fits):
    output_scale, time_scale = 10.0 ** np.arange(-18, 18, 3), 10.0 ** np.arange(6, -6, -1)
    scaled_fits = gajax.fit_each(
        MODEL, {"t": T * time_scale[:, None], "y": Y * output_scale[:, None]}
    )
    np.testing.assert_allclose(scaled_fits.params["r"] * time_scale, fits.params["r"], rtol=1e-4)
    np.testing.assert_allclose(scaled_fits.stderr["a"] / output_scale, fits.stderr["a"], rtol=1e-3)


def test_result_is_bitwise_independent_of_other_datasets(fits):
    random = np.random.default_rng(3)
    batch = np.vstack([create_datasets(150, seed=4)[1] * 1e6, random.standard_normal((50, len(T)))])
    batch[::7], batch[3, 5] = np.nan, np.inf
    indices = random.permutation(len(batch))[: len(Y)]
    batch[indices] = Y
    batch_results = to_matrix(gajax.fit_each(MODEL, {"t": T, "y": batch}))
    np.testing.assert_array_equal(batch_results[indices], to_matrix(fits))
    single_result = gajax.fit_each(MODEL, {"t": T, "y": Y[5]})
    assert single_result.shape == ()
    np.testing.assert_array_equal(to_matrix(single_result)[0], to_matrix(fits)[5])


def test_status_identifies_each_failure():
    y, t = Y[:8].copy(), np.tile(T, (8, 1))
    y[0], y[1, 2:], y[2, 3], t[3, 4] = np.nan, np.nan, np.inf, np.nan
    y[4] = 2 + 0.03 * np.random.default_rng(0).standard_normal(len(T))
    y[5] += compute_decay(T, 8, 1, 0)
    y[6, [0, 7, 23]] = np.nan
    fits = gajax.fit_each(MODEL, {"t": t, "y": y}, bounds={"a": (None, 7)})
    kinds = [status.partition(":")[0] for status in fits.status]
    assert kinds[:5] == ["too few samples"] * 2 + ["bad data"] * 2 + ["not fixed"]
    assert list(fits.status[5:]) == ["at a bound: a", "ok", "ok"]
    assert fits.ok.tolist() == [False] * 6 + [True] * 2
    assert np.isnan(fits.params["r"][:4]).all()
    assert fits.stderr["r"][4] == np.inf
    with pytest.raises(ValueError, match="'t' is missing in row 4 of data set 3"):
        fits[3]
    with pytest.raises(ValueError, match="too few samples"):
        fits[1]


def test_masked_integer_image_preserves_shape(fits):
    counts = np.round(1000 * Y + 2000).astype(np.uint16).reshape(3, 4, -1)
    masked_counts = np.ma.masked_array(counts, np.zeros(counts.shape, bool))
    masked_counts[2, 3] = np.ma.masked
    image = gajax.fit_each(MODEL, {"t": T, "y": masked_counts})
    assert image.loss.shape == image.ok.shape == image.shape == (3, 4)
    np.testing.assert_allclose(image.params["r"].ravel()[:-1], fits.params["r"][:-1], rtol=2e-3)
    assert image.status[2, 3] == "too few samples"
    assert image.to_frame().loc[(1, 2), "r"] == image.params["r"][1, 2]
    pixel_fit = image[1, -2]
    assert pixel_fit.params == {name: values[1, 2] for name, values in image.params.items()}
    assert pixel_fit.stderr["r"] == pytest.approx(image.stderr["r"][1, 2], rel=1e-3)
    assert pixel_fit.simulate({"t": [0.0]})["y"][0] == pytest.approx(
        pixel_fit.params["a"] + pixel_fit.params["c"]
    )
    with pytest.raises(IndexError, match="one index for each axis"):
        image[1]
    assert sum(len(axes.images) for axes in image.plot(Figure()).axes) == 4


def create_long_table():
    wells = np.repeat([f"=A{n}" for n in range(len(Y))], len(T))
    return pd.DataFrame({"well": wells, "t": np.tile(T, len(Y)), "y": Y.ravel()})


def test_by_splits_datasets_and_invalid_cell_affects_only_one(fits, tmp_path):
    table = create_long_table().astype({"y": object}).sort_values("t", kind="stable")
    table.loc[30, "y"] = "error"
    table.to_csv(tmp_path / "plate.csv", index=False)
    plate = gajax.fit_each(MODEL, tmp_path / "plate.csv", by="well")
    assert plate.status[1] == "bad data"
    np.testing.assert_allclose(
        np.delete(to_matrix(plate), 1, 0), np.delete(to_matrix(fits), 1, 0), 1e-6
    )
    assert plate["=A2"].params["r"] == plate.params["r"][2]
    with pytest.raises(ValueError, match=r"'error' in line \d+ of .*plate\.csv"):
        plate["=A1"]
    for _ in range(2):
        plate.to_csv(tmp_path / "fits.csv")
    assert pd.read_csv(tmp_path / "fits.csv")["well"][0] == "'=A0"
    with pytest.raises(ValueError, match="is not overwritten"):
        plate.to_csv(tmp_path / "plate.csv")


def test_files_may_differ_in_length(tmp_path):
    paths = [tmp_path / f"{n}.csv" for n in range(4)]
    for path, y, rows in zip(paths, Y, (24, 13, 20), strict=False):
        pd.DataFrame({"t": T, "y": y})[:rows].to_csv(path, index=False)
    paths[3].write_text("")
    result = gajax.fit_each(MODEL, paths)
    assert result.to_frame().index.tolist() == list(map(str, paths))
    assert result.status[3] == "bad data"
    expected = curve_fit(compute_decay, T[:13], Y[1, :13], TRUTH[:, 1])[0]
    assert result.params["r"][1] == pytest.approx(expected[1], rel=1e-4)
    padded_fits = gajax.fit_each(MODEL, {"t": T, "y": [Y[0], Y[1, :13]]})
    np.testing.assert_allclose(to_matrix(padded_fits), to_matrix(result)[:2], rtol=1e-6)
    with pytest.raises(ValueError, match=r"absent\.csv"):
        gajax.fit_each(MODEL, [*paths, tmp_path / "absent.csv"])


def test_wide_table_has_one_dataset_per_row(fits):
    table = pd.DataFrame(Y, columns=[repr(t) for t in T.tolist()]).astype(object)
    table.insert(0, "name", list("abcdefghijkl"))
    table.iloc[0, 3] = "oops"
    for t in T, "header":
        result = gajax.fit_each(MODEL, table, wide={"y": "0.0:4.0", "t": t}, by="name")
        np.testing.assert_array_equal(to_matrix(result)[1:], to_matrix(fits)[1:])
        assert result.to_frame().loc["a", "status"] == "bad data"


def test_weights_apply_per_dataset(fits):
    weights = np.ones_like(Y)
    weights[0, 5], weights[1, 0] = 0, -1
    corrupted_y = np.where(weights == 0, 100, Y)
    result = gajax.fit_each(MODEL, {"t": T, "y": corrupted_y}, weights=weights)
    expected = curve_fit(compute_decay, np.delete(T, 5), np.delete(Y[0], 5), TRUTH[:, 0])[0]
    assert result.params["r"][0] == pytest.approx(expected[1], rel=1e-4)
    assert result.status[1] == "bad data"
    np.testing.assert_array_equal(to_matrix(result)[2:], to_matrix(fits)[2:])


def test_xarray_input_returns_labeled_arrays(fits, tmp_path):
    xarray = pytest.importorskip("xarray")
    coords = {"time": T, "row": list("abc"), "col": [10, 20, 30, 40]}
    stack = xarray.DataArray(Y.T.reshape(-1, 3, 4), coords, name="signal")
    gajax.fit_each(MODEL, stack, columns={"t": "time"}).save(tmp_path / "stack.gajax")
    result = gajax.load(tmp_path / "stack.gajax")
    assert result.params["r"].dims == ("row", "col")
    assert result.params["r"].sel(row="b", col=30) == fits.params["r"][6]
    assert result.ok.all()


def test_saved_result_round_trips_and_rejects_corruption(fits, tmp_path):
    fits.save(path := tmp_path / "all.gajax")
    loaded_fits = gajax.load(path)
    pd.testing.assert_frame_equal(loaded_fits.to_frame(), fits.to_frame())
    assert str(loaded_fits) == str(fits)
    assert loaded_fits[3].params == fits[3].params
    loaded_fits[3].save(tmp_path / "one.gajax")
    assert gajax.load(tmp_path / "one.gajax").params == fits[3].params

    with (
        zipfile.ZipFile(path) as source,
        zipfile.ZipFile(tmp_path / "bad.gajax", "w") as corrupted_archive,
    ):
        corrupted_archive.writestr(
            "result.json", source.read("result.json").replace(b'"<f8"', b'"|O"')
        )
        corrupted_archive.writestr("arrays.bin", source.read("arrays.bin"))
    (tmp_path / "short.gajax").write_bytes(path.read_bytes()[:-200])
    for name in "bad.gajax", "short.gajax":
        with pytest.raises(ValueError, match="corrupt"):
            gajax.load(tmp_path / name)


@pytest.mark.allows_fit_warnings
@pytest.mark.slow
def test_interrupted_job_resumes_from_checkpoint(tmp_path, monkeypatch):
    data, path = {"t": T, "y": create_datasets(200)[1]}, tmp_path / "job.gajax"
    uninterrupted_fits = gajax.fit_each(MODEL, data)
    monkeypatch.setattr(batch_chunks, "_MAX_DATASETS", 32)
    solved_indices, original_solve, has_stored = [], BatchSolver.solve_chunk, threading.Event()

    def solve_or_interrupt(solver, chunk, device):
        if chunk.indices[0] > 0 and has_stored.wait(60):
            raise KeyboardInterrupt
        return original_solve(solver, chunk, device)

    def record_assignment(solutions, indices, subset, assign=BatchSolutions.assign_subset):
        assign(solutions, indices, subset)
        solved_indices.extend(indices)
        has_stored.set()

    monkeypatch.setattr(BatchSolutions, "assign_subset", record_assignment)
    with monkeypatch.context() as patch:
        patch.setattr(BatchSolver, "solve_chunk", solve_or_interrupt)
        with pytest.raises(gajax.Interrupted) as interrupt:
            gajax.fit_each(MODEL, data, checkpoint=path)
    unfinished_count = interrupt.value.result.counts()["unfinished"]
    assert 0 < unfinished_count < 200
    assert gajax.load(path).counts()["unfinished"] == unfinished_count

    with pytest.raises(ValueError, match="the data differ"):
        gajax.fit_each(MODEL, {"t": T, "y": data["y"] + 1e-9}, checkpoint=path)
    with pytest.raises(ValueError, match="bounds was None"):
        gajax.fit_each(MODEL, data, bounds={"r": (0, 9)}, checkpoint=path)
    solved_indices.clear()
    resumed_fits = gajax.fit_each(MODEL, data, checkpoint=path)
    assert len(solved_indices) == unfinished_count
    np.testing.assert_array_equal(to_matrix(resumed_fits), to_matrix(uninterrupted_fits))
    assert gajax.load(path)[199].params == uninterrupted_fits[199].params


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ({"t": T, "y": Y.T}, {}, "samples along the last axis"),
        ({"t": T, "y": Y[:0]}, {}, "no data sets"),
        ({"t": T, "z": Y}, {}, "'y'"),
        (create_long_table(), {}, "with by="),
        (create_long_table(), {"by": "plate"}, "no column 'plate'"),
        (create_long_table(), {"wide": {"y": "y:t"}}, "comes after"),
        (Y, {}, "dict of arrays"),
        ({"t": T, "y": Y}, {"along": "t"}, "only to xarray"),
        ({"t": T, "y": Y}, {"effort": 0}, "effort must be"),
        ({"t": T, "y": Y}, {"bounds": 1}, "0 are free"),
        ({"t": T, "y": Y}, {"weights": -1}, "must be >= 0"),
        ({"t": T, "y": Y}, {"guess": {"q": 1}}, "guess must be"),
        ({"t": T, "y": Y * np.inf}, {}, "is -?inf in row 0"),
        ({"t": np.arange(1e6), "y": np.ones(10**6)}, {}, "Call fit on each"),
    ],
)
def test_invalid_inputs_raise(data, options, message):
    with warnings.catch_warnings(action="error"), pytest.raises(ValueError, match=message):
        gajax.fit_each(MODEL, data, **options)


def test_cli_fits_and_reports_wide_table(fits, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame(Y).add_prefix("s").to_csv("wide.csv", index_label="cell")
    wide_flags = ["--wide", "y=s0:s23", "--wide", f"t={','.join(map(str, T))}", "--by", "cell"]
    assert main(["each", MODEL, "wide.csv", *wide_flags, "--out", "all.gajax", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["params"]["r"] == pytest.approx(fits.params["r"])
    assert main(["report", "all.gajax", "--out", "fits.csv", "--out", "fits.png"]) == 0
    assert "12  ok" in capsys.readouterr().out
    np.testing.assert_allclose(pd.read_csv("fits.csv")["r"], fits.params["r"])
    assert (tmp_path / "fits.png").stat().st_size > 10_000
    assert main(["each", MODEL, "wide.csv", *wide_flags, "--out", "wide.csv"]) == 2
    assert main(["each", MODEL, "wide.csv"]) == 2
    assert "with --by" in capsys.readouterr().err


@pytest.mark.slow
def test_subprocess_result_is_bitwise_equal(fits):
    dask = pytest.importorskip("dask")
    job = dask.delayed(gajax.fit_each)(MODEL, {"t": T, "y": Y[4:]})
    subprocess_fits = job.compute(scheduler="processes", num_workers=1)
    np.testing.assert_array_equal(to_matrix(subprocess_fits), to_matrix(fits)[4:])
