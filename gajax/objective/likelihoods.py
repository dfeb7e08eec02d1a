"""The losses that `loss=` selects: the cost of a sample, given its prediction and measurement."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from gajax import backend
from gajax.backend import vector_math
from gajax.records import Floats


class Observation(NamedTuple):
    """The inputs of a likelihood, for one sample or an array of samples."""

    predicted: Any
    measured: Any
    scale: Any = 1.0  # The loss scale, in the data's units.
    smoothing: Any = 0.0  # A search may ask for a loss that is quadratic up to this residual.
    arguments: tuple[Any, ...] = ()  # A distribution's other parameters, from the model.
    censoring: Any = None  # -1 or 1 if the true value lies below or above the measurement.

    @property
    def residual(self) -> Any:
        return self.predicted - self.measured


class QuadraticTerm(NamedTuple):
    """A term of a cost's quadratic model: weight·(residual + coefficients·change)².

    The change is that of the prediction, and then of each argument.
    """

    residual: Any
    weight: Any
    coefficients: tuple[Any, ...] = (1.0,)

    def combine_changes(self, changes: Sequence[Any]) -> Any:
        """Return the dot product of `coefficients` and `changes`."""
        pairs = zip(self.coefficients, changes, strict=False)
        first_term, *remaining_terms = (
            change if isinstance(coefficient, float) and coefficient == 1 else coefficient * change
            for coefficient, change in pairs
            if not isinstance(coefficient, float) or coefficient
        )
        return sum(remaining_terms, first_term)


@dataclass(frozen=True)
class Likelihood(ABC):
    """A hashable loss function. A fit's loss is the weighted mean of `compute_cost`."""

    title: ClassVar[str]
    arity: ClassVar[int] = 0  # The number of `Observation.arguments` that it reads.
    power: ClassVar[int] = 0  # The cost is in the data's units to this power.
    has_scale: ClassVar[bool] = False  # Whether `loss_scale` applies.
    # The scale that a calibration fit sets, in standard deviations of the noise.
    tuning_constant: ClassVar[float | None] = None
    is_least_squares: ClassVar[bool] = False
    is_robust: ClassVar[bool] = False  # Whether it tolerates outliers.
    is_residual: ClassVar[bool] = False  # Whether it depends only on the residual, and is 0 at 0.
    is_density: ClassVar[bool] = False  # Whether the cost is a full negative log-density.
    # The number that `compute_log_likelihood` estimates from the residuals.
    implicit_parameter_count: ClassVar[int] = 0
    supports_censoring: ClassVar[bool] = False  # Whether it scores censored samples.
    is_nonsmooth: ClassVar[bool] = False  # Whether a kink could stall a local solve at its start.
    # Whether a search may first use weighted least squares, which solves for linear parameters, and
    # then refine.
    surrogate_policy: ClassVar[Literal["never", "sometimes", "always"]] = "never"
    tie_tolerance: ClassVar[float] = 1e-8  # Losses within this fraction are tied.
    # Continuation schedules: `smoothing` values, as fractions of the output's standard deviation.
    schedules: ClassVar[tuple[tuple[float, ...], ...]] = ((0,),)

    @abstractmethod
    def compute_cost(self, sample: Observation) -> Any:
        """Return the unweighted contribution of `sample` to the loss."""

    @abstractmethod
    def compute_quadratic_terms(self, sample: Observation) -> list[QuadraticTerm]:
        """Return terms whose sum has the cost's gradient and approximately its curvature."""

    def specialize_for_outputs(self, count: int) -> Likelihood:
        """Return the likelihood of each output, for a model with `count` outputs."""
        return self

    def apply_link(self, predictions: Sequence[Any]) -> Sequence[Any]:
        """Return one row's `predictions`, transformed as they are scored."""
        return predictions

    @property
    def without_constants(self) -> Likelihood:
        """This likelihood without any expensive term that is independent of the parameters."""
        return self

    @property
    def for_inference(self) -> Self:
        """This likelihood with quadratic terms that hold the expected Fisher information."""
        return self

    def compute_default_scale(self, measured: Floats, unit: Any) -> Any:
        """Return the uncalibrated scale for an output of magnitude `unit`, often a lower limit."""
        return (self.tuning_constant or 1e-9) * unit

    def find_invalid_measurements(self, measured: Floats) -> tuple[np.ndarray, str] | None:
        """Return a mask of unscorable measurements and the requirement as text, or None."""
        return None

    def estimate_variances(self, measured: Floats, scale: float, table: Floats) -> Floats:
        """Return approximate noise variances, up to a factor, for weighting the surrogate loss."""
        return np.ones_like(measured)

    def compute_error_costs(self, errors: Any, measured: Floats, scale: Any) -> Floats:
        """Return the cost that small `errors` add to a perfect fit of measured[rows, outputs]."""
        costs = self.evaluate_costs(measured + errors, measured, scale)
        with np.errstate(invalid="ignore"):
            return np.abs(costs - self.evaluate_costs(measured, measured, scale))

    def evaluate_costs(self, predicted: Floats, measured: Floats, scale: Floats) -> Floats:
        """Return the cost of each sample, from a compiled `compute_cost`."""
        return backend.call_program(_compute_costs, self, predicted, measured, scale)

    def compute_log_likelihood(self, costs: Floats, weights: Floats, sample: Observation) -> float:
        """Return the log-likelihood with its constants, from `costs` and `weights` of mean 1."""
        return math.nan


