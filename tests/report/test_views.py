import csv
import dataclasses
import io
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import pytest
from matplotlib.figure import Figure

import gajax
from gajax.records import History
from gajax.report.html_report import render_page as page_of

X = np.linspace(0, 6, 100)
Y = 2 * X + np.random.default_rng(0).normal(size=X.size)
TAG, FORMULA, MATHTEXT = "<script>alert(1)</script>", "=1+1", r"$\oops{$"


class ParsedPage(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def special_names_fit():
    data = {MATHTEXT: X, TAG: Y, "run": np.repeat([MATHTEXT, TAG], 50)}
    model = f"`{TAG}` = `{FORMULA}`*`{TAG}2`*`{MATHTEXT}` + `{MATHTEXT}2`"
    return gajax.fit(model, data, by="run", holdout=0.2, seeds=3)


@pytest.fixture(scope="module")
def ga_fit():
    method = gajax.GA(generations=60)
    return gajax.fit("y = a*x", {"x": X, "y": Y}, bounds=(0, 10), method=method, holdout=0.3)


def test_scores_match_numpy(ga_fit):
    errors = ga_fit.params["a"] * X - Y
    for split_name, rows in [("training", slice(70)), ("held out", slice(70, None))]:
        row_count, rmse = len(X[rows]), np.sqrt(np.mean(errors[rows] ** 2))
        deviance = (
            row_count * (np.log(2 * np.pi * rmse**2) + 1) if split_name == "training" else np.nan
        )
        percent = 100 * (1 - rmse / Y[rows].std())
        expected = [row_count, rmse, percent, deviance + 4, deviance + 2 * np.log(row_count)]
        np.testing.assert_allclose(ga_fit.scores.loc["y", split_name], expected)


def test_summary_fits_24_lines_of_100_columns(ga_fit):
    lines = str(ga_fit).splitlines()
    assert len(lines) <= 24
    assert max(map(len, lines)) <= 100
    _, value, error, lower, _, upper = next(row for row in lines if row[:4] == "  a ").split()
    assert float(value) == pytest.approx(ga_fit.params["a"], rel=1e-6)
    assert float(error) == pytest.approx(ga_fit.stderr["a"], rel=0.05)
    assert (float(lower), float(upper)) == pytest.approx(ga_fit.intervals()["a"], abs=1e-3)


def test_the_plot_shows_the_data_and_the_extinctions(ga_fit):
    fit_axes, residuals, convergence, _ = ga_fit.plot(Figure(), search=True).axes
    training, held_out, model = (line.get_ydata() for line in fit_axes.lines)
    np.testing.assert_array_equal(np.r_[training, held_out], Y)
    np.testing.assert_allclose(model, ga_fit.params["a"] * fit_axes.lines[2].get_xdata())
    np.testing.assert_allclose(residuals.lines[0].get_ydata(), (Y - ga_fit.params["a"] * X)[:70])
    marks = sum(len(line.get_xdata()) for line in convergence.lines if line.get_marker() == "|")
    assert marks == sum(run.history.extinctions.size for run in ga_fit.runs) > 0


def test_long_series_is_downsampled_and_keeps_peak():
    x = np.linspace(0, 1, 20_000)
    y = x + 5 * (np.arange(x.size) == 12_345)
    (trace,) = gajax.fit("y = a*x + b", {"x": x, "y": y}, seeds=1).findings.curves.traces
    assert len(trace.x) <= 4002
    assert trace.measured.max() == y.max()


@pytest.mark.allows_fit_warnings
@pytest.mark.slow
def test_names_are_escaped_in_html_and_plots(special_names_fit, tmp_path):
    special_names_fit.report(tmp_path / "fit.html")  # A label read as mathematics would raise here.
    report, view = (
        ParsedPage((tmp_path / "fit.html").read_text("utf-8")),
        ParsedPage(special_names_fit._repr_html_()),
    )
    for page in (report, view):
        assert "script" not in page.tags
        assert special_names_fit.description.model in page.text
        assert special_names_fit.warnings[0] in page.text
    assert [link[:22] for link in report.links] == ["data:image/png;base64,"]


@pytest.mark.allows_fit_warnings
def test_names_are_escaped_in_csv(special_names_fit, tmp_path):
    special_names_fit.to_csv(tmp_path / "fit.csv")
    rows = list(csv.DictReader(io.StringIO((tmp_path / "fit.csv").read_text("utf-8"))))
    assert [row["parameter"] for row in rows] == [f"'{FORMULA}", f"{TAG}2", f"{MATHTEXT}2"]
    assert [float(row["value"]) for row in rows] == list(special_names_fit.params.values())


@pytest.mark.allows_fit_warnings
def test_findings_are_serializable_and_reproduce_reports(special_names_fit):
    def is_serializable(value):
        if dataclasses.is_dataclass(value):
            value = vars(value)
        if isinstance(value, dict | list | tuple | History):
            return all(map(is_serializable, value.values() if isinstance(value, dict) else value))
        return value is None or np.asarray(value).dtype.kind in "bifU"

    assert is_serializable(special_names_fit.findings)
    fit_from_findings = dataclasses.replace(
        special_names_fit, diagnostics=special_names_fit.findings, problem=None
    )
    assert (str(fit_from_findings), fit_from_findings.report()) == (
        str(special_names_fit),
        page_of(special_names_fit.findings),
    )


def test_minimize_result_supports_plot_html_and_tables():
    fit = gajax.minimize(lambda p: (p["a"] - 1) ** 2 - 3, {"a": (-4, 4)}, seeds=2)
    assert len(fit.plot(Figure()).axes) == 2
    assert "no residuals" in ParsedPage(fit._repr_html_()).text
    assert fit.scores.empty
    assert fit.table().value["a"] == pytest.approx(1)


@pytest.mark.slow
def test_fit_does_not_import_slow_modules():
    code = (
        "import sys, gajax, numpy as np; x = np.arange(50.0)\n"
        "gajax.fit('y = a*x', {'x': x, 'y': x + np.random.default_rng(0).normal(size=50)}).stderr\n"
        "print(*{'pandas', 'matplotlib', 'scipy.special', 'scipy.stats'} & sys.modules.keys())"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True)
    assert result.stdout.split() == []
