"""A result's numbers as DataFrames and as CSV."""

from os import PathLike

lazy import pandas as pd

from gajax.inference.fit_summary import Diagnostics, Score
from gajax.storage.atomic import open_atomic

_FORMULA_PREFIXES = tuple("=+-@\t\r")


def create_parameter_table(diagnostics: Diagnostics, level: float) -> pd.DataFrame:
    """Return a row for each parameter, with its confidence interval at `level`."""
    uncertainty = diagnostics.uncertainty
    intervals = uncertainty.intervals(level).values()
    columns = {
        "value": uncertainty.values,
        "stderr": uncertainty.errors,
        "lower": [lower for lower, _ in intervals],
        "upper": [upper for _, upper in intervals],
        "remark": [diagnostics.remarks.get(name, "") for name in uncertainty.names],
    }
    return pd.DataFrame(columns, index=pd.Index(uncertainty.names, name="parameter"))


def create_score_table(diagnostics: Diagnostics) -> pd.DataFrame:
    """Return a row for each output's training samples, and one for its held-out samples."""
    table = pd.DataFrame(diagnostics.scores, columns=Score._fields).set_index(["output", "part"])
    hidden_columns = [
        "log_likelihood",
        "chi_squared",
        *["accuracy"] * bool(table["accuracy"].isna().all()),
    ]
    return table.drop(columns=hidden_columns)


def write_csv(table: pd.DataFrame, path: str | PathLike[str]) -> None:
    """Write `table` to `path` as CSV, escaping its index labels."""
    with open_atomic(path) as stream:
        table.rename(index=escape_formula).to_csv(stream, encoding="utf-8")


def escape_formula(name: str) -> str:
    """Return `name`, with a leading quote if a spreadsheet would run it as a formula."""
    return f"'{name}" if name.lstrip(" ").startswith(_FORMULA_PREFIXES) else name
