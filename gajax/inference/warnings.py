"""Diagnostic warning messages, each with a suggested fix."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from gajax.inference.alternative_solutions import AlternativeSolution
from gajax.inference.identifiability import CHI2_THRESHOLD, find_identifiable_combination
from gajax.inference.linearization import Linearization
from gajax.inference.loss_tolerances import compute_success_margin
from gajax.inference.residual_tests import FALSE_POSITIVE_RATE, find_patterns, is_f_significant
from gajax.objective import FitProblem, Problem
from gajax.parameters import Space
from gajax.records import Floats, Run

_MAX_NAMES = 6
_MAX_WARNINGS = 3  # Of one kind.
_MAX_REMAINING_REDUCTION = 0.25  # As a fraction of the loss, after a finished search.
_MAX_HOLDOUT_RATIO = 4.0  # Between mean squares: twice the error.
# Residuals below these fractions of an output's standard deviation are due to rounding, or to a
# GA's grid.
_EXACT_TOLERANCE, _GRID_TOLERANCE = 1e-5, 1e-3
_FREE_RUN_ADVICE = (
    " If the first sample is noisy, fit the start; if the system is unstable or under feedback, "
    "give prediction='filtered'."
)


def format_names(names: Sequence[str], quote: bool = True) -> str:
    """Join `names` as in "'a', 'b' and 'c'", truncating a long list."""
    items = [repr(name) if quote else name for name in names[:_MAX_NAMES]]
    items += [f"{len(names) - _MAX_NAMES} more"] if len(names) > _MAX_NAMES else []
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))


def compute_grid_steps(problem: Problem, values: Floats) -> Floats:
    """Return the distance from each of `values` to the next point on the GA's grid."""
    space = problem.space
    is_unbounded = np.isinf(space.upper - space.lower).any()
    grid = space.create_grid(
        range(len(space)), problem.analysis.parameter_scales if is_unbounded else {}
    )
    grid_steps = grid.step[:, 0]
    if grid.knots is not None:
        knot_indices = np.clip(
            (grid.knots <= values[:, None]).sum(axis=1), 1, grid.knots.shape[1] - 1
        )
        grid_steps = grid_steps * np.diff(grid.knots)[np.arange(len(values)), knot_indices - 1]
    return np.where(space.is_integer, 0, grid_steps)


def find_active_bounds(space: Space, values: Floats, grid_steps: Floats | float) -> np.ndarray:
    """Return -1 for each value within a grid step of its lower bound, 1 of its upper, else 0."""
    near_lower = values - space.lower <= 1.01 * grid_steps + 1e-9 * np.abs(values)
    near_upper = space.upper - values <= 1.01 * grid_steps + 1e-9 * np.abs(values)
    return np.where(near_lower, -1, near_upper.astype(int))


def format_bound_warnings(
    space: Space, active_bounds: np.ndarray, indices: list[int]
) -> Iterator[str]:
    """Yield warnings that the parameters at `indices` are at their bounds."""
    if len(indices) > _MAX_WARNINGS:
        yield (
            f"{len(indices)} parameters are at their bounds: "
            f"{format_names([space.keys[index] for index in indices])}. A better fit may lie "
            "beyond. Widen the bounds."
        )
        return
    for index in indices:
        bound_name, bounds = (
            ("lower", space.lower) if active_bounds[index] < 0 else ("upper", space.upper)
        )
        yield (
            f"{space.keys[index]!r} is at its {bound_name} bound, {bounds[index]:g}, and a better "
            "fit may lie beyond. Widen the bound; or, if it is a physical limit, fix the "
            "parameter there."
        )


def check_seed_agreement(
    problem: Problem, runs: Sequence[Run], best_run: Run, linearization: Linearization | None
) -> Iterator[str]:
    """Yield a warning if no other seed is close to `best_run` in loss or in parameter values."""
    other_runs = [run for run in runs if run is not best_run]
    margin = 0.01 * problem.tolerances.get_magnitude(best_run.loss) + problem.tolerances.negligible
    if not isinstance(problem, FitProblem):
        margin = compute_success_margin(runs)
    if linearization is not None:
        margin += CHI2_THRESHOLD * linearization.loss_per_unit_chi2
    if not other_runs or any(run.loss <= best_run.loss + margin for run in other_runs):
        return
    space = problem.space
    values, widths = space.to_values(best_run.params), space.upper - space.lower
    tolerances = 1e-2 * np.abs(values) + np.where(np.isfinite(widths), 1e-4 * widths, 1e-6)
    if linearization is not None:
        tolerances = 1e-2 * np.abs(values) + 3 * linearization.classical_errors
    if any(
        (np.abs(space.to_values(run.params) - values) <= tolerances).all() for run in other_runs
    ):
        return
    yield (
        f"Only 1 of {len(runs)} seeds reached the best loss, {best_run.loss:.4g} (the next has "
        f"{min(run.loss for run in other_runs):.4g}), so it may be a local minimum. Use more "
        "seeds, a longer search or narrower bounds."
    )


