"""The distributions of ~ lines. A cost is the negative log-density, including its constants."""

import math
from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
lazy from scipy.special import stdtrit
lazy from scipy.stats import betabinom, nbinom

from gajax.backend.vector_math import log
from gajax.objective.likelihoods import (
    Likelihood,
    Observation,
    QuadraticTerm,
    compute_column_quantile,
)
from gajax.records import Floats

_HALF_LOG_TAU = 0.5 * math.log(math.tau)
# A negative mean count costs (mean/_PENALTY_SCALE)², so that a local solve returns to positive
# means.
_PENALTY_SCALE, _SMALL_COUNT = 1e-2, 1e-3
_MIN_CENSORED_RATIO = 1e-15  # A median below this fraction of a detection limit counts as 0.

# Fisher information as a sum of squares. The i-th coefficient tuple has 1 at index i and zeros
# before it.
Information = list[tuple[tuple[Any, ...], Any]]


@dataclass(frozen=True)
class Distribution(Likelihood):
    """The noise distribution of one output, or the distribution of a prior."""

    # The source of the scale: a constant, the model, or the table column at this index.
    scale_source: Literal["even", "modelled"] | int = "even"
    has_factorials: bool = True  # Whether a count's cost includes the log-factorial constants.

    is_density = True
    is_count: ClassVar[bool] = False
    surrogate_policy: ClassVar[Literal["never", "sometimes", "always"]] = "always"

    @property
    def title(self) -> str:  # type: ignore[override]
        return f"mean negative log-likelihood, {self.name}"

    @property
    @abstractmethod
    def name(self) -> str:
        """The display name of the distribution."""

    @abstractmethod
    def compute_variance(self, sample: Observation) -> Any:
        """Return the variance of a measurement (of its logarithm, if lognormal), in NumPy."""

    @abstractmethod
    def draw_measurements(self, rng: np.random.Generator, sample: Observation) -> Floats:
        """Return random measurements around the predictions of `sample`, in NumPy."""

    @abstractmethod
    def compute_quantile(
        self,
        probability: float,
        sample: Observation,
        standard_error: Floats,
        degrees_of_freedom: Any,
    ) -> Floats:
        """Return a quantile of a new measurement, given the prediction's `standard_error`."""

    @property
    def without_constants(self) -> Likelihood:
        return replace(self, has_factorials=False)

    def compute_information(self, sample: Observation) -> Information:
        """Return the Fisher information with respect to the prediction, then each argument."""
        raise NotImplementedError

    def compute_curvature_factor(self, sample: Observation) -> Any:
        """Return the curvature used in a search, as a multiple of the prediction's information."""
        return 1.0

    def compute_quadratic_terms(self, sample: Observation) -> list[QuadraticTerm]:
        def compute_total_cost(predicted: Any, arguments: Any) -> Any:
            return self.compute_cost(
                sample._replace(predicted=predicted, arguments=arguments)
            ).sum()

        broadcast_values = jnp.broadcast_arrays(
            sample.predicted, *sample.arguments, sample.measured
        )[:-1]
        prediction_gradient, argument_gradients = jax.grad(compute_total_cost, (0, 1))(
            broadcast_values[0], tuple(broadcast_values[1:])
        )
        gradients, squares = [prediction_gradient, *argument_gradients], []
        for index, (coefficients, weight) in enumerate(self.compute_information(sample)):
            gradient, weight = (
                gradients[index],
                weight if index else weight * self.compute_curvature_factor(sample),
            )
            gradients = [
                entry - gradient * coefficient
                for entry, coefficient in zip(gradients, (*coefficients, 0, 0), strict=False)
            ]
            squares.append(
                QuadraticTerm(jnp.where(weight > 0, gradient / weight, 0), weight / 2, coefficients)
            )
        return squares

    def find_invalid_scales(self, column: Floats, measured: Floats) -> tuple[np.ndarray, str]:
        """Return a mask of the invalid cells of the scale `column`, and the requirement as text."""
        return column <= 0, "above zero, as a standard deviation"

    def standardize_residuals(self, sample: Observation, min_variance: float) -> Floats:
        """Return Pearson residuals, in NumPy. A count's variance is at least `min_variance`."""
        variance_limit = min_variance if self.is_count else 1e-300
        return sample.residual / np.sqrt(np.maximum(self.compute_variance(sample), variance_limit))

    def shift_prediction(self, sample: Observation, offset: Floats) -> Floats:
        """Return the prediction shifted by `offset`, on a scale that keeps it in range."""
        return sample.predicted + offset

    def estimate_variances(self, measured: Floats, scale: float, table: Floats) -> Floats:
        if isinstance(self.scale_source, int):
            return table[:, self.scale_source] ** 2
        if self.scale_source == "even":
            return np.ones_like(measured)
        low_quantile = compute_column_quantile(
            np.where(measured != 0, np.abs(measured), np.nan), 0.1
        )
        return measured**2 + np.nan_to_num(low_quantile, nan=1) ** 2

    def compute_error_costs(self, errors: Any, measured: Floats, scale: Any) -> Floats:
        return np.full_like(errors, 1e-10)

    def compute_log_likelihood(self, costs: Floats, weights: Floats, sample: Observation) -> float:
        return -float(costs.sum())


