"""The options of a fit, and their conversion of a model into a system and parameters."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

import numpy as np

from gajax.equations.equation import Equation, read_equation
from gajax.equations.expression import find_names
from gajax.models.difference import DifferenceSystem
from gajax.models.ode.integrators import Integrator, RungeKutta
from gajax.models.ode.python import ODE, PythonOdeSystem
from gajax.models.ode.rosenbrock import Rosenbrock
from gajax.models.ode.symbolic import DifferentialSystem
from gajax.models.ode.system import ContinuousSystem, Scheme
from gajax.models.python import to_name_tuple
from gajax.models.system import CodedModel, System
from gajax.objective.likelihood_builder import compute_noise_bounds
from gajax.objective.likelihoods import to_likelihood
from gajax.parameters import Bounds, Param, resolve_bounds

AnyModel = str | Equation | CodedModel | ODE
FIRST_ROW = "first_row"
READ_OPTIONS = ("columns", "rows", "by", "long")  # The options that convert data to tables.
SHIFT_SUFFIX = (
    "(0) shift"  # Names the offset of an output's fitted initial value from its first row.
)


@dataclass(frozen=True, kw_only=True)
class Setup:
    """The definition of a fitting problem, except its data. `gajax.fit` documents each field."""

    model: AnyModel
    bounds: Bounds = None
    guess: Mapping[str, float] | None = None
    columns: Any = None
    outputs: Sequence[str] | None = None
    rows: slice | None = None
    by: str | None = None
    long: Sequence[str] | None = None
    dt: float | None = None
    initial: str = "measured"
    prediction: str = "free_run"
    between: str = "hold"
    steps: int | None = None
    stiff: bool | None = None
    integrator: Integrator | None = None
    start_time: float | str | None = None
    loss: Any = None
    loss_scale: float | Mapping[str, float] | None = None
    weights: Any = None
    holdout: float | None = None
    # The remaining fields are internal.
    noise_order: int | None = None  # Of a filter that whitens the residuals under feedback.
    row_step: float | None = None  # The time from row to row, for a model that counts rows.
    dropped_starts: tuple[str, ...] = ()  # Parameters whose starting lines give zero.
    first_scored: int = 0  # Earlier rows are not scored, so that compared models share samples.

    def __post_init__(self) -> None:
        if not isinstance(self.model, AnyModel):
            raise ValueError(
                f"The model must be an equation as text or a gajax.Model, not {self.model!r}. "
                "Wrap a step function as gajax.Model(step, ...)."
            )
        choices = {
            "initial": ("measured", "rest", "fitted"),
            "prediction": ("free_run", "one_step", "filtered"),
            "between": ("hold", "linear"),
            "stiff": (None, True, False),
        }
        for name, allowed_values in choices.items():
            if getattr(self, name) not in allowed_values:
                raise ValueError(
                    f"{name} must be one of {allowed_values}, not {getattr(self, name)!r}."
                )
        if self.dt is not None and not is_positive(self.dt):
            raise ValueError(f"dt must be a positive number, not {self.dt!r}.")
        if self.steps is not None and not (
            isinstance(self.steps, Integral) and 1 <= self.steps <= 4096
        ):
            raise ValueError(f"steps must be an integer from 1 to 4096, not {self.steps!r}.")
        if self.holdout and not (is_positive(self.holdout) and self.holdout < 1):
            raise ValueError(f"holdout must be a fraction between 0 and 1, not {self.holdout!r}.")
        if not to_likelihood(self.loss).has_scale and self.loss_scale is not None:
            raise ValueError(
                "Only the losses 'huber', 'cauchy' and 'relative' have a loss_scale. Remove "
                f"loss_scale={self.loss_scale!r}."
            )
        if self.start_time not in (None, FIRST_ROW) and not (
            isinstance(self.start_time, Real) and math.isfinite(self.start_time)
        ):
            raise ValueError(
                f"start_time must be a number or {FIRST_ROW!r}, not {self.start_time!r}."
            )
        if not isinstance(self.integrator, Integrator | None) or (self.integrator and self.stiff):
            raise ValueError(
                "integrator must be a gajax.Integrator, and excludes stiff. Received "
                f"integrator={self.integrator!r} and stiff={self.stiff!r}."
            )

    @property
    def read_options(self) -> dict[str, Any]:
        """The options of `load_experiments`."""
        return {name: getattr(self, name) for name in READ_OPTIONS}

    @property
    def gathers_initial_values(self) -> bool:
        """Whether an initial value may come from another row at the first time, as in long form."""
        weight_options = (
            self.weights.values() if isinstance(self.weights, Mapping) else [self.weights]
        )
        is_per_row = (x != "balanced" if isinstance(x, str) else np.ndim(x) for x in weight_options)
        return self.long is not None and not any(is_per_row)

    def bind_model(
        self, names: Sequence[str], constants: Iterable[str] = (), has_steady_rows: bool = False
    ) -> tuple[System, dict[str, Param]]:
        """Return the model's system and parameters for data with the columns `names`.

        `has_steady_rows` is True if any row has an infinite time.
        """
        bounded_names = list(self.bounds) if isinstance(self.bounds, Mapping) else []
        constants = [name for name in constants if name not in bounded_names]
        columns = (*names, *(["t"] if self.dt and "t" not in names else []))
        outputs = None if self.outputs is None else to_name_tuple(self.outputs)
        integrator = self.integrator or (Rosenbrock() if self.stiff else RungeKutta())
        scheme = Scheme(self.initial == "rest", self.between == "linear", integrator)
        scheme = scheme.enable_steady_states() if has_steady_rows else scheme
        if isinstance(self.model, Equation):  # An equation that gajax has rewritten.
            system, params = _create_symbolic_system(self.model, self.bounds, scheme)
        elif isinstance(self.model, str):
            equation = read_equation(
                self.model,
                (*columns, *constants),
                outputs,
                frozenset(bounded_names),
                scheme.at_rest,
            )
            create_system = (
                _create_fitted_start_system if self.initial == "fitted" else _create_symbolic_system
            )
            system, params = create_system(
                _zero_initial_values(equation, self.dropped_starts), self.bounds, scheme
            )
        else:
            if isinstance(self.model, ODE):
                system = PythonOdeSystem(self.model, columns, outputs, bounded_names, scheme)
            else:
                system = self.model.bind(columns, outputs, bounded_names, scheme.at_rest)
            params = resolve_bounds(self.bounds, list(system.shapes))
        if self.initial == "fitted" and not isinstance(system, DifferentialSystem):
            raise ValueError("initial='fitted' applies only to a differential equation in text.")
        ode_options = scheme.interpolates, self.stiff, self.steps, self.integrator
        if not system.is_continuous and (
            any(ode_options) or self.start_time not in (None, FIRST_ROW)
        ):
            raise ValueError(
                "between, steps, stiff, integrator and a numeric start_time apply only to a "
                "differential equation."
            )
        if (
            self.integrator
            and isinstance(system, ContinuousSystem)
            and system.scheme.has_steady_rows
        ):
            raise ValueError("A steady state requires the stiff integrator. Remove integrator=.")
        if self.long is not None and system.is_discrete_time:
            raise ValueError(
                "A difference equation treats each row as one time step, so it cannot read data in "
                "long form. Convert it to one column per variable, as DataFrame.pivot does."
            )
        has_feedback = system.has_feedback or system.has_innovations
        if self.prediction == "one_step" and system.is_dynamic and not has_feedback:
            raise ValueError(
                "prediction='one_step' feeds measured outputs back, but this model's state "
                "contains no named output. Use prediction='filtered', which corrects every state."
            )
        if self.prediction == "filtered" and system.has_innovations:
            raise ValueError(
                "Noise terms such as e[k] already define a filter. Remove prediction='filtered'."
            )
        return system, params


def _zero_initial_values(equation: Equation, parameters: Sequence[str]) -> Equation:
    """Return `equation` with zero for each initial value that reads one of `parameters`."""
    if not parameters:
        return equation
    starts = tuple(
        line._replace(expression=0.0)
        if any(use.name in parameters for use in find_names(line.expression))
        else line
        for line in equation.starts
    )
    return replace(equation, starts=starts, variant=tuple(parameters))


def _create_symbolic_system(
    equation: Equation, bounds: Bounds, scheme: Scheme
) -> tuple[System, dict[str, Param]]:
    params = resolve_bounds(bounds, equation.parameters, sorted(equation.lag_parameters))
    params |= compute_noise_bounds(equation, params)
    if not equation.rates:
        lags = {name: params[name].limits for name in equation.lag_parameters}
        return DifferenceSystem(equation, lags, scheme.at_rest), params
    system = DifferentialSystem(
        equation, scheme.enable_steady_states() if equation.steady_starts else scheme
    )
    for name in equation.dead_times:
        lower, upper = params[name].limits
        if upper < 0:
            raise ValueError(
                f"The dead time {name!r} must be at least 0, but its upper bound is {upper}."
            )
        if lower < 0:
            params[name] = replace(params[name], lower=0.0)
    return system, params


def _create_fitted_start_system(
    original_equation: Equation, bounds: Bounds, scheme: Scheme
) -> tuple[System, dict[str, Param]]:
    """Return the system and parameters, with a fitted offset on each measured initial value."""
    initialized_names = {line.name for line in original_equation.starts}
    names = [
        x.name
        for x in original_equation.rates
        if x.name in original_equation.outputs and x.name not in initialized_names
    ]
    lines = "".join(f"\n`{name}`(0) = `{name}`(0) + `{name}{SHIFT_SUFFIX}`" for name in names)
    extended_bounds = (
        bounds
        if isinstance(bounds, Mapping)
        else dict.fromkeys(original_equation.parameters, bounds)
    )
    extended_bounds = {name + SHIFT_SUFFIX: Param(per_experiment=True) for name in names} | dict(
        extended_bounds
    )
    columns = (*original_equation.inputs, *original_equation.outputs)
    equation = read_equation(
        original_equation.text + lines,
        columns,
        original_equation.outputs,
        frozenset(extended_bounds),
    )
    system, params = _create_symbolic_system(equation, extended_bounds, scheme)
    system.text = original_equation.text
    return system, {name: params[name] for name in equation.parameters}


def is_positive(value: Any) -> bool:
    """Return whether `value` is a finite number above zero."""
    return isinstance(value, Real) and 0 < float(value) < math.inf
