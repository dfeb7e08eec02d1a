"""`read_petab` and `fit_petab`: a problem in PEtab's format, as the arguments of `fit`."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd

from gajax.api.fit import fit
from gajax.parameters import Bounds, Param, resolve_bounds
from gajax.petab.formulas import format_number
from gajax.petab.translation import translate_problem
from gajax.result.fit import Fit
from gajax.storage.atomic import to_path

_INTEGRATION_OPTIONS = {"stiff", "steps", "integrator"}


@dataclass
class Translation:
    """A PEtab problem as gajax's equation, data and bounds, which can be edited before `fit`.

    Attributes:
        equation: The model, the observables, their noise and any priors.
        data: The measurements, with a column for each value that differs among conditions.
        bounds: By PEtab's ids, in linear units. A parameter that is not estimated is fixed.
        options: What else `fit` needs: `by` and `start_time`.
        nominal: The parameter table's nominal values, which a fit does not use.
        unused: The bounds of the table's parameters on which no measurement depends.
        renamed: The name of each parameter whose id is a word of the language, such as `pi`.
    """

    equation: str
    data: pd.DataFrame
    bounds: dict[str, Any]
    options: dict[str, Any] = field(default_factory=dict)
    nominal: dict[str, float] = field(default_factory=dict)
    unused: dict[str, Any] = field(default_factory=dict)
    renamed: dict[str, str] = field(default_factory=dict)

    def arguments(self, *, bounds: Bounds = None, **options: Any) -> dict[str, Any]:
        """Return arguments for `gajax.fit` or `gajax.compare`. `options` override the problem's."""
        if bounds is not None and not isinstance(bounds, Mapping):
            bounds = {
                name: bounds for name, bound in self.bounds.items() if isinstance(bound, Param)
            }
        bounds = bounds or {}
        unused_names = [
            name
            for name, bound in self.unused.items()
            if isinstance(bound, Param) and name not in bounds
        ]
        if names_text := ", ".join(repr(name) for name in unused_names if name not in self.bounds):
            warnings.warn(
                f"No measurement depends on {names_text}, which the fit omits.", stacklevel=3
            )
        overrides = {name: value for name, value in options.items() if value is not None}
        if isinstance(overrides.get("guess"), Mapping):
            overrides["guess"] = self._translate_ids(overrides["guess"])
        merged_bounds = self.bounds | {
            name: _preserve_log_scale(bound, self.bounds.get(name))
            for name, bound in self._translate_ids(bounds).items()
        }
        is_free = (
            not param.is_fixed for param in resolve_bounds(merged_bounds, [*merged_bounds]).values()
        )
        if "start_time" in self.options and not (
            any(is_free) or overrides.keys() & _INTEGRATION_OPTIONS
        ):
            # With no free parameters, the cost of the more accurate stiff method is negligible.
            overrides["stiff"] = True
        return (
            {"model": self.equation, "data": self.data, "bounds": merged_bounds}
            | self.options
            | overrides
        )

    def _translate_ids(self, values_by_id: Mapping[str, Any]) -> dict[str, Any]:
        unused_ids = self.unused.keys() - self.bounds.keys()
        return {
            self.renamed.get(name, name): value
            for name, value in values_by_id.items()
            if name not in unused_ids
        }

    def fit(self, **options: Any) -> Fit:
        """Run `gajax.fit` with `options`. Entries in `bounds` replace the table's by name."""
        return fit(**self.arguments(**options))

    def __str__(self) -> str:
        bounds = (f"{name}: {_format_bound(bound)}" for name, bound in self.bounds.items())
        table = self.data.to_string(index=False, na_rep="", max_rows=20, max_cols=12)
        sections = [self.equation, "\n".join(["# Parameters", *bounds]), f"# Data\n{table}"]
        return "\n\n".join(sections)


def read_petab(problem: Any) -> Translation:
    """Translate a PEtab problem: its YAML file's path, or a `petab.v1.Problem`.

    It needs the extra `petab`.

    Raises:
        ValueError: For an error in the files, or for what gajax cannot translate.
    """
    if hasattr(problem, "to_files_generic"):
        with TemporaryDirectory() as directory:
            return read_petab(problem.to_files_generic(prefix_path=directory))
    translation = translate_problem(to_path(problem))
    return Translation(translation.equation, pd.DataFrame(translation.columns), *translation[2:])


def fit_petab(problem: Any, **options: Any) -> Fit:
    """Fit a PEtab problem, as `read_petab` takes it, with any of the options of `fit`.

    Parameters go by PEtab's ids, in linear units: `bounds={"k1": 0.3}` fixes one. The result's
    `log_likelihood` is PEtab's llh.
    """
    return read_petab(problem).fit(**options)


def _preserve_log_scale(bound: Any, original_bound: Any) -> Any:
    """Return `bound`, on the log scale of `original_bound` if it is a positive (lower, upper)."""
    match bound, original_bound:
        case [int() | float() as lower, int() | float() | None as upper], Param(scale="log"):
            if lower > 0:
                return replace(original_bound, lower=lower, upper=upper)
    return bound


def _format_bound(bound: Any) -> str:
    if not isinstance(bound, Param):
        return str(bound)
    lower, upper = map(format_number, bound.limits)
    return f"{lower} to {upper}" + ", on a log scale" * (bound.scale == "log")