def _mask_nonpositive(scale: Any) -> Any:
    return jnp.where(scale > 0, scale, jnp.nan)


def _compute_t_quantile(probability: float, degrees_of_freedom: Any) -> Any:
    return stdtrit(degrees_of_freedom, probability)


class Normal(Distribution):
    name, arity, supports_censoring = "normal", 1, True

    def _compute_z_score(self, sample: Observation) -> Any:
        return sample.residual / _mask_nonpositive(sample.arguments[0])

    def _compute_z_derivative(self, sample: Observation) -> Any:
        """Return the derivative of the z-score with respect to the prediction."""
        return 1 / sample.arguments[0]

    def _compute_log_normalizer(self, sample: Observation) -> Any:
        return _HALF_LOG_TAU

    def compute_cost(self, sample: Observation) -> Any:
        z = self._compute_z_score(sample)
        cost = z * z / 2 + log(sample.arguments[0]) + self._compute_log_normalizer(sample)
        if sample.censoring is None:
            return cost
        return jnp.where(
            sample.censoring == 0, cost, -_compute_log_normal_cdf(sample.censoring * z)
        )

    def compute_information(self, sample: Observation) -> Information:
        z_derivative, sigma = self._compute_z_derivative(sample), sample.arguments[0]
        if sample.censoring is None:
            return [((1.0,), z_derivative * z_derivative), ((0.0, 1.0), 2 / (sigma * sigma))]
        # A censored sample informs only about its z-score, and less so the farther that lies inside
        # the censored range.
        z, is_censored = self._compute_z_score(sample), sample.censoring != 0
        signed_z = sample.censoring * z
        hazard = jnp.exp(-z * z / 2 - _HALF_LOG_TAU - _compute_log_normal_cdf(signed_z))
        information_fraction = jnp.where(
            is_censored, jnp.clip(hazard * (hazard + signed_z), 1e-200, 1), 1
        )
        return [
            (
                (1.0, jnp.where(is_censored, -z / (sigma * z_derivative), 0)),
                information_fraction * z_derivative * z_derivative,
            ),
            ((0.0, 1.0), jnp.where(is_censored, 0, 2 / (sigma * sigma))),
        ]

    def compute_variance(self, sample: Observation) -> Any:
        return sample.arguments[0] ** 2

    def draw_measurements(self, rng: np.random.Generator, sample: Observation) -> Floats:
        return rng.normal(sample.predicted, sample.arguments[0])

    def compute_quantile(
        self,
        probability: float,
        sample: Observation,
        standard_error: Floats,
        degrees_of_freedom: Any,
    ) -> Floats:
        offset = _compute_t_quantile(probability, degrees_of_freedom) * np.hypot(
            standard_error, sample.arguments[0]
        )
        return sample.predicted + offset


