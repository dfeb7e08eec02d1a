"""Selection of the default noise model: least squares, unless the data clearly reject it."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from gajax.inference import heteroscedasticity
from gajax.inference.diagnosis import Diagnosis
from gajax.inference.heteroscedasticity import ProportionalNoise
from gajax.inference.linearization import Linearization, predict_candidates
from gajax.inference.warnings import check_residual_patterns
from gajax.methods import Hybrid, Method
from gajax.objective import FitProblem
from gajax.result.fit import Fit
from gajax.runs import run_calibration_fit

# The standard errors of least squares are robust to heteroscedasticity. So it is replaced only if
# an estimate shifts by this many of the alternative fit's standard errors, or if its standard
# errors are this many times as large.
_MIN_SHIFT, _MIN_STDERR_RATIO = 4.0, 3.0
# With feedback the standard errors are not robust, so a smaller shift is significant.
_MIN_FEEDBACK_SHIFT = 0.5
# A free run with this many times the error of least squares has diverged from the data.
_MAX_FREE_RUN_ERROR_RATIO = 20


class NoiseProposal(NamedTuple):
    """The problem under an alternative noise model, and the acceptance test for its fit."""

    problem: FitProblem
    initial_guess: dict[str, float]  # Expected to be near the optimum of `problem`.
    evaluations: int  # Used to find `initial_guess`.
    is_accepted: Callable[[Fit], bool]


def propose_noise_models(result: Fit) -> Iterator[NoiseProposal]:
    """Yield the noise models to try, if `result` used the default method and no explicit loss."""
    problem, diagnostics = result.problem, result.diagnostics
    if not isinstance(problem, FitProblem) or not isinstance(diagnostics, Diagnosis):
        return
    setup, linearization = problem.setup, diagnostics.linearization
    is_automatic = (
        "loss" in result.trail.job.automatic and setup.loss is None and setup.weights is None
    )
    if (
        not is_automatic
        or not isinstance(result.method, Hybrid)
        or not problem.likelihood.is_least_squares
    ):
        return
    if (
        linearization is None
        or result.loss <= problem.tolerances.negligible
        or meets_target(result)
    ):
        return
    with np.errstate(all="ignore"):
        noise_order = heteroscedasticity.select_feedback_noise_order(linearization)
        proportional_fit = (
            _fit_proportional_noise(linearization)
            if heteroscedasticity.may_be_proportional(linearization)
            else None
        )
    if noise_order:
        whitened_problem = problem.replace_options(noise_order=noise_order)
        initial_guess = {key: result.params[key] for key in problem.space.keys}
        yield NoiseProposal(whitened_problem, initial_guess, 0, partial(_has_feedback_bias, result))
    if proportional_fit:
        yield NoiseProposal(
            *proportional_fit,
            lambda new_fit: (
                _has_unpatterned_residuals(new_fit) and _is_significant_change(result, new_fit)
            ),
        )


def meets_target(result: Fit, method: Method | None = None) -> bool:
    """Return whether the loss is below the method's `target`, a value of the mean squared error."""
    target = getattr(method or result.method, "target", None)
    return target is not None and result.loss < target


def _fit_proportional_noise(
    linearization: Linearization,
) -> tuple[FitProblem, dict[str, float], int] | None:
    """Test for proportional noise by a fit with relative weights, which needs no compilation.

    Return the problem under the relative loss, an initial guess and the evaluation count, or None
    if the noise is not proportional.
    """
    problem, dataset = linearization.problem, linearization.problem.dataset
    weighted_problem = copy.copy(problem)
    weights = problem.replace_options(loss="relative").compute_surrogate_weights()[0]
    weighted_problem.data = problem.data._replace(weights=weights)
    vars(weighted_problem).pop("tolerances", None)
    # With relative weights, a model that is too low everywhere is a wide, spurious local minimum.
    weighted_problem.analysis = copy.copy(problem.analysis)
    weighted_problem.analysis.guess = linearization.values
    search_result = run_calibration_fit(weighted_problem, 2)
    if search_result.outcome.interrupted:
        raise KeyboardInterrupt
    if (values := search_result.get_best_values(weighted_problem)) is None:
        return None
    noise_floors, predictions = {}, predict_candidates(problem, values[None])[..., 0]
    for output, name in enumerate(problem.system.outputs):
        rows, output_indices = (
            dataset.weights[:, output] > 0,
            linearization.cells.get_output_slice(output),
        )
        noise = ProportionalNoise.from_residuals(
            predictions[rows, output] - dataset.measured[rows, output], predictions[rows, output]
        )
        deviance_reduction = (
            heteroscedasticity.compute_homoscedastic_deviance(
                linearization.raw_residuals[output_indices][linearization.is_scored[output_indices]]
            )
            - noise.deviance
        )
        if not (
            deviance_reduction > heteroscedasticity.SIGNIFICANT_DEVIANCE
            and heteroscedasticity.is_white_noise(
                problem, output, noise.scaled_residuals, deviance_reduction
            )
        ):
            return None
        noise_floors[name] = noise.floor
    initial_guess = dict(zip(problem.space.keys, values.tolist(), strict=True))
    evaluation_count = sum(run.evaluations for run in search_result.runs)
    return (
        problem.replace_options(loss="relative", loss_scale=noise_floors),
        initial_guess,
        evaluation_count,
    )


def _has_unpatterned_residuals(new_fit: Fit) -> bool:
    """Return whether no residuals are patterned, as a misspecified model's are under any noise."""
    linearization = (
        new_fit.diagnostics.linearization if isinstance(new_fit.diagnostics, Diagnosis) else None
    )
    with np.errstate(all="ignore"):
        return linearization is not None and not any(check_residual_patterns(linearization))


def _compute_parameter_shifts(old_fit: Fit, new_fit: Fit) -> np.ndarray:
    """Return each parameter's change from `old_fit`, in the standard errors of `new_fit`."""
    identified_names = [name for name in old_fit.params if 0 < new_fit.stderr[name] < np.inf]
    return np.array(
        [
            0,
            *(
                abs(new_fit.params[name] - old_fit.params[name]) / new_fit.stderr[name]
                for name in identified_names
            ),
        ]
    )


def _has_feedback_bias(old_fit: Fit, new_fit: Fit) -> bool:
    """Return whether `new_fit`, which has a noise filter, shows that `old_fit` is biased.

    Its free-run loss must stay low: on smooth data the filter can predict without the model.
    """
    problem = old_fit.problem
    free_run_loss = problem.score_candidates(problem.space.to_values(new_fit.params)[None])[0]
    is_predictive = free_run_loss <= _MAX_FREE_RUN_ERROR_RATIO**2 * old_fit.loss
    return bool(
        is_predictive
        and _has_unpatterned_residuals(new_fit)
        and _compute_parameter_shifts(old_fit, new_fit).max() > _MIN_FEEDBACK_SHIFT
    )


def _is_significant_change(old_fit: Fit, new_fit: Fit) -> bool:
    is_inefficient = any(
        old_fit.stderr[name] > _MIN_STDERR_RATIO * new_fit.stderr[name] for name in old_fit.params
    )
    return is_inefficient or bool(_compute_parameter_shifts(old_fit, new_fit).max() > _MIN_SHIFT)
