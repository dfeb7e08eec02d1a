"""A result as HTML: a view for notebooks, and a self-contained page."""

import base64
import io
from collections.abc import Iterable
from html import escape

import numpy as np
lazy from matplotlib.figure import Figure

from gajax.inference.fit_summary import FitSummary
from gajax.report import plots, summary
from gajax.report.summary import Table

_MAX_ROWS = 400
_MAX_CORRELATIONS = 12
_MAX_SEEDS = 64

# The colours are inherited or translucent, so the view suits a dark notebook too.
_STYLE = """
.gajax table {border-collapse: collapse; margin: .6em 0; font-variant-numeric: tabular-nums}
.gajax th, .gajax td {padding: .2em .9em .2em 0; text-align: right; vertical-align: top}
.gajax .words {text-align: left}
.gajax thead th {border-bottom: 1px solid #8888}
.gajax td:not(.words) {white-space: nowrap}
.gajax pre {padding: .7em 1em; background: #8881; white-space: pre-wrap; overflow-wrap: anywhere}
.gajax .warning {margin: .5em 0; padding: .5em 1em; border-left: 4px solid #d90; background: #d902}
.gajax .wide {overflow-x: auto}
"""
_PAGE_STYLE = """
body {max-width: 62em; margin: 2em auto; padding: 0 1em; font: 15px/1.45 system-ui, sans-serif}
h1 {font-size: 1.5em} h2 {font-size: 1.15em; margin: 1.6em 0 .3em} img {width: 100%}
"""
_CONTENT_SECURITY_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


def render_notebook_view(fit: FitSummary) -> str:
    """Return the printed summary as HTML tables."""
    html_fragments = [
        _render_model(fit),
        _render_table(summary.create_parameter_rows(fit, summary.MAX_ROWS)),
        _render_table(summary.create_score_rows(fit)),
        _render_warnings(fit),
        _render_details(fit),
    ]
    return f'<div class="gajax"><style>{_STYLE}</style>{"".join(html_fragments)}</div>'


def render_page(fit: FitSummary) -> str:
    """Return the full report as an HTML document."""
    sections = {
        "Warnings": _render_warnings(fit),
        "Parameters": _render_table(summary.create_parameter_rows(fit, _MAX_ROWS)),
        "Scores": _render_table(summary.create_score_rows(fit)),
        "Plots": _render_figure(fit),
        "How it was fitted": _render_details(fit),
        "Correlations": _render_table(_create_correlation_rows(fit)),
        "Equally good solutions": _render_table(_create_alternative_rows(fit)),
        "Seeds": _render_table(_create_seed_rows(fit)),
    }
    body = "\n".join(
        f"<h2>{title}</h2>\n{section_html}"
        for title, section_html in sections.items()
        if section_html
    )
    title = escape(" ".join(fit.description.model.split())[:80])
    return f"""<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{_CONTENT_SECURITY_POLICY}">
<title>{title}</title>
<style>{_PAGE_STYLE}{_STYLE}</style>
</head>
<body class="gajax">
<h1>Fit report</h1>
{_render_model(fit)}
{body}
</body>
</html>
"""


def _render_model(fit: FitSummary) -> str:
    notice = f'<p class="warning">{summary.INTERRUPTED_NOTICE}</p>' if fit.interrupted else ""
    return f"{notice}<pre>{escape(summary.format_model(fit))}</pre>"


def _render_warnings(fit: FitSummary) -> str:
    return "".join(f'<p class="warning">{escape(message)}</p>' for message in fit.warnings)


def _render_details(fit: FitSummary) -> str:
    rows = (
        f'<tr><th class="words">{label}</th><td class="words">{escape(text)}</td></tr>'
        for label, text in summary.create_detail_lines(fit)
    )
    return f"<table>{''.join(rows)}</table>"


def _render_table(rows: Table) -> str:
    if len(rows) < 2:
        return ""
    text_indices = summary.find_text_columns(rows)

    def render_row(tag: str, cells: Iterable[str]) -> str:
        opening_tags = {True: f'<{tag} class="words">', False: f"<{tag}>"}
        cell_html = (
            f"{opening_tags[i in text_indices]}{escape(cell)}</{tag}>"
            for i, cell in enumerate(cells)
        )
        return f"<tr>{''.join(cell_html)}</tr>"

    body = "\n".join(render_row("td", cells) for cells in rows[1:])
    return (
        f'<div class="wide"><table><thead>{render_row("th", rows[0])}</thead>{body}</table></div>'
    )


def _render_figure(fit: FitSummary) -> str:
    buffer = io.BytesIO()
    plots.draw_fit(fit, Figure(), search=True).savefig(
        buffer, format="png", dpi=150, metadata={"Software": None}
    )
    data_url = f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"
    return f'<img alt="Data and model, residuals, convergence, and the seeds" src="{data_url}">'


def _create_correlation_rows(fit: FitSummary) -> Table:
    names, matrix = fit.uncertainty.names, fit.uncertainty.correlations
    if matrix is None:
        return []
    finite_indices = np.flatnonzero(np.isfinite(matrix.diagonal()))
    if not 1 < len(finite_indices) <= _MAX_CORRELATIONS:
        return []
    rows = [[names[i], *(f"{matrix[i, j]:.3f}" for j in finite_indices)] for i in finite_indices]
    return [["", *(names[i] for i in finite_indices)], *rows]


def _create_alternative_rows(fit: FitSummary) -> Table:
    rows = [
        [
            summary.KIND_LABELS[alternative.kind],
            f"{alternative.loss:.6g}",
            summary.format_changes(alternative, 12),
        ]
        for alternative in fit.alternatives[:_MAX_SEEDS]
    ]
    return [["kind", "loss", ""], *rows]


def _create_seed_rows(fit: FitSummary) -> Table:
    rows = [
        [str(run.index), f"{run.loss:.8g}", f"{run.evaluations:,}", run.stop_reason]
        for run in sorted(fit.runs, key=lambda run: run.loss)[:_MAX_SEEDS]
    ]
    return [["seed", "loss", "evaluations", ""], *rows]