def _compute_log_normal_cdf(z: Any) -> Any:
    """Return log Φ(z). For z below -8, where Φ underflows, it uses Mills's ratio."""
    central_z, tail_z = jnp.maximum(z, -8), jnp.minimum(z, -8)
    q = 1 / (tail_z * tail_z)
    tail_factor = (1 - q * (1 - 3 * q * (1 - 5 * q * (1 - 7 * q)))) / -tail_z
    central_log_cdf = log(0.5 * lax.erfc(-central_z / math.sqrt(2)))
    return jnp.where(
        z > -8, central_log_cdf, log(tail_factor) - tail_z * tail_z / 2 - _HALF_LOG_TAU + 0 * z
    )


class LogNormal(Normal):
    name = "lognormal"

    def _compute_z_score(self, sample: Observation) -> Any:
        return log(self._get_median(sample) / sample.measured) / _mask_nonpositive(
            sample.arguments[0]
        )

    def _compute_z_derivative(self, sample: Observation) -> Any:
        return 1 / (sample.arguments[0] * self._get_median(sample))

    def _get_median(self, sample: Observation) -> Any:
        """Return the prediction. Below an upper limit it may be zero, which has no logarithm."""
        if sample.censoring is None:
            return sample.predicted
        min_median = _MIN_CENSORED_RATIO * sample.measured
        return jnp.where(
            (sample.censoring < 0) & (sample.predicted < min_median), min_median, sample.predicted
        )

    def _compute_log_normalizer(self, sample: Observation) -> Any:
        return _HALF_LOG_TAU + log(sample.measured)

    def find_invalid_measurements(self, measured: Floats) -> tuple[np.ndarray, str]:
        return measured <= 0, "above zero. Write one below a detection limit as, say, <0.1"

    def estimate_variances(self, measured: Floats, scale: float, table: Floats) -> Floats:
        return measured**2

    def standardize_residuals(self, sample: Observation, min_variance: float) -> Floats:
        return np.log(sample.predicted / sample.measured) / sample.arguments[0]

    def shift_prediction(self, sample: Observation, offset: Floats) -> Floats:
        return _shift_on_log_scale(sample.predicted, offset)

    def draw_measurements(self, rng: np.random.Generator, sample: Observation) -> Floats:
        return sample.predicted * rng.lognormal(0, sample.arguments[0])

    def compute_quantile(
        self,
        probability: float,
        sample: Observation,
        standard_error: Floats,
        degrees_of_freedom: Any,
    ) -> Floats:
        offset = np.hypot(standard_error, sample.arguments[0] * sample.predicted)
        return self.shift_prediction(
            sample, _compute_t_quantile(probability, degrees_of_freedom) * offset
        )


def _shift_on_log_scale(predicted: Floats, offset: Floats) -> Floats:
    return predicted * np.exp(np.clip(offset / np.maximum(predicted, 1e-300), -700, 700))


@dataclass(frozen=True)
class Laplace(Normal):
    """The Laplace distribution, whose scale is the mean absolute residual."""

    is_for_search: bool = True  # If False, its quadratic terms are for standard errors.

    name, supports_censoring, is_nonsmooth = "Laplace", False, True
    surrogate_policy = "sometimes"

    @property
    def for_inference(self) -> Self:
        return replace(self, is_for_search=False)

    def _compute_abs_z_and_width(self, sample: Observation) -> tuple[Any, Any]:
        """Return the absolute z-score, and the width within which the kink at 0 is smoothed."""
        width = jnp.where(
            sample.smoothing > 0, sample.smoothing * self._compute_z_derivative(sample), 0
        )
        return jnp.abs(self._compute_z_score(sample)), lax.stop_gradient(width)

    def compute_cost(self, sample: Observation) -> Any:
        abs_z, width = self._compute_abs_z_and_width(sample)
        abs_z += jnp.maximum(width - abs_z, 0) ** 2 / (2 * jnp.where(width > 0, width, 1))
        return (
            abs_z
            + log(2 * sample.arguments[0])
            + (self._compute_log_normalizer(sample) - _HALF_LOG_TAU)
        )

    def compute_information(self, sample: Observation) -> Information:
        return [
            ((1.0,), self._compute_z_derivative(sample) ** 2),
            ((0.0, 1.0), sample.arguments[0] ** -2),
        ]

    def compute_curvature_factor(self, sample: Observation) -> Any:
        # Fisher scoring stalls at the kink. This parabola is tangent to the cost on both sides of
        # it.
        return (
            1 / jnp.maximum(jnp.maximum(*self._compute_abs_z_and_width(sample)), 1e-6)
            if self.is_for_search
            else 1.0
        )

    def compute_variance(self, sample: Observation) -> Any:
        return 2 * sample.arguments[0] ** 2

    def draw_measurements(self, rng: np.random.Generator, sample: Observation) -> Floats:
        deviates = rng.laplace(size=np.shape(sample.predicted))
        return self.shift_prediction(sample, deviates / self._compute_z_derivative(sample))

    def compute_quantile(
        self,
        probability: float,
        sample: Observation,
        standard_error: Floats,
        degrees_of_freedom: Any,
    ) -> Floats:
        noise_quantile = -math.log(
            2 * min(probability, 1 - probability)
        ) / self._compute_z_derivative(sample)
        offset = np.hypot(
            standard_error * _compute_t_quantile(probability, degrees_of_freedom), noise_quantile
        )
        return self.shift_prediction(sample, np.copysign(offset, probability - 0.5))


