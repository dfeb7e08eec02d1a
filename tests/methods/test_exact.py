"""Exact arithmetic: the same losses and chromosomes on any machine."""

import os
import platform
import subprocess
import sys

import numpy as np
import pytest
from cases import ARX, NOISY

import gajax
from gajax.backend import placement

TEXT = "y[k] = a*y[k-1] - 0.1*b*y[k-2]^3 + c*u[k-1]*u[k] + 0.3 + d + 0.7; y[0] = 0.1*a + b"
DATA = {"u": np.arange(60) * 7 % 11 / 10 - 0.5, "y": np.arange(60) * 5 % 13 / 7 - 1}
GOLDEN = "0x1.1c78268e206f9p-2 0x1.1c675563e989bp-2 0x1.1d09eb883a887p-2"


def fit_exact_runs():
    method = gajax.GA(precision="exact", generations=60)
    return gajax.fit(TEXT, DATA, bounds=gajax.FixedPoint(2, 12), method=method, seeds=3).runs


def format_losses():
    return " ".join(run.loss.hex() for run in fit_exact_runs())


@pytest.mark.slow
def test_losses_are_bitwise_equal_to_python_loop():
    u, measured = DATA["u"].tolist(), DATA["y"].tolist()
    for run in fit_exact_runs():
        a, b, c, d = run.params.values()
        y, squared_error_sum = [0.1 * a + b] * 2, 0.0
        for k in range(2, 60):
            cube = y[-2] * y[-2] * y[-2]
            y.append(a * y[-1] - 0.1 * b * cube + c * u[k - 1] * u[k] + 0.3 + d + 0.7)
            squared_error_sum += 1 / 58 * ((y[-1] - measured[k]) * (y[-1] - measured[k]))
        assert run.loss == squared_error_sum


@pytest.mark.slow
@pytest.mark.parametrize("choices", [placement.CPU, placement.ACCELERATOR._replace(block=2)])
def test_losses_match_golden_values(choices, monkeypatch):
    monkeypatch.setattr(placement, "CPU", choices)
    assert format_losses() == GOLDEN


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the flag is for x86")
def test_losses_match_golden_values_without_fused_multiply_add():
    code = f"import runpy; print(runpy.run_path({__file__!r})['format_losses']())"
    flags = {"XLA_FLAGS": "--xla_cpu_max_isa=AVX", "PYTHONPATH": os.pathsep.join(sys.path)}
    output = subprocess.check_output(
        [sys.executable, "-c", code], env=os.environ | flags, text=True
    )
    assert output.strip() == GOLDEN


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("y = a*sin(u)", {}, "uses 'sin'"),
        ("y = u/a", {}, "uses '/'"),
        (ARX, {"loss": "mae"}, "loss is the mean absolute error"),
        (ARX, {"bounds": (0, 1)}, "power of two"),
    ],
)
def test_unsupported_exact_models_raise(model, options, message):
    options = {"bounds": gajax.FixedPoint(2, 9), "method": gajax.GA(precision="exact")} | options
    with pytest.raises(ValueError, match=message):
        gajax.fit(model, NOISY, **options)
