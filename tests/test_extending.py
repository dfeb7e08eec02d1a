"""The custom loss, method and integrator of docs/extending.md, across the API."""

import re
from pathlib import Path

import numpy as np
import pytest
from runs import describe_fit
from scipy import optimize

import gajax

PAGE = (Path(__file__).parent.parent / "docs" / "extending.md").read_text("utf-8")
T = np.linspace(0, 4, 40)
DATA = {"t": T, "y": np.random.default_rng(0).normal(3 * np.exp(-0.7 * T), 0.05)}
MODEL = "y = a*exp(-r*t)"


@pytest.fixture(scope="module")
def page():
    """Return the namespace that the page's examples define, without running their fits."""
    namespace = {}
    for code in re.findall(r"^```python\n(.*?)^```", PAGE, re.S | re.M):
        exec(code.split("\nfit = ")[0], namespace)
    return namespace


@pytest.mark.allows_fit_warnings
@pytest.mark.slow
def test_custom_loss_supports_checkpoint_replay_and_compare(page, tmp_path):
    loss = page["log_cosh"]
    fit = gajax.fit(MODEL, DATA, loss=loss, checkpoint=tmp_path / "a")
    compute_loss = lambda p: np.mean(np.log(np.cosh((p[0] * np.exp(-p[1] * T) - DATA["y"]) / 0.1)))
    expected = optimize.minimize(compute_loss, [3, 0.7], method="Nelder-Mead", tol=1e-12)
    assert [*fit.params.values(), fit.loss] == pytest.approx([*expected.x, expected.fun], rel=1e-5)
    assert fit.stderr == pytest.approx(gajax.fit(MODEL, DATA).stderr, rel=0.2)
    assert describe_fit(
        gajax.fit(MODEL, DATA, loss=loss, checkpoint=tmp_path / "a")
    ) == describe_fit(fit)
    assert gajax.replay(tmp_path / "a", loss=loss)
    with pytest.raises(ValueError, match="loss="):
        gajax.resume(tmp_path / "a")

    def log_cosh(predicted, measured):
        return 2 * loss(predicted, measured)

    with pytest.raises(ValueError, match="gave a loss of"):
        gajax.load(tmp_path / "a", loss=log_cosh)
    comparison = gajax.compare(
        MODEL, DATA, loss=loss, methods=gajax.Hybrid(), evaluations=3000, seeds=2
    )
    assert comparison["Hybrid()"].losses == pytest.approx(fit.loss)


@pytest.mark.allows_fit_warnings
def test_custom_method_supports_resume_compare_and_minimize(page, tmp_path):
    method = page["RandomSearch"]
    fit, baseline = gajax.fit(MODEL, DATA, method=method(), seeds=2), gajax.fit(MODEL, DATA)
    assert fit.params == pytest.approx(baseline.params, rel=1e-3)
    assert fit.stderr == pytest.approx(baseline.stderr, rel=0.02)
    gajax.fit(MODEL, DATA, method=method(steps=7), seeds=2, checkpoint=tmp_path / "a")
    assert describe_fit(gajax.resume(tmp_path / "a", method=method())) == describe_fit(fit)
    comparison = gajax.compare(MODEL, DATA, methods=method(), evaluations=1000, seeds=2)
    assert [run.evaluations for run in comparison["RandomSearch()"].runs] == [1000, 1000]
    assert (
        gajax.minimize(lambda p: (p["a"] - 1) ** 2, {"a": (-4, 4)}, method=method(), seeds=1).loss
        < 1e-4
    )


@pytest.mark.allows_fit_warnings
@pytest.mark.slow
def test_custom_integrator_is_used(page):
    fit = gajax.fit("dy/dt = -r*y; y(0) = a", DATA, integrator=page["Midpoint"]())
    assert fit.params == pytest.approx(gajax.fit(MODEL, DATA).params, rel=1e-3)
    assert "Midpoint steps" in fit.description.simulation