class LogLaplace(Laplace, LogNormal):
    name = "log-Laplace"

    def standardize_residuals(self, sample: Observation, min_variance: float) -> Floats:
        return super().standardize_residuals(sample, min_variance) / math.sqrt(2)


class StudentT(Distribution):
    name, arity, is_robust = "Student's t", 2, True
    surrogate_policy = "sometimes"  # Outliers bias least squares.

    def compute_cost(self, sample: Observation) -> Any:
        sigma, nu = map(_mask_nonpositive, sample.arguments)
        z = sample.residual / sigma
        log_normalizer = lax.lgamma(nu / 2) - lax.lgamma((nu + 1) / 2) + log(math.pi * nu) / 2
        return (nu + 1) / 2 * jnp.log1p(z * z / nu) + log(sigma) + log_normalizer

    def compute_information(self, sample: Observation) -> Information:
        sigma, nu = sample.arguments
        return [
            ((1.0,), (nu + 1) / ((nu + 3) * sigma * sigma)),
            ((0.0, 1.0, -sigma / (nu * (nu + 1))), 2 * nu / ((nu + 3) * sigma * sigma)),
            ((0.0, 0.0, 1.0), 1.5 / (nu * (nu + 1.15)) ** 2),  # Adequate for a search.
        ]

    def compute_variance(self, sample: Observation) -> Any:
        return np.full_like(sample.predicted, np.nan)  # It may not exist.

    def draw_measurements(self, rng: np.random.Generator, sample: Observation) -> Floats:
        return sample.predicted + sample.arguments[0] * rng.standard_t(sample.arguments[1])

    def compute_quantile(
        self,
        probability: float,
        sample: Observation,
        standard_error: Floats,
        degrees_of_freedom: Any,
    ) -> Floats:
        sigma, nu = sample.arguments
        offset = np.hypot(
            standard_error * _compute_t_quantile(probability, degrees_of_freedom),
            sigma * _compute_t_quantile(probability, nu),
        )
        return sample.predicted + np.copysign(offset, probability - 0.5)


def _compute_count_cost(mean: Any, measured_count: Any) -> Any:
    """Return the Poisson negative log-likelihood without its constant."""
    positive_mean = jnp.maximum(mean, 1e-300 if mean.dtype == jnp.float64 else 1e-30)
    return (
        positive_mean
        - measured_count * log(positive_mean)
        + (jnp.minimum(mean, 0) / _PENALTY_SCALE) ** 2
    )


def _compute_count_terms(mean: Any, measured_count: Any) -> tuple[Any, Any]:
    """Return half the gradient of `_compute_count_cost`, and half the Fisher information."""
    variance = jnp.where(measured_count > 0, mean, jnp.maximum(mean, _SMALL_COUNT))
    weight = jnp.where(mean > 1e-100, 0.5 / variance, _PENALTY_SCALE**-2)
    penalty_gradient = weight * (mean - jnp.maximum(measured_count, _SMALL_COUNT))
    is_zero_count = (measured_count == 0) & (mean >= 0)
    gradient = jnp.where(mean > 1e-100, 0.5 - 0.5 * measured_count / mean, penalty_gradient)
    return jnp.where(is_zero_count, 0.5, gradient), jnp.where(is_zero_count, 0.5 / variance, weight)