def compute_column_quantile(values: Floats, probability: float) -> Any:
    """Return `np.nanquantile` along axis 0 of `values`, without NumPy's loop over columns."""
    sorted_values = np.sort(
        np.concatenate([values, np.full((1, *values.shape[1:]), np.nan)]), axis=0
    )
    position = probability * np.maximum((values == values).sum(axis=0, keepdims=True) - 1, 0)
    lower_values, upper_values = (
        np.take_along_axis(sorted_values, round_index(position).astype(int), 0)
        for round_index in (np.floor, np.ceil)
    )
    return (lower_values + (upper_values - lower_values) * (position % 1))[0]


def _compute_costs(likelihood: Likelihood, predicted: Any, measured: Any, scale: Any) -> Any:
    return likelihood.compute_cost(Observation(predicted, measured, scale))


def _compute_profile_likelihood(
    costs: Floats, weights: Floats, power: int, normalizer: float
) -> float:
    """Return the log-likelihood of a density ∝ exp(-weight·cost/dispersion), at its maximum.

    `normalizer` is the integral of that function at a dispersion of 1.
    """
    dispersion = power * float(np.mean(weights * costs))
    if not dispersion > 0:
        return math.inf if dispersion == 0 else -math.inf
    mean_log_likelihood = (np.log(weights).mean() - math.log(dispersion) - 1) / power - math.log(
        normalizer
    )
    return float(len(costs) * mean_log_likelihood)


class SquaredError(Likelihood):
    title = "mean squared error"
    power, is_least_squares, is_residual, implicit_parameter_count = 2, True, True, 1

    def compute_cost(self, sample: Observation) -> Any:
        residual = sample.residual
        return residual * residual

    def compute_quadratic_terms(self, sample: Observation) -> list[QuadraticTerm]:
        return [QuadraticTerm(sample.residual, 1.0)]

    def compute_error_costs(self, errors: Any, measured: Floats, scale: Any) -> Floats:
        return errors**2

    def compute_log_likelihood(self, costs: Floats, weights: Floats, sample: Observation) -> float:
        return _compute_profile_likelihood(costs / 2, weights, 2, math.sqrt(2 * math.pi))


class _RobustLoss(Likelihood):
    is_robust, is_residual, implicit_parameter_count = True, True, 1
    # Far from the solution such a loss is nearly flat, so some searches begin as least squares.
    schedules: ClassVar[tuple[tuple[float, ...], ...]] = ((1e3, 0.1, 0), (0,))
    tie_tolerance = 1e-13  # One outlier adds a constant that dominates the loss.


class AbsoluteError(_RobustLoss):
    """The absolute error. Its scale is only the minimum residual by which a local solve divides."""

    title = "mean absolute error"
    power, is_nonsmooth = 1, True
    schedules = tuple((first_smoothing, 1e-2, 1e-4, 1e-6, 0) for first_smoothing in (1e3, 1e-3))

    def compute_cost(self, sample: Observation) -> Any:
        abs_residual, width = jnp.abs(sample.residual), sample.smoothing
        return abs_residual + jnp.maximum(width - abs_residual, 0) ** 2 / (
            2 * jnp.where(width > 0, width, 1)
        )

    def compute_quadratic_terms(self, sample: Observation) -> list[QuadraticTerm]:
        min_residual = jnp.maximum(sample.scale, sample.smoothing)
        return [
            QuadraticTerm(
                sample.residual, 0.5 / jnp.maximum(jnp.abs(sample.residual), min_residual)
            )
        ]

    def compute_error_costs(self, errors: Any, measured: Floats, scale: Any) -> Floats:
        return errors

    def compute_log_likelihood(self, costs: Floats, weights: Floats, sample: Observation) -> float:
        return _compute_profile_likelihood(costs, weights, 1, 2)