def check_holdout_loss(problem: FitProblem, loss: float, holdout_loss: float) -> Iterator[str]:
    """Yield a warning if `holdout_loss` is significantly above the training `loss`."""
    description = problem.description
    likelihood, origin = problem.likelihood, problem.tolerances.origin
    scales = problem.data.loss_scale if likelihood.tuning_constant else np.inf
    negligible_residuals = np.minimum(_GRID_TOLERANCE * problem.dataset.statistics.units, scales)
    min_increase = problem.compute_loss_increase(negligible_residuals, problem.held_out.weights)
    if not problem.tolerances.unit and holdout_loss - origin <= min_increase:
        return
    ratio = ((holdout_loss - origin) / np.float64(loss - origin)) ** (2 / (likelihood.power or 2))
    if unit := problem.tolerances.unit:  # A log-likelihood, of which only changes count.
        ratio = 1 + (holdout_loss - loss) / np.float64(unit)
    residual_dof = max(description.scored - len(problem.space), description.scored // 2, 1)
    # Huber's and Cauchy's losses grow more slowly than the square.
    if ratio > (
        _MAX_HOLDOUT_RATIO / 2 if likelihood.tuning_constant else _MAX_HOLDOUT_RATIO
    ) and is_f_significant(
        ratio * residual_dof / description.scored,
        description.held_out,
        residual_dof,
        FALSE_POSITIVE_RATE,
    ):
        yield (
            f"The held-out loss, {holdout_loss:.4g}, is far above the training loss, {loss:.4g}: "
            "the model does not generalize to the last rows. Use fewer parameters or more data, or "
            "check whether the system changed."
        )


def format_identifiability_warnings(
    linearization: Linearization, groups: list[list[int]], alternatives: list[AlternativeSolution]
) -> Iterator[str]:
    """Yield warnings for `groups` of unidentifiable parameters that compensate for each other."""
    keys = linearization.problem.space.keys
    single_indices = [group[0] for group in groups if len(group) == 1]
    coupled_groups = [group for group in groups if len(group) > 1]
    if len(coupled_groups) > _MAX_WARNINGS:
        coupled_groups = [sorted(index for group in coupled_groups for index in group)]
    for group in coupled_groups:
        combination = find_identifiable_combination(linearization, group)
        cause = (
            f"only {combination} is identifiable"
            if combination
            else "they compensate for each other"
        )
        yield (
            f"Parameters {format_names([keys[index] for index in group])} are not separately "
            f"identifiable: {cause}."
            f"{_format_seed_ranges(linearization, group, alternatives)} "
            + _format_remedy(linearization.problem, "separate them", "Fix one of them with bounds=")
        )
    if single_indices:
        pronoun = "it" if len(single_indices) == 1 else "them"
        yield (
            "Not identifiable from the data: "
            f"{format_names([keys[index] for index in single_indices])}. Other values fit as "
            f"well.{_format_seed_ranges(linearization, single_indices, alternatives)} "
            + _format_remedy(
                linearization.problem,
                f"identify {pronoun}",
                f"Fix {pronoun} with bounds=, drop {pronoun}",
            )
        )


def _format_seed_ranges(
    linearization: Linearization, indices: list[int], alternatives: list[AlternativeSolution]
) -> str:
    seed_alternatives = [alternative for alternative in alternatives if alternative.kind == "seed"]
    values = np.array(
        [linearization.values, *(alternative.values for alternative in seed_alternatives)]
    )
    ranges = [
        f"{linearization.problem.space.keys[i]} from {values[:, i].min():.4g} to "
        f"{values[:, i].max():.4g}"
        for i in indices
        if any(alternative.differs[i] for alternative in seed_alternatives)
    ]
    return f" Seeds of equal loss disagree, with {format_names(ranges, False)}." if ranges else ""


def _format_remedy(problem: FitProblem, goal: str, fix_message: str) -> str:
    inputs = np.concatenate(problem.dataset.training)
    constant_inputs = [
        name
        for name in problem.description.inputs
        if np.fmin.reduce(column := inputs[:, problem.system.get_column_index(name)])
        == np.fmax.reduce(column)
    ]
    if not constant_inputs:
        return f"{fix_message}, or collect more informative data."
    return (
        f"A constant input, {format_names(constant_inputs)}, is insufficient to {goal}. "
        f"Record data in which it varies, or {fix_message[0].lower()}{fix_message[1:]}."
    )


def format_alternative_warnings(
    space: Space,
    best_values: Floats,
    alternatives: list[AlternativeSolution],
    is_unidentifiable: np.ndarray,
) -> Iterator[str]:
    """Yield warnings of a second solution. Sign changes, aliases and permutations get none."""
    for kind in ("swap", "seed"):
        matches = [
            r for r in alternatives if r.kind == kind and (r.differs & ~is_unidentifiable).any()
        ]
        matches = [alternative for alternative in matches if not alternative.is_permutation]
        if not matches:
            continue
        indices = np.flatnonzero(matches[0].differs)
        keys = [space.keys[index] for index in indices]
        values = format_names(
            [f"{space.keys[i]} = {matches[0].values[i]:.6g}" for i in indices], False
        )
        if kind == "swap":
            is_swapped = np.isin(np.abs(matches[0].values[indices]), np.abs(best_values))
            swapped_keys = list(itertools.compress(keys, is_swapped))
            cause = (
                f"with {format_names(swapped_keys)} swapped"
                if swapped_keys
                else "with the same predictions"
            )
            yield (
                f"A second solution fits equally well, {cause}: {values}. The standard errors are "
                "those of the first. Give bounds that exclude one of them."
            )
        else:
            error_caveat = "The standard errors cover only the first. " * (
                not matches[0].is_connected
            )
            yield (
                f"Another seed found a different solution that fits equally well: {values}. Not "
                f"identifiable from the data: {format_names(keys)}. {error_caveat}Exclude the "
                "second solution with bounds=, or collect more informative data."
            )


def compute_relative_residuals(linearization: Linearization) -> Floats:
    """Return each output's RMS residual as a fraction of the output's scale."""
    outputs, output_count = linearization.cells.outputs, len(linearization.problem.system.outputs)
    squares = np.bincount(outputs, linearization.residuals**2, output_count)
    return np.sqrt(squares / np.maximum(np.bincount(outputs, None, output_count), 1)) / (
        linearization.problem.dataset.statistics.units
    )


def check_convergence(
    linearization: Linearization, active_bounds: np.ndarray, grid_steps: Floats | float
) -> Iterator[str]:
    """Yield a warning if a coarse grid or early termination left a much lower loss nearby."""
    loss_reduction = linearization.predict_loss_reduction(active_bounds != 0)
    if (
        not loss_reduction > _MAX_REMAINING_REDUCTION * linearization.residual_sum_of_squares
        or compute_relative_residuals(linearization).max() < _GRID_TOLERANCE
    ):
        return
    quantization_losses = (linearization.jacobian_norms * grid_steps / 2) ** 2
    coarse_indices = np.flatnonzero(
        quantization_losses
        >= max(loss_reduction / (4 * len(quantization_losses)), quantization_losses.max() / 100)
    )
    if coarse_indices.size:
        keys = format_names([linearization.problem.space.keys[index] for index in coarse_indices])
        step_text = format_names(
            [f"{step:.3g}" for step in np.asarray(grid_steps)[coarse_indices]], False
        )
        yield (
            f"The GA's gene is too coarse for {keys} (steps of {step_text}): about "
            f"{loss_reduction / linearization.residual_sum_of_squares:.0%} of the loss is due to "
            "the grid. Give narrower bounds, Param(bits=...) or scale='log', or use the default "
            "method, which refines."
        )
    elif linearization.problem.likelihood.is_least_squares:
        yield (
            "The search has not converged: a loss about "
            f"{loss_reduction / linearization.residual_sum_of_squares:.0%} lower is predicted "
            "nearby. Search for longer, or use the default method with no budget."
        )


def check_residual_patterns(linearization: Linearization) -> Iterator[str]:
    """Yield a warning for each output with autocorrelated or input-correlated residuals."""
    outputs = np.flatnonzero(compute_relative_residuals(linearization) > _EXACT_TOLERANCE).tolist()
    is_free_run = (
        linearization.problem.system.has_feedback
        and linearization.problem.data.observer_gain is None
    )
    for output, name, explained_fraction in find_patterns(linearization, outputs):
        if name is None:
            yield (
                f"The one-step residuals of {output!r} are correlated in time, which biases the "
                "parameters by more than their standard errors show. Use prediction='free_run', or "
                "add lags."
            )
        else:
            yield (
                f"The residuals of {output!r} are still correlated with {name!r}, which explains "
                f"{explained_fraction:.0%} of them. The model is misspecified: try another term, "
                "such as an offset, a lag or a nonlinearity."
                + (_FREE_RUN_ADVICE if is_free_run else "")
            )
