"""One output's weighted least-squares residuals and noise model, for a batch of data sets.

This is the batched counterpart of `inference.linearization` and `inference.noise`.
"""

from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gajax.backend.vector_math import log
from gajax.inference.batched.autoregression import compute_correlated_gram, fit_autoregression
from gajax.inference.noise import (
    MIN_NOISE_MODEL_DOF,
    PROPORTIONAL_DEVIANCE_MARGIN,
    PROPORTIONAL_FRACTIONS,
    get_growth_penalty,
)
from gajax.objective.likelihoods import Likelihood, Observation, QuadraticTerm
from gajax.solvers.quadratic import eliminate_unknowns

# Lag-1 autocorrelations in standard errors: one that is significant, and one that justifies a
# longer search.
_PATTERN_Z_SCORE, _SUSPECT_Z_SCORE = 3.3, 2.5
_MIN_CORRELATION = 0.2  # On a long series any defect is significant.
_MIN_CUBIC_DOF = 24  # With fewer degrees of freedom, the polynomial is a quadratic.
_MIN_PROBE_PIVOT = 1e-11


class NoiseEstimate(NamedTuple):
    """The noise model fitted to one output's weighted residuals."""

    gram: Any  # The normal equations, with each row weighted by its relative variance.
    variance: Any
    degrees_of_freedom: Any
    kurtosis_factor: (
        Any  # The factor by which heteroscedasticity reduces the effective sample size.
    )
    autocorrelation: Any  # Of neighboring samples; 0 if the noise is white.
    is_patterned: Any  # Whether the lag-1 autocorrelation is significant.
    is_suspect: Any  # Whether there is weak evidence of autocorrelation, or an outlier.


