"""A fit's results as text, numbers and NumPy arrays. Reports read nothing else."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
lazy import pandas as pd
lazy from scipy.special import stdtrit

from gajax.inference.distribution_functions import compute_t_quantile
from gajax.inference.loss_tolerances import compute_success_margin
from gajax.records import Cost, Description, Floats, Run

Intervals = dict[str, tuple[float, float]]
_MIN_EXTRAPOLATED_INCREASE = 0.02  # Of a profile's deviate, between its last two points.


@dataclass(frozen=True, eq=False)
class Uncertainty:
    """The uncertainty of each parameter. Arrays follow `names`, the keys of `Fit.params`.

    Attributes:
        errors: Standard errors: inf for an unidentifiable parameter, 0 for a fixed one, and NaN
            where none was estimated.
        freedom: The degrees of freedom of each error.
        correlations: float[names, names], NaN for a parameter without a finite, positive error.
            None if no errors were estimated.
        bounds: float[2, names], to which intervals are clipped.
        basis: How the errors were estimated, or why they were not.
        profiles: For each parameter whose linearized interval is inaccurate, float[2, points]:
            increasing values, and the profile's deviate at each. It is empty if profiling it
            would have taken too long.
    """

    names: tuple[str, ...]
    values: Floats
    errors: Floats
    freedom: Floats = field(repr=False)
    correlations: Floats | None = field(repr=False)
    bounds: Floats = field(repr=False)
    basis: str
    profiles: Mapping[str, Floats] = field(default_factory=dict, repr=False)

    @property
    def stderr(self) -> dict[str, float]:
        """The standard errors by name."""
        return dict(zip(self.names, self.errors.tolist(), strict=True))

    def intervals(self, level: float = 0.95) -> Intervals:
        """Return each parameter's interval at `level`, from its profile or Student's t."""
        quantiles = compute_t_quantiles(level, self.freedom)
        radii = self.errors * quantiles
        endpoints = np.clip([self.values - radii, self.values + radii], *self.bounds).T
        for name, table in self.profiles.items():
            if table.size:
                index = self.names.index(name)
                interval = get_profile_interval(table, quantiles[index], self.bounds[:, index])
                # An estimate on a GA's grid may lie beside the profile's minimum.
                endpoints[index] = (
                    min(interval[0], self.values[index]),
                    max(interval[1], self.values[index]),
                )
        return dict(zip(self.names, map(tuple, endpoints.tolist()), strict=True))

    @property
    def covariance_matrix(self) -> Floats:
        """float[names, names]: 0 for a fixed parameter, and NaN beside an infinite variance."""
        errors, parameter_count = self.errors, len(self.errors)
        correlations = (
            np.full((parameter_count, parameter_count), np.nan)
            if self.correlations is None
            else self.correlations
        )
        with np.errstate(all="ignore"):
            matrix = np.where(np.eye(parameter_count, dtype=bool), 1, correlations) * np.outer(
                errors, errors
            )
        return np.where((errors == 0) | (errors == 0)[:, None], 0, matrix)

    @property
    def covariance(self) -> pd.DataFrame:
        """The covariance of the estimates, with names on both axes."""
        return pd.DataFrame(self.covariance_matrix, list(self.names), list(self.names))

    @property
    def correlation(self) -> pd.DataFrame:
        """The correlations between the estimates, with names on both axes."""
        return pd.DataFrame(self.correlations, list(self.names), list(self.names), float)


def get_profile_interval(table: Floats, quantile: float, bounds: Any) -> Floats:
    """Return the values at which the deviates of a profile first reach -quantile and quantile.

    Past its last point a profile is extrapolated if it is still rising, and else ends at `bounds`.
    """
    center, endpoints = int(np.abs(table[1]).argmin()), []
    for branch, bound in zip((table[:, center::-1], table[:, center:]), bounds, strict=True):
        values, deviates = branch[0], np.abs(branch[1])
        is_outside = deviates > quantile
        outer_index = int(is_outside.argmax()) if is_outside.any() else len(values) - 1
        increase = deviates[outer_index] - deviates[outer_index - 1]
        if outer_index and (is_outside.any() or increase > _MIN_EXTRAPOLATED_INCREASE):
            fraction = (quantile - deviates[outer_index - 1]) / increase
            bound = values[outer_index - 1] + fraction * (
                values[outer_index] - values[outer_index - 1]
            )
        endpoints.append(bound)
    return np.clip(endpoints, *bounds)


def validate_level(confidence_level: float) -> None:
    """Raise ValueError unless the confidence `confidence_level` is a float strictly between 0 and
    1.
    """
    if not isinstance(confidence_level, float) or not 0 < confidence_level < 1:
        raise ValueError(
            f"level must be a number between 0 and 1, such as 0.95, not {confidence_level!r}."
        )


def compute_t_quantiles(confidence_level: float, dof: Floats) -> Floats:
    """Return the half-widths of intervals at `confidence_level`, in standard errors, for each
    `dof`.
    """
    validate_level(confidence_level)
    unique_dofs, indices = np.unique(np.maximum(dof, 1), return_inverse=True)
    # As for a confidence band. SciPy's speed then outweighs its import time.
    if unique_dofs.size > 1000:
        return np.asarray(stdtrit(unique_dofs, (1 + confidence_level) / 2)[indices])
    return np.asarray(
        np.array([compute_t_quantile(confidence_level, value) for value in unique_dofs.tolist()])[
            indices
        ]
    )


class Alternative(NamedTuple):
    """Another solution that fits as well as the best.

    `kind` is "swap" for exchanged terms or rates, "sign" for a sign change, "alias" for a frequency
    that the sampling cannot distinguish, and "seed" for any other solution that a seed found.
    """

    kind: Literal["swap", "sign", "alias", "seed"]
    changes: dict[str, float]  # The parameters that differ from the best solution's.
    loss: float
    stderr: Mapping[str, float] = {}  # The standard errors of `changes`, at this solution.


class Derived(NamedTuple):
    """A derived quantity with its standard error and interval, as `Fit.derive` returns it."""

    name: str
    value: float
    stderr: float
    interval: tuple[float, float]


class Score(NamedTuple):
    """Unweighted goodness-of-fit statistics for one output.

    AIC, BIC, the log-likelihood and χ² are for all outputs, and are set only on "training" scores.
    """

    output: str
    part: Literal["training", "held out", "free run"]
    samples: int
    rmse: float
    fit_percent: float  # 100 (1 - RMSE / the data's standard deviation)
    aic: float = np.nan
    bic: float = np.nan
    log_likelihood: float = np.nan
    chi_squared: float = np.nan  # Pearson's, where the errors are known.
    accuracy: float = np.nan  # Under cross-entropy: the fraction of rows classified correctly.


class Trace(NamedTuple):
    """One output of one experiment, downsampled for plotting."""

    output: str
    experiment: str
    x: Floats
    measured: Floats
    predicted: Floats
    is_held_out: np.ndarray  # bool[points]
    errors: Floats | None = None  # Standard deviations, where they are known.
    sides: Floats | None = None  # The censoring direction of each point, if any is censored.
    curve: Floats | None = None  # float[4, :]: x, the model, and its band. It is not stored.


class Traces(NamedTuple):
    """The data and the model, for plots."""

    x_label: str = ""
    y_labels: tuple[str, ...] = ()  # One for each output.
    is_line: bool = True  # Whether the model is drawn as a line, not as points.
    traces: tuple[Trace, ...] = ()
    experiment_label: str = "experiment"  # What precedes an experiment's label: the `by` column.


class Diagnostics(Protocol):
    """The diagnostic results of a fit. `Diagnosis` computes each property on first access."""

    @property
    def uncertainty(self) -> Uncertainty: ...
    @property
    def alternatives(self) -> tuple[Alternative, ...]: ...
    @property
    def remarks(self) -> dict[str, str]: ...
    @property
    def scores(self) -> tuple[Score, ...]: ...
    @property
    def curves(self) -> Traces: ...


@dataclass(frozen=True, eq=False)
class FitSummary:
    """All values that reports display. It is also the `Diagnostics` of a loaded `Fit`."""

    runs: tuple[Run, ...]
    best: Run
    holdout_loss: float | None
    warnings: list[str]
    description: Description
    method: str
    seed: int
    seconds: float
    interrupted: bool
    uncertainty: Uncertainty
    alternatives: tuple[Alternative, ...]
    remarks: dict[str, str]  # Short notes by parameter, such as "at its upper bound".
    scores: tuple[Score, ...]
    curves: Traces
    calibration: Cost = Cost()  # noqa: RUF009 (immutable)
    placement: str = ""  # The kind of device, and the path by which it was compiled.
    derived: tuple[Derived, ...] = ()  # The equation's lines that depend only on parameters.
    # The scale for relative loss tolerances, if not the loss itself.
    loss_size: float | None = None
    noise: str = ""  # Why a noise model replaced least squares, if one did.

    @cached_property
    def _success_margin(self) -> float:
        return compute_success_margin(self.runs)

    def is_close(self, run: Run) -> bool:
        """Return whether the loss of `run` is within 1% of the best, or is an exact fit."""
        best_loss = self.best.loss
        if not self.description.outputs:
            return run.loss <= best_loss + self._success_margin
        loss_magnitude = abs(best_loss) if self.loss_size is None else self.loss_size
        return run.loss <= best_loss + 0.01 * loss_magnitude or run.stop_reason == "exact fit"