def _find_invalid_counts(measured: Floats) -> tuple[np.ndarray, str]:
    is_invalid = (measured < 0) | (np.abs(measured - np.round(measured)) > 1e-6)
    return is_invalid, "an integer count, not scaled and with no background subtracted"


class Poisson(Distribution):
    name, supports_censoring, is_count = "Poisson", True, True

    def compute_cost(self, sample: Observation) -> Any:
        mean, measured_count = sample.predicted, sample.measured
        cost = _compute_count_cost(mean, measured_count) + (
            lax.lgamma(measured_count + 1) if self.has_factorials else 0
        )
        if sample.censoring is None:
            return cost
        positive_mean = jnp.maximum(mean, 1e-30)
        lower_tail = lax.igammac(jnp.maximum(jnp.ceil(measured_count), 1), positive_mean)
        probability = jnp.where(
            sample.censoring < 0,
            lower_tail,
            lax.igamma(jnp.floor(measured_count) + 1, positive_mean),
        )
        penalty = (jnp.minimum(mean, 0) / _PENALTY_SCALE) ** 2
        return jnp.where(
            sample.censoring == 0, cost, penalty - log(jnp.maximum(probability, 1e-300))
        )

    def compute_quadratic_terms(self, sample: Observation) -> list[QuadraticTerm]:
        gradient, weight = _compute_count_terms(sample.predicted, sample.measured)
        if sample.censoring is not None:

            def compute_total_cost(mean: Any) -> Any:
                return self.compute_cost(sample._replace(predicted=mean)).sum()

            gradient = jnp.where(
                sample.censoring == 0, gradient, jax.grad(compute_total_cost)(sample.predicted) / 2
            )
            censored_weight = 0.5 / jnp.maximum(sample.predicted, sample.measured + 1)
            weight = jnp.where(
                (sample.censoring == 0) | (sample.predicted < 0), weight, censored_weight
            )
        return [QuadraticTerm(gradient / weight, weight)]

    def find_invalid_measurements(self, measured: Floats) -> tuple[np.ndarray, str]:
        return _find_invalid_counts(measured)

    def estimate_variances(self, measured: Floats, scale: float, table: Floats) -> Floats:
        return measured + 3  # Weights of 1/count would bias a fit well below small counts.

    def compute_variance(self, sample: Observation) -> Any:
        return sample.predicted

    def shift_prediction(self, sample: Observation, offset: Floats) -> Floats:
        return _shift_on_log_scale(sample.predicted, offset)

    def draw_measurements(self, rng: np.random.Generator, sample: Observation) -> Floats:
        return rng.poisson(np.maximum(sample.predicted, 0)).astype(float)

    def compute_quantile(
        self,
        probability: float,
        sample: Observation,
        standard_error: Floats,
        degrees_of_freedom: Any,
    ) -> Floats:
        mean = np.maximum(sample.predicted, 1e-12)
        dispersion = mean**2 / (standard_error**2 + 1e-9 * mean)
        return nbinom.ppf(probability, dispersion, dispersion / (dispersion + mean))