class Huber(_RobustLoss):
    title = "mean Huber loss"
    power, has_scale = 2, True
    tuning_constant = 1.345  # 95% as efficient as least squares on normal noise.

    def compute_cost(self, sample: Observation) -> Any:
        abs_residual = jnp.abs(sample.residual)
        clipped_residual = jnp.minimum(abs_residual, jnp.maximum(sample.scale, sample.smoothing))
        return clipped_residual * (abs_residual - clipped_residual / 2)

    def compute_quadratic_terms(self, sample: Observation) -> list[QuadraticTerm]:
        scale = jnp.maximum(sample.scale, sample.smoothing)
        return [
            QuadraticTerm(
                sample.residual, 0.5 * scale / jnp.maximum(jnp.abs(sample.residual), scale)
            )
        ]

    def compute_error_costs(self, errors: Any, measured: Floats, scale: Any) -> Floats:
        clipped_errors = np.minimum(errors, scale)
        return clipped_errors * (errors - clipped_errors / 2)

    def compute_log_likelihood(self, costs: Floats, weights: Floats, sample: Observation) -> float:
        threshold = self.tuning_constant
        normalizer = math.sqrt(2 * math.pi) * math.erf(
            threshold / 2**0.5
        ) + 2 / threshold / math.exp(threshold**2 / 2)
        std = sample.scale / threshold
        return -float(weights @ (costs / std**2 + np.log(normalizer * std)))


class Cauchy(_RobustLoss):
    title = "mean Cauchy loss"
    has_scale, tie_tolerance = True, 1e-8
    tuning_constant = 2.385  # As efficient as Huber's.

    def compute_cost(self, sample: Observation) -> Any:
        return jnp.log1p((sample.residual / jnp.maximum(sample.scale, sample.smoothing)) ** 2)

    def compute_quadratic_terms(self, sample: Observation) -> list[QuadraticTerm]:
        scale, residual = jnp.maximum(sample.scale, sample.smoothing), sample.residual
        return [QuadraticTerm(residual, 1 / (scale * scale + residual * residual))]

    def compute_error_costs(self, errors: Any, measured: Floats, scale: Any) -> Floats:
        return np.log1p((errors / scale) ** 2)

    def compute_log_likelihood(self, costs: Floats, weights: Floats, sample: Observation) -> float:
        return -float(weights @ (costs + np.log(math.pi * sample.scale)))


class RelativeError(Likelihood):
    """The loss for noise whose variance is proportional to predicted² + scale².

    It is Wedderburn's quasi-deviance, which leaves the mean unbiased for any distribution.
    """

    title = "mean relative deviance"
    has_scale, surrogate_policy, implicit_parameter_count = True, "always", 2

    def compute_cost(self, sample: Observation) -> Any:
        p, y, r, s = sample.predicted, sample.measured, sample.residual, sample.scale
        angle = jnp.arctan2(-s * r, s * s + y * p)
        return 2 * y / s * angle + jnp.log1p(r * (y + p) / (s * s + y * y))

    def compute_quadratic_terms(self, sample: Observation) -> list[QuadraticTerm]:
        return [QuadraticTerm(sample.residual, 1 / (sample.scale**2 + sample.predicted**2))]

    def compute_default_scale(self, measured: Floats, unit: Any) -> Any:
        low_quantile = compute_column_quantile(np.abs(measured), 0.05)
        return np.where(low_quantile > 0, low_quantile, 1e-3 * unit)

    def estimate_variances(self, measured: Floats, scale: float, table: Floats) -> Floats:
        return scale**2 + measured**2

    def compute_error_costs(self, errors: Any, measured: Floats, scale: Any) -> Floats:
        return errors**2 / (scale**2 + measured**2)

    def compute_log_likelihood(self, costs: Floats, weights: Floats, sample: Observation) -> float:
        weights = weights / (sample.scale**2 + sample.predicted**2)
        return _compute_profile_likelihood(
            sample.residual**2 / 2, weights, 2, math.sqrt(2 * math.pi)
        )


