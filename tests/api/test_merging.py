import pytest
from cases import NOISY
from runs import describe_fit, fit_arx

import gajax
from gajax.storage import run_state


@pytest.mark.parametrize("generations", [30, None], ids=["GA", "Hybrid"])
def test_merged_seed_ranges_equal_single_fit(generations, tmp_path):
    first_fit, second_fit, third_fit = (
        fit_arx(generations, seeds=range(n, n + 2)) for n in (0, 2, 4)
    )
    first_fit.save(tmp_path / "0")
    second_fit.save(tmp_path / "1")
    merged_fit = gajax.merge([third_fit, tmp_path / "0", gajax.load(tmp_path / "1")])
    assert describe_fit(merged_fit) == describe_fit(fit_arx(generations, seeds=6))
    assert gajax.replay(merged_fit)


def test_merged_fit_resumes():
    merged_fit = gajax.merge(fit_arx(30, seeds=range(n, n + 1)) for n in range(3))
    assert describe_fit(gajax.resume(merged_fit, method=gajax.GA(generations=50))) == describe_fit(
        fit_arx(50)
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"seeds": range(2, 5)}, "Run 2 is in more than one result"),
        ({"seed": 1}, "seed was 0, and is now 1"),
        ({"data": NOISY | {"u": [3, *NOISY["u"][1:]]}}, "'u' .* was 2.0 in row 0"),
        ({"method": gajax.GA(generations=31)}, "generations was 30, and is now 31"),
    ],
)
def test_merge_rejects_incompatible_fits(overrides, message):
    with pytest.raises(ValueError, match=message):
        gajax.merge([fit_arx(30), fit_arx(30, **{"seeds": range(3, 5)} | overrides)])


@pytest.mark.parametrize("argument", [[], "run.gajax", 3])
def test_merge_requires_nonempty_list(argument):
    with pytest.raises(ValueError, match="requires a non-empty list"):
        gajax.merge(argument)


def test_merge_warns_on_missing_seeds_and_different_platform(monkeypatch):
    first_fit = fit_arx(30)
    monkeypatch.setattr(run_state, "__version__", "9.9")
    with pytest.warns(gajax.FitWarning):
        merged_fit = gajax.merge([first_fit, fit_arx(30, seeds=range(5, 7))])
    assert "2 are missing, the first being run 3" in merged_fit.warnings[-2]
    assert "is now '9.9'" in merged_fit.warnings[-1]


@pytest.mark.slow
def test_merge_rejects_different_objective_functions():
    def run_job(n):
        method, seeds = gajax.GA(generations=3), range(n, n + 1)
        return gajax.minimize(lambda p: p["a"] + n, {"a": (0, 1)}, method=method, seeds=seeds)

    with pytest.raises(ValueError, match="the model gave a loss of 1"):
        gajax.merge([run_job(0), run_job(1)])


def test_merge_breaks_loss_ties_by_smallest_parameters():
    def run_job(seed):
        bounds, method = {"a": gajax.Param(1, 6, integer=True)}, gajax.GA(generations=3)
        function = lambda p: ((p["a"] - 2) * (p["a"] - 5)) ** 2
        return gajax.minimize(function, bounds, method=method, seeds=range(seed, seed + 1))

    fits = [run_job(seed) for seed in range(12)]
    last_small_index = max(n for n, fit in enumerate(fits) if fit.params == {"a": 2})
    first_large_index = min(n for n, fit in enumerate(fits) if fit.params == {"a": 5})
    assert first_large_index < last_small_index
    assert gajax.merge(fits[first_large_index : last_small_index + 1]).params == {"a": 2}
