"""Smoke tests of the benchmarks that are slow or need a GPU."""

import pytest

from experiments.benchmarks import devices


def read_rows(capsys):
    lines = capsys.readouterr().out.strip().splitlines()[2:]
    return [line.strip("| ").split(" | ") for line in lines]


@pytest.mark.allows_fit_warnings
@pytest.mark.exhaustive
@pytest.mark.slow
def test_ga_table_has_speed_ratio_for_each_library(monkeypatch, capsys):
    monkeypatch.setattr(devices, "choose_generation_counts", lambda seeds, samples: (3, 3))
    devices.print_ga_table([("(4.1)", 1, 20), ("24 weights", 1, 64)])
    rows = read_rows(capsys)
    assert [row[0] for row in rows] == ["(4.1)", "24 weights"]
    assert all(cell.endswith("x)") for row in rows for cell in row[-2:])


@pytest.mark.allows_fit_warnings
@pytest.mark.exhaustive
@pytest.mark.slow
def test_gradient_table_compares_equal_losses(monkeypatch, capsys):
    monkeypatch.setattr(devices, "TRAINING_STEPS", 20)
    devices.print_gradient_table([("19 weights, recurrent", 2)])
    (row,) = read_rows(capsys)
    actual, expected = map(float, row[-1].split("/"))
    assert actual == pytest.approx(expected, rel=1e-3)