class Residuals:
    """One output's linearized residuals, as float[rows, batch] arrays."""

    def __init__(
        self,
        likelihood: Likelihood,
        weights: Any,
        sample: Observation,
        jacobians: Any,
        parameter_count: int,
    ) -> None:
        """`jacobians` are float[rows, directions, batch]: parameters, then measured starts."""
        self.likelihood, self.weights, self.sample, self.parameter_count = (
            likelihood,
            weights,
            sample,
            parameter_count,
        )
        self.is_scored = weights > 0
        self.sample_count = self.is_scored.sum(axis=0)
        squares = likelihood.compute_quadratic_terms(sample)
        if not (likelihood.is_least_squares or likelihood.is_density):
            squares = [self._compute_pseudo_residuals(*squares)]
        self.precisions = jnp.where(self.is_scored, weights * squares[0].weight, 0)
        self.vectors = [self._create_weighted_rows(square, jacobians) for square in squares]
        self.grams = [_compute_gram(array) for array in self.vectors]

    def _create_weighted_rows(self, square: QuadraticTerm, jacobians: Any) -> jax.Array:
        jacobian = square.combine_changes([jnp.moveaxis(array, 1, 0) for array in jacobians])
        rows = jnp.concatenate([jacobian, square.residual[None]])
        rows = jnp.moveaxis(rows * jnp.sqrt(self.weights * square.weight), 0, 1)
        return jnp.where(self.is_scored[:, None] & jnp.isfinite(rows), rows, 0)

    def compute_rms(self, differences: Any) -> jax.Array:
        """Return the root mean square of `differences` over the scored rows."""
        squares = jnp.where(self.is_scored, differences, 0) ** 2
        return jnp.sqrt(sum_rows(squares) / jnp.maximum(self.sample_count, 1))

    @cached_property
    def noise_std(self) -> jax.Array:
        """The robust standard deviation, from the median absolute residual."""
        magnitudes, is_zero = jnp.abs(self.sample.residual), self.sample.measured == 0
        return (
            1.4826
            * self._compute_median(magnitudes, self.is_scored & ((magnitudes > 0) | ~is_zero))[0]
        )

    def _compute_median(self, magnitudes: Any, is_included: Any) -> tuple[Any, Any]:
        """Return the median of the included `magnitudes`, and the mask of those that it used."""
        magnitudes, included_count = (
            jnp.where(is_included, magnitudes, jnp.inf),
            is_included.sum(axis=0),
        )
        # A loss with a corner passes through a sample for each parameter.
        skipped_count = jnp.minimum(
            self.parameter_count * self.likelihood.is_nonsmooth, included_count // 2
        )
        rank_sum = skipped_count + included_count - 1
        lower_median, upper_median, largest_skipped = _select_by_rank(
            magnitudes, jnp.stack([rank_sum // 2, (rank_sum + 1) // 2, skipped_count - 1])
        )
        return (lower_median + upper_median) / 2, is_included & (
            (magnitudes > largest_skipped) | (skipped_count == 0)
        )

    def _compute_pseudo_residuals(self, square: QuadraticTerm) -> QuadraticTerm:
        """Return Huber's pseudo-residuals: psi divided by the mean derivative of psi."""
        sample = self.sample
        base_weights = self.likelihood.compute_quadratic_terms(
            sample._replace(measured=sample.predicted)
        )[0].weight
        has_base_weights = (not self.likelihood.is_residual) & (
            (base_weights > 0) | ~self.is_scored
        ).all(axis=0)
        base_weights = jnp.where(has_base_weights, base_weights, jnp.ones_like(self.weights))
        median_residual, is_included = self._compute_median(
            jnp.abs(sample.residual) * jnp.sqrt(base_weights), self.is_scored
        )
        step_sizes = jnp.maximum(
            2 * median_residual * self.sample_count**-0.2 / jnp.sqrt(base_weights),
            sample.scale / 1e3,
        )

        def compute_psi(shift: Any) -> Any:
            (shifted_square,) = self.likelihood.compute_quadratic_terms(
                sample._replace(measured=sample.measured - shift)
            )
            return shifted_square.residual * shifted_square.weight

        psi_derivatives = (compute_psi(step_sizes) - compute_psi(-step_sizes)) / (
            2 * step_sizes * base_weights
        )
        weights = jnp.where(is_included & jnp.isfinite(psi_derivatives), self.weights, 0)
        mean_derivative = sum_rows(jnp.where(weights > 0, weights * psi_derivatives, 0)) / sum_rows(
            weights
        )
        pseudo_residuals = square.residual * square.weight / (base_weights * mean_derivative)
        is_valid = mean_derivative > 0
        return QuadraticTerm(
            jnp.where(is_valid, pseudo_residuals, sample.residual),
            jnp.where(is_valid, base_weights * mean_derivative, 1),
        )

    @cached_property
    def start_weight(self) -> jax.Array:
        """The precision of a measured initial value: that of the first scored sample."""
        rows = jnp.arange(len(self.weights))[:, None]
        first_row = jnp.where(self.is_scored, rows, len(rows)).min(axis=0)
        return jnp.where(rows == first_row, self.precisions, 0).max(axis=0)

    def estimate_noise(self, starts: Any) -> NoiseEstimate:
        """Fit the noise model. `starts` masks the directions of this output's initial values."""
        vectors, gram = self.vectors[0], self.grams[0]
        # Each initial value is a regressor, or its error would appear as autocorrelation.
        prior_gram = np.diag(np.append(starts, False))[..., None] * self.start_weight
        reduced_gram, pivots = eliminate_unknowns(gram + prior_gram, range(len(starts)))
        dof = self.sample_count + starts.sum() - (pivots > 1e-13).sum(axis=0)
        innovations = vectors[:, -1] - jnp.sum(vectors[:, :-1] * reduced_gram[:-1, -1], axis=1)
        kurtosis_factor, autocorrelation = (
            jnp.ones_like(self.start_weight),
            jnp.zeros_like(reduced_gram[-1, -1]),
        )
        # After elimination, the last diagonal entry is the residual sum of squares.
        squares = reduced_gram[-1, -1]
        self.whitened = vectors
        self.variance_factors: Any = 1.0
        if (
            not self.likelihood.is_density
            and len(innovations) >= MIN_NOISE_MODEL_DOF + self.parameter_count
        ):
            has_model = dof >= MIN_NOISE_MODEL_DOF
            variance_factors = jnp.where(has_model, self._fit_variance_factors(prior_gram, dof), 1)
            start_factor_sum = sum_rows(
                jnp.where(self.precisions == self.start_weight, variance_factors, 0)
            )
            prior_gram /= start_factor_sum / (self.precisions == self.start_weight).sum(axis=0)
            std_factors, self.variance_factors = (
                jnp.sqrt(variance_factors)[:, None],
                variance_factors,
            )
            self.whitened, innovations = vectors / std_factors, innovations / std_factors[:, 0]
            model = fit_autoregression(self.whitened, self.is_scored, prior_gram, dof)
            autocorrelation = jnp.where(has_model, model.autocorrelation, 0)
            squares = jnp.where(autocorrelation != 0, model.squares, model.white_squares)
            gram = compute_correlated_gram(vectors * std_factors, self.is_scored, autocorrelation)
            variance_factors *= self.is_scored
            kurtosis_factor = (
                self.sample_count
                * sum_rows(variance_factors * variance_factors)
                / sum_rows(variance_factors) ** 2
            )
            # An uncertain correlation makes the variances uncertain too, as few samples would.
            kurtosis_factor += jnp.where(
                autocorrelation != 0, dof * model.log_variance_error**2 / 2, 0
            )
        variance = jnp.maximum(squares, 0) / jnp.maximum(dof, 1)
        return NoiseEstimate(
            gram,
            variance,
            dof,
            kurtosis_factor,
            autocorrelation,
            *self._test_innovations(innovations),
        )

    def test_polynomial(self, column: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Return the fraction of the residuals that a cubic in `column` explains.

        The other two values are the degrees of freedom of its F test. Call `estimate_noise` first.
        """
        extremes = (
            jnp.where(self.is_scored, sign * column, -jnp.inf).max(axis=0) for sign in (-1, 1)
        )
        negated_low, maximum = extremes
        x = (2 * column - maximum + negated_low) / jnp.where(
            maximum > -negated_low, maximum + negated_low, 1
        )
        powers = [
            1 + 0 * x,
            x,
            x * x,
            x * x * x * (self.sample_count - self.parameter_count >= _MIN_CUBIC_DOF),
        ]
        test_regressors = jnp.where(self.is_scored[:, None], jnp.stack(powers, axis=1), 0)
        test_regressors *= jnp.sqrt(self.precisions / self.variance_factors)[:, None]
        base_count = self.whitened.shape[1] - 1
        gram = _compute_gram(
            jnp.concatenate([self.whitened[:, :-1], test_regressors, self.whitened[:, -1:]], axis=1)
        )
        base_rss = eliminate_unknowns(gram, range(base_count))[0][-1, -1]
        reduced_gram, pivots = eliminate_unknowns(gram, range(len(gram) - 1))
        is_independent = pivots > _MIN_PROBE_PIVOT
        added_count = is_independent[base_count:].sum(axis=0)
        return (
            1 - reduced_gram[-1, -1] / base_rss,
            added_count,
            self.sample_count - is_independent.sum(axis=0),
        )

    def compute_chi_squared(self) -> jax.Array:
        """Return Pearson's χ², in which a count's variance is at least 1."""
        squares = 2 * self.vectors[0][:, -1] ** 2 / jnp.where(self.is_scored, self.weights, 1)
        if getattr(self.likelihood, "is_count", False):
            squares *= jnp.where(
                self.is_scored, jnp.minimum(self.weights / self.precisions / 2, 1), 0
            )
        return sum_rows(squares)

    def _test_innovations(self, innovations: Any) -> tuple[jax.Array, jax.Array]:
        """Return the `is_patterned` and `is_suspect` flags of `NoiseEstimate`."""
        lag_products, sum_of_squares = (
            innovations[1:] * innovations[:-1],
            sum_rows(innovations * innovations),
        )
        autocovariance, error = sum_rows(lag_products), sum_of_squares / jnp.sqrt(self.sample_count)
        is_patterned = autocovariance > jnp.maximum(
            _PATTERN_Z_SCORE * error, _MIN_CORRELATION * sum_of_squares
        )
        is_patterned &= autocovariance > _SUSPECT_Z_SCORE * jnp.sqrt(
            sum_rows(lag_products * lag_products)
        )  # Not due to a few outliers.
        # Each fitted parameter biases the correlation by about -1/count.
        is_weakly_correlated = (
            jnp.abs(autocovariance + self.parameter_count * sum_of_squares / self.sample_count)
            > _SUSPECT_Z_SCORE * error
        )
        has_outlier = (
            jnp.max(innovations * innovations, axis=0)
            > (2 * log(1.0 * self.sample_count) + 6) * sum_of_squares / self.sample_count
        )
        return is_patterned, is_patterned | is_weakly_correlated | has_outlier

    def _fit_variance_factors(self, prior_gram: Any, dof: Any) -> jax.Array:
        """Return each row's variance relative to its weight, allowing for proportional noise."""
        squared_predictions = (self.sample.predicted / self.compute_rms(self.sample.predicted)) ** 2
        precisions = self.precisions / sum_rows(self.precisions) * self.sample_count

        def compute_factors(proportion: Any) -> Any:
            variance_factors = precisions * (1 - proportion + proportion * squared_predictions)
            return jnp.where(self.is_scored & (proportion >= 0), variance_factors, 1)

        def compute_reml_deviance(proportion: Any) -> Any:
            variance_factors = compute_factors(proportion)
            gram = _compute_gram(self.vectors[0], 1 / variance_factors) + prior_gram
            reduced_gram, pivots = eliminate_unknowns(gram, range(len(gram) - 1))
            diagonal = jnp.stack([gram[i, i] for i in range(len(gram) - 1)])
            log_determinant = sum_rows(log(jnp.where(pivots > 1e-13, pivots * diagonal, 1)))
            return (
                dof * log(reduced_gram[-1, -1]) + log_determinant + sum_rows(log(variance_factors))
            )

        def select_proportion(best_result: Any, candidate: Any) -> Any:
            """Update `best_result`: the lowest penalized deviance, and the selected proportion."""
            deviance = compute_reml_deviance(candidate)
            deviance += get_growth_penalty(dof, jnp) * (candidate > 0)
            is_selected = deviance < best_result[0] + PROPORTIONAL_DEVIANCE_MARGIN * (
                best_result[1] > 0
            )
            return (
                jnp.fmin(deviance, best_result[0]),
                jnp.where(is_selected, candidate, best_result[1]),
            ), None

        initial_state = jnp.full(dof.shape, jnp.inf), jnp.full(dof.shape, -1.0)
        return compute_factors(
            lax.scan(select_proportion, initial_state, np.append(-1, PROPORTIONAL_FRACTIONS))[0][1]
        )


def sum_rows(rows: jax.Array) -> jax.Array:
    """Sum along the first axis sequentially, so that zero padding does not change any bit."""
    return lax.scan(
        lambda partial_sum, row: (partial_sum + row, None), jnp.zeros_like(rows[0]), rows
    )[0]


def _compute_gram(vectors: jax.Array, factors: Any = None) -> jax.Array:
    def add_row(gram: jax.Array, row: Any) -> Any:
        vector, factor = row
        return gram + vector[:, None] * (vector if factor is None else vector * factor), None

    return lax.scan(add_row, jnp.zeros((vectors.shape[1], *vectors.shape[1:])), (vectors, factors))[
        0
    ]


def _select_by_rank(magnitudes: jax.Array, ranks: jax.Array) -> jax.Array:
    """Return the order statistics at ranks[:, batch] by bisection, as a kernel cannot sort."""
    bits = lax.bitcast_convert_type(magnitudes, jnp.int64)[:, None]

    def refine_bit(bit_index: Any, result_bits: jax.Array) -> jax.Array:
        candidate_bits = result_bits | 1 << (62 - bit_index)
        return jnp.where((bits < candidate_bits).sum(axis=0) <= ranks, candidate_bits, result_bits)

    result_bits = lax.fori_loop(0, 63, refine_bit, jnp.zeros(ranks.shape, jnp.int64))
    return lax.bitcast_convert_type(result_bits, jnp.float64)
