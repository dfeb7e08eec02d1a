import numpy as np
import pytest

import gajax

X = np.linspace(0, 6, 100)
NOISE = np.random.default_rng(0).normal(size=X.size)


@pytest.mark.slow
def test_rank_scores_same_rows_and_selects_true_model():
    u = np.random.default_rng(1).normal(size=100)
    y = u + 0.5 * np.roll(u, 1) + 0.1 * NOISE
    models = {
        "short": "y = a*u",
        "true": "y[k] = a*u[k] + b*u[k-1]",
        "long": "y[k] = a*u[k] + b*u[k-1] + c*u[k-9]",
    }
    ranking = gajax.rank(models, {"u": u, "y": y}, bounds={"c": (-5, 5)}, seeds=1)
    assert [candidate.name for candidate in ranking] == ["true", "long", "short"]
    assert {candidate.fit.description.scored for candidate in ranking} == {91}
    sum_of_squares = np.linalg.lstsq(np.c_[u[9:], u[8:-1]], y[9:])[1][0]
    expected = 91 * (np.log(2 * np.pi * sum_of_squares / 91) + 1) + 3 * np.log(91)
    assert ranking.to_frame().bic["true"] == pytest.approx(expected)
    assert ranking["true"] is ranking[0] is ranking.best
    assert "Ranked by BIC, on the same 91 samples" in str(ranking)


@pytest.mark.slow
def test_rank_prefers_simplest_exact_fit_and_uses_holdout_loss():
    models = ["y = a*x + b", "y = a*x"]
    assert gajax.rank(models, {"x": X, "y": 3 * X}, seeds=1).best.params.keys() == {"a"}
    ranking = gajax.rank(models, {"x": X, "y": X + 2 + 0.1 * NOISE}, holdout=0.3, seeds=1)
    assert ranking.criterion == "holdout_loss"
    assert ranking[0].holdout_loss < ranking[1].holdout_loss


@pytest.mark.parametrize(
    ("models", "options", "message"),
    [
        ("y = a*x", {}, "a list or a dict"),
        (["y = a*x", "z = a*x"], {}, "losses are not comparable"),
        (["y = a*x"], {"bounds": {"q": (0, 1)}}, "'q', which is in none"),
        (["y = a*x"], {"criterion": "holdout_loss"}, "requires held-out rows"),
        (["y = a*x"], {"criterion": "r2"}, "criterion must be one of"),
    ],
)
def test_rank_rejects_invalid_arguments(models, options, message):
    with pytest.raises(ValueError, match=message):
        gajax.rank(models, {"x": X, "y": X, "z": X}, **options)
