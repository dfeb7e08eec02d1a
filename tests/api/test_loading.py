import json
import random
import zipfile

import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from cases import ARX, LINE_DATA, NOISY, B
from matplotlib.figure import Figure
from runs import describe_fit, fit_arx

import gajax
from gajax.pipeline import calibration


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.gajax"


def create_linear_model(gain):
    return gajax.Model(lambda p, state, inputs: (state, gain * p["a"] * inputs["x"]), ["a"])


def test_save_load_round_trip_is_byte_identical(path, tmp_path):
    fit = fit_arx()
    fit.save(path)
    loaded_fit = gajax.load(path)
    loaded_fit.save(tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == path.read_bytes()
    assert describe_fit(loaded_fit) == describe_fit(fit)
    assert {type(value) for value in [loaded_fit.loss, *loaded_fit.params.values()]} == {float}
    assert loaded_fit.method == gajax.Hybrid()


@pytest.mark.allows_fit_warnings
def test_failed_seed_is_saved_as_strict_json(path):
    small_ga = gajax.GA(population=4, parents=2, generations=1)
    fit = gajax.fit("y = sqrt(a)*x", LINE_DATA, bounds={"a": (-9, 1)}, method=small_ga)
    assert any(run.failed for run in fit.runs)
    fit.save(path)
    json.loads(zipfile.ZipFile(path).read("result.json"), parse_constant=pytest.fail)
    assert describe_fit(gajax.load(path)) == describe_fit(fit)


def test_saved_fit_is_self_contained_and_omits_unused_columns(path, tmp_path):
    table = pd.DataFrame(NOISY).rename(columns={"u": "Heater (W)"})
    table = table.assign(who="Ada Lovelace", salary=123456.789, w=[1, 2] * 4, batch=[7] * 8)
    table.to_csv(tmp_path / "run.csv", index=False)
    options = {"columns": {"u": "Heater (W)"}, "weights": "w", "by": "batch", "rows": slice(1, 8)}
    fit = fit_arx(data=tmp_path / "run.csv", **options)
    (tmp_path / "run.csv").unlink()
    fit.save(path)
    loaded_fit = gajax.load(path)
    assert str(loaded_fit) == str(fit)
    assert loaded_fit.problem.description == fit.description
    assert loaded_fit.simulate(table).equals(fit.simulate(table))
    assert loaded_fit.uncertainty("classical").stderr == fit.uncertainty("classical").stderr
    assert loaded_fit.plot(Figure()).axes
    assert gajax.replay(path)
    for secret in (b"Lovelace", np.float64(123456.789).tobytes(), str(tmp_path).encode()):
        assert secret not in path.read_bytes()


def test_save_ignores_later_mutation_of_data_and_bounds(path):
    data, bounds = {name: np.array(column, float) for name, column in NOISY.items()}, dict(B)
    fit = fit_arx(data=data, bounds=bounds)
    data["y"] *= 2
    bounds["a"] = 0
    fit.save(path)
    assert gajax.replay(path, data=NOISY).differences == ()
    assert gajax.replay(path)


@pytest.mark.slow
def test_resume_skips_calibration_with_saved_resolved_options(path, monkeypatch):
    fit = fit_arx(loss="huber")
    fit.save(path)
    monkeypatch.setattr(calibration, "run_calibration_fit", pytest.fail)
    assert describe_fit(fit_arx(loss="huber", checkpoint=path)) == describe_fit(fit)


@pytest.mark.slow
def test_loaded_python_model_prints_but_requires_model_to_simulate(path):
    fit = gajax.fit(
        create_linear_model(1.0),
        LINE_DATA,
        bounds={"a": (0, 5)},
        method=gajax.GA(generations=5),
        seeds=1,
    )
    fit.save(path)
    assert str(gajax.load(path)) == str(fit)
    for operation in (lambda: gajax.load(path).simulate(LINE_DATA), lambda: gajax.replay(path)):
        with pytest.raises(ValueError, match=r"Python code.*model="):
            operation()
    assert (
        gajax.load(path, model=create_linear_model(1.0))
        .simulate(LINE_DATA)
        .equals(fit.simulate(LINE_DATA))
    )
    with pytest.raises(ValueError, match="the model gave a loss of"):
        gajax.load(path, model=create_linear_model(2.0))


@pytest.mark.slow
def test_network_is_saved_and_optimizer_must_be_resupplied(path):
    network, method = (
        gajax.Network(hidden=(), output_lags=1),
        gajax.Gradient(optax.sgd, 0.1, steps=5),
    )
    fit = gajax.fit(network, NOISY, method=method, seeds=1)
    fit.save(path)
    assert gajax.load(path).simulate(NOISY).equals(fit.simulate(NOISY))
    assert str(gajax.load(path).method) == str(method)
    with pytest.raises(ValueError, match=r"Gradient.*method="):
        gajax.replay(path)
    extended_method = gajax.Gradient(optax.sgd, 0.1, steps=9)
    uninterrupted_fit = gajax.fit(network, NOISY, method=extended_method, seeds=1)
    assert describe_fit(gajax.resume(path, method=extended_method)) == describe_fit(
        uninterrupted_fit
    )


def test_minimize_saves_and_resumes(path):
    def run_minimize(generations, **options):
        method = gajax.GA(generations=generations)
        return gajax.minimize(
            lambda p: jnp.abs(p["a"] - 1), {"a": (-4, 4)}, method=method, **options
        )

    assert describe_fit(run_minimize(2, checkpoint=path)) == describe_fit(gajax.load(path))
    assert describe_fit(run_minimize(9, checkpoint=path)) == describe_fit(run_minimize(9))


def iterate_entries(node):
    keys = node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    for key in keys:
        yield node, key
        yield from iterate_entries(node[key])


def corrupt_bytes(file_bytes, rng):
    offset = rng.randrange(len(file_bytes))
    return file_bytes[:offset] + rng.choice(
        [b"", rng.randbytes(rng.randint(1, 4)) + file_bytes[offset + 1 :]]
    )


def write_corrupted_document(path, text, arrays, rng):
    document = json.loads(text)
    entries = list(iterate_entries(document))
    (node, key), (source_node, source_key) = rng.choice(entries), rng.choice(entries)
    invalid_values = [
        None,
        -1,
        0,
        10**30,
        1e308,
        "",
        "__import__('os')",
        [],
        {},
        {"float": "nan"},
        True,
    ]
    node[key] = json.loads(
        json.dumps(rng.choice([source_node[source_key], rng.choice(invalid_values)]))
    )
    if rng.random() < 0.2:
        del node[key]
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("result.json", json.dumps(document))
        archive.writestr("arrays.bin", arrays)


@pytest.mark.slow
def test_fuzzed_file_loads_or_raises_error_with_file_name(path):
    fit_arx(20, seeds=2).save(path)
    file_bytes, rng, messages, loaded_count = path.read_bytes(), random.Random(0), [], 0
    with zipfile.ZipFile(path) as archive:
        text, arrays = archive.read("result.json"), archive.read("arrays.bin")
    for iteration in range(1500):
        if iteration % 3:
            write_corrupted_document(path, text, arrays, rng)
        else:
            path.write_bytes(corrupt_bytes(file_bytes, rng))
        try:
            loaded_count += bool(str(gajax.load(path)))
        except ValueError as error:
            messages.append(str(error))
    assert loaded_count > 50
    assert [message for message in messages if path.name not in message] == []


def test_load_reports_invalid_or_missing_file(tmp_path):
    (tmp_path / "data.csv").write_text(ARX)
    with pytest.raises(ValueError, match=r"data\.csv' is not a gajax result"):
        gajax.load(tmp_path / "data.csv")
    with pytest.raises(ValueError, match=r"Cannot open .*nothing"):
        gajax.load(tmp_path / "nothing")