@dataclass(frozen=True)
class CrossEntropy(Likelihood):
    """One output is the probability of a 1. Several are one-hot classes, normalized to sum to 1."""

    class_count: int = 1
    title = "mean cross-entropy"

    def specialize_for_outputs(self, count: int) -> Likelihood:
        return CrossEntropy(count)

    def apply_link(self, predictions: Sequence[Any]) -> Sequence[Any]:
        prediction_sum = sum(predictions)
        return (
            predictions
            if self.class_count == 1
            else [prediction / prediction_sum for prediction in predictions]
        )

    def compute_cost(self, sample: Observation) -> Any:
        p, y = sample.predicted, sample.measured
        cost = -y * vector_math.log(_add_epsilon(p))
        if self.class_count == 1:
            cost -= (1 - y) * vector_math.log(_add_epsilon(1 - p))
        return jnp.where((p >= 0) & (p <= 1), self.class_count * cost, jnp.nan)

    def compute_quadratic_terms(self, sample: Observation) -> list[QuadraticTerm]:
        p = sample.predicted
        variance = _add_epsilon(p) * (_add_epsilon(1 - p) if self.class_count == 1 else 1)
        return [QuadraticTerm(sample.residual, 0.5 * self.class_count / variance)]

    def find_invalid_measurements(self, measured: Floats) -> tuple[np.ndarray, str]:
        return (measured < 0) | (
            measured > 1
        ), "from 0 to 1, with a column for each of many classes"

    def compute_error_costs(self, errors: Any, measured: Floats, scale: Any) -> Floats:
        return errors

    def compute_log_likelihood(self, costs: Floats, weights: Floats, sample: Observation) -> float:
        return -float(weights @ costs) / self.class_count


def _add_epsilon(probability: Any) -> Any:
    """Return `probability` plus a tiny constant, so that a saturated sigmoid has a finite cost."""
    return probability + (1e-30 if probability.dtype == jnp.float64 else 1e-20)


@dataclass(frozen=True)
class FunctionLoss(Likelihood):
    """A user's function `(predicted, measured)` of one sample."""

    function: Callable[[Any, Any], Any] = field(compare=False)
    fingerprint: Hashable = None
    surrogate_policy = "sometimes"

    @classmethod
    def from_function(cls, function: Callable[[Any, Any], Any]) -> FunctionLoss:
        """Wrap `function`. It is traced on every call, because its globals may have changed."""
        example = np.zeros(2)
        compute_cost = lambda *pair: cls(function).compute_cost(Observation(*pair))  # noqa: E731
        return cls(function, backend.compute_fingerprint(compute_cost, example, example))

    @property
    def title(self) -> str:  # type: ignore[override]
        return (
            f"mean of {getattr(self.function, '__name__', 'the given loss')}(predicted, measured)"
        )

    def compute_cost(self, sample: Observation) -> Any:
        def compute_sample_cost(predicted: Any, measured: Any) -> Any:
            cost = jnp.asarray(self.function(predicted, measured))
            if cost.size != 1 or jnp.iscomplexobj(cost):
                raise ValueError(
                    f"The loss returned {cost.dtype} of shape {cost.shape}. It must return one "
                    "real number for one prediction and one measurement."
                )
            return cost.reshape(()).astype(predicted.dtype)

        return jnp.vectorize(compute_sample_cost)(sample.predicted, sample.measured)

    def compute_quadratic_terms(self, sample: Observation) -> list[QuadraticTerm]:
        def compute_gradient(predicted: Any) -> Any:
            def compute_cost(prediction: Any) -> Any:
                return self.compute_cost(sample._replace(predicted=prediction))

            return jax.jvp(compute_cost, (predicted,), (jnp.ones_like(predicted),))[1]

        unit_tangent = jnp.ones_like(sample.predicted)
        gradient, second_derivative = jax.jvp(
            compute_gradient, (sample.predicted,), (unit_tangent,)
        )
        # The secant to a perfect fit majorizes a robust loss, and is the Fisher weight for counts.
        residual = sample.residual
        secant = gradient / jnp.copysign(jnp.maximum(jnp.abs(residual), sample.scale), residual)
        curvature = jnp.where(
            (secant > 0) & (jnp.abs(residual) > sample.scale), secant, second_derivative
        )
        curvature = jnp.where(curvature > 0, curvature, jnp.abs(secant))
        return [QuadraticTerm(jnp.where(curvature > 0, gradient / curvature, 0), curvature / 2)]


LOSSES: dict[str, Likelihood] = {
    "mse": SquaredError(),
    "mae": AbsoluteError(),
    "huber": Huber(),
    "cauchy": Cauchy(),
    "relative": RelativeError(),
    "cross_entropy": CrossEntropy(),
}


def to_likelihood(loss: Any) -> Likelihood:
    """Return the `Likelihood` for `loss`, which is a name, a function or None."""
    if callable(loss):
        return FunctionLoss.from_function(loss)
    if not isinstance(loss, str | None) or (loss := loss or "mse") not in LOSSES:
        raise ValueError(
            f"loss must be one of {tuple(LOSSES)}, or a function (predicted, measured), not "
            f"{loss!r}."
        )
    return LOSSES[loss]