class Binomial(Distribution):
    """The binomial distribution. Its prediction is the mean count: trials times probability."""

    name, arity, is_count = "binomial", 1, True

    def compute_cost(self, sample: Observation) -> Any:
        mean, measured_count, (trials,) = sample.predicted, sample.measured, sample.arguments
        log_binomial = (
            lax.lgamma(trials + 1)
            - lax.lgamma(measured_count + 1)
            - lax.lgamma(trials - measured_count + 1)
        )
        count_costs = _compute_count_cost(mean, measured_count) + _compute_count_cost(
            trials - mean, trials - measured_count
        )
        normalizer = trials * log(jnp.maximum(trials, 1)) - trials
        return (
            count_costs + normalizer - log_binomial
            if self.has_factorials
            else count_costs + normalizer
        )

    def compute_quadratic_terms(self, sample: Observation) -> list[QuadraticTerm]:
        mean, measured_count, (trials,) = sample.predicted, sample.measured, sample.arguments
        (gradient, weight), (failure_gradient, failure_weight) = map(
            _compute_count_terms,
            (mean, trials - mean),
            (measured_count, trials - measured_count),
            strict=False,
        )
        return [
            QuadraticTerm(
                (gradient - failure_gradient) / (weight + failure_weight), weight + failure_weight
            )
        ]

    def find_invalid_measurements(self, measured: Floats) -> tuple[np.ndarray, str]:
        return _find_invalid_counts(measured)

    def find_invalid_scales(self, column: Floats, measured: Floats) -> tuple[np.ndarray, str]:
        return column < measured, "at least the count, as the number of trials"

    def estimate_variances(self, measured: Floats, scale: float, table: Floats) -> Floats:
        return (
            table[:, self.scale_source] + 1
            if isinstance(self.scale_source, int)
            else np.ones_like(measured)
        )

    def compute_variance(self, sample: Observation) -> Any:
        return sample.predicted * (1 - self._compute_probability(sample))

    def _compute_probability(self, sample: Observation) -> Floats:
        return np.clip(sample.predicted / np.maximum(sample.arguments[0], 1), 1e-12, 1 - 1e-12)

    def shift_prediction(self, sample: Observation, offset: Floats) -> Floats:
        success_probability, trials = self._compute_probability(sample), sample.arguments[0]
        shift = np.clip(
            offset / (np.maximum(trials, 1) * success_probability * (1 - success_probability)),
            -300,
            300,
        )
        return trials / (1 + (1 - success_probability) / success_probability * np.exp(-shift))

    def draw_measurements(self, rng: np.random.Generator, sample: Observation) -> Floats:
        return rng.binomial(
            sample.arguments[0].round().astype(int), self._compute_probability(sample)
        ).astype(float)

    def compute_quantile(
        self,
        probability: float,
        sample: Observation,
        standard_error: Floats,
        degrees_of_freedom: Any,
    ) -> Floats:
        success_probability, trials = self._compute_probability(sample), sample.arguments[0].round()
        concentration = np.clip(
            success_probability
            * (1 - success_probability)
            * (trials / (standard_error + 1e-150)) ** 2
            - 1,
            1e-3,
            1e6,
        )
        return betabinom.ppf(
            probability,
            trials,
            success_probability * concentration,
            (1 - success_probability) * concentration,
        )


DISTRIBUTIONS: dict[str, type[Distribution]] = {
    "normal": Normal,
    "lognormal": LogNormal,
    "laplace": Laplace,
    "loglaplace": LogLaplace,
    "student_t": StudentT,
    "poisson": Poisson,
    "binomial": Binomial,
}


@dataclass(frozen=True)
class Prior:
    """A distribution with fixed arguments, for a parameter or a derived constant."""

    distribution: Distribution
    center: float
    arguments: tuple[float, ...]
    weight: float  # The fraction of its cost that each experiment adds.

    def _create_observation(self, value: Any, predicted: Any = None) -> Observation:
        center, *arguments = (number + 0 * value for number in (self.center, *self.arguments))
        return Observation(
            center if predicted is None else predicted, value, arguments=(*arguments,)
        )

    def compute_cost(self, value: jax.Array) -> Any:
        """Return the negative log-density at `value`, times `weight`."""
        return self.weight * self.distribution.compute_cost(self._create_observation(value))

    def compute_quadratic_term(self, value: jax.Array) -> QuadraticTerm:
        """Return the quadratic model of the cost around `value`."""
        gradient = jax.grad(lambda x: self.compute_cost(x).sum())(value)
        weight = (
            self.weight
            * self.distribution.compute_information(self._create_observation(value, value))[0][1]
        )
        weight *= self.distribution.compute_curvature_factor(self._create_observation(value))
        return QuadraticTerm(gradient / weight, weight / 2)
