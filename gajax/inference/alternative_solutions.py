"""Solutions that fit as well as the best: symmetry equivalents, and other local minima."""

import itertools
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np

from gajax.inference.identifiability import CHI2_THRESHOLD, Identifiability
from gajax.inference.linear_algebra import dot
from gajax.inference.linearization import Linearization
from gajax.multistart.local_fit import LocalFitter, pad_starts
from gajax.objective.problem import BATCH_SIZE
from gajax.objective.symmetries import Symmetries
from gajax.records import Floats

_MIN_SEPARATION = (
    6.0  # In standard errors. An equally good solution this far away is another local minimum.
)
_MAX_CANDIDATES = 2 * BATCH_SIZE
_MAX_ODE_SWAP_PARAMETERS = 16  # With more, a few pairs are expensive and rarely informative.
_MAX_COMPARED_SAMPLES = 2000
_MAX_STEPS, _MAX_REFINED_SAMPLES = 60, 20_000

AlternativeKind = Literal["swap", "sign", "alias", "seed"]


class AlternativeSolution(NamedTuple):
    """An alternative solution, and a mask of the parameters in which it differs from the best."""

    kind: AlternativeKind
    values: Floats
    differs: np.ndarray  # bool[free parameters]
    loss: float
    is_permutation: bool = False  # Whether it only reorders interchangeable terms of a sum.
    is_connected: bool = False  # Whether no barrier in the loss separates it from the best.


def find_alternative_solutions(
    linearization: Linearization,
    loss: float,
    run_solutions: Floats,
    local_minima: Floats,
    identifiability: Identifiability,
    may_refine: bool,
) -> list[AlternativeSolution]:
    """Return the distinct solutions that fit as well as the best, whose loss is `loss`.

    `run_solutions` are the seeds' final points, and `local_minima` those that they discarded. Each
    row has the free values, then the loss. `may_refine` says that local solves need no compilation.
    """
    problem, best_values = linearization.problem, linearization.values
    symmetries = Symmetries(problem)
    margins, canonical_best = (
        _compute_margins(linearization, identifiability, symmetries),
        symmetries.canonicalize_values(best_values),
    )
    alternatives: list[AlternativeSolution] = []

    def add_alternative(
        kind: AlternativeKind, values: Floats, alternative_loss: float, **flags: bool
    ) -> None:
        differs = np.abs(values - best_values) > margins
        if differs.any() and all((np.abs(values - r.values) > margins).any() for r in alternatives):
            if kind != "seed":  # These are exact, so even a small change belongs to them.
                differs = values != best_values
            alternatives.append(
                AlternativeSolution(kind, values, differs, alternative_loss, **flags)
            )

    def select_distinct_rows(
        rows: Floats, max_increase: float, is_compared: np.ndarray
    ) -> Iterator[Floats]:
        """Yield the rows within `max_increase` of the best loss that are not equivalent to it."""
        penalized_losses = symmetries.penalize_losses(
            np.vstack([rows[:, :-1], best_values]).T, np.append(rows[:, -1], loss)
        )
        is_near = (
            penalized_losses[:-1]
            <= penalized_losses[-1] + max_increase + problem.tolerances.negligible
        )
        is_near &= (np.abs(rows[:, :-1] - best_values) > margins).any(axis=1)
        visited_solutions = [canonical_best]
        for row in rows[is_near][np.argsort(penalized_losses[:-1][is_near], stable=True)]:
            values = symmetries.canonicalize_values(row[:-1])
            if ((np.abs(values - visited_solutions) > margins) & is_compared).any(axis=1).all():
                visited_solutions.append(values)
                yield row

    for equivalent in symmetries.get_exact_equivalents(best_values):
        is_sign = (np.abs(equivalent) == np.abs(best_values)).all()
        add_alternative("sign" if is_sign else "swap", equivalent, loss, is_permutation=not is_sign)
    for kind, equivalent in _filter_equivalent(
        linearization,
        [*_generate_aliases(symmetries, best_values), *_generate_swaps(symmetries, best_values)],
    ):
        add_alternative(kind, equivalent, loss)

    loss_tolerance, is_identifiable = (
        CHI2_THRESHOLD * linearization.loss_per_unit_chi2,
        ~identifiability.is_unidentifiable,
    )
    candidates = list(
        select_distinct_rows(run_solutions, loss_tolerance, np.ones(len(best_values), bool))
    )
    # The search abandons a start once its loss is too high, so these points may not have converged.
    starts = [
        row[:-1]
        for row in itertools.islice(
            select_distinct_rows(local_minima, 2 * loss_tolerance, is_identifiable), BATCH_SIZE
        )
    ]
    if starts:
        candidates += select_distinct_rows(
            find_local_minima(linearization, starts), loss_tolerance, is_identifiable
        )
    if may_refine and (starts := list(_generate_swap_starts(symmetries, linearization))):
        candidates += select_distinct_rows(
            find_local_minima(linearization, starts, np.array(starts) != best_values),
            loss_tolerance,
            is_identifiable,
        )
    for row in candidates:
        if not problem.find_artifacts(row[None, :-1])[0]:
            kind, values = _classify_alternative(
                linearization, symmetries, row[:-1], margins, is_identifiable
            )
            is_connected = kind == "seed" and _is_connected(
                linearization, values, margins, is_identifiable
            )
            is_equivalent = kind == "seed" and _compute_prediction_distances(
                linearization, values[None]
            )[0] <= _compute_equivalence_tolerance(linearization)
            kind = "swap" if is_equivalent and not is_connected else kind
            add_alternative(kind, values, float(row[-1]), is_connected=is_connected)
    return alternatives


def _is_connected(
    linearization: Linearization, values: Floats, margins: Floats, is_identifiable: np.ndarray
) -> bool:
    """Return whether `values` lies in the same basin as the estimate, along a flat direction."""
    differs = np.abs(values - linearization.values) > margins
    if (differs & ~is_identifiable).any():
        return True
    fractions = np.arange(1, BATCH_SIZE + 1)[:, None] / (BATCH_SIZE + 1)
    path = linearization.problem.space.project_values(
        linearization.values + fractions * (values - linearization.values)
    )
    return bool(
        linearization.compute_loss_changes(path).max()
        <= 2 * CHI2_THRESHOLD * linearization.loss_per_unit_chi2
    )


def find_local_minima(
    linearization: Linearization, starts: list[Floats], is_frozen: Any = False
) -> Floats:
    """Run a local solve from each of `starts`. Return rows of the values, then the loss.

    `is_frozen` is bool[starts, free values]. With frozen values, the solve uses fewer steps.
    """
    max_steps, tolerance = (_MAX_STEPS, 1e-6) if is_frozen is False else (_MAX_STEPS // 4, 1e-3)
    fitter = LocalFitter(linearization.problem, max_steps, tolerance / linearization.sample_count)
    is_free = fitter.is_free.copy()
    is_free[:, : len(starts)] &= ~np.transpose(is_frozen)
    solutions = fitter.solve_starts(pad_starts(starts), is_free)
    return np.vstack([solutions.values, solutions.losses]).T[: len(starts)]


def _compute_margins(
    linearization: Linearization, identifiability: Identifiability, symmetries: Symmetries
) -> Floats:
    """Return, for each parameter, the distance beyond which a solution counts as distinct."""
    errors = linearization.classical_errors + np.abs(
        linearization.inverse_information_root @ linearization.optimum_offset
    )
    errors[list(identifiability.probed_errors)] = np.nan_to_num(
        list(identifiability.probed_errors.values()), posinf=0
    )
    magnitudes = np.minimum(np.abs(linearization.values), symmetries.preference.widths[:, 0])
    rounding_errors = 1e-6 * magnitudes + 1e-9 * linearization.unit_errors * np.sqrt(
        linearization.data_sum_of_squares
    )
    return np.where(
        identifiability.is_unidentifiable,
        1e-2 * magnitudes,
        _MIN_SEPARATION * errors + rounding_errors,
    )


def _generate_aliases(
    symmetries: Symmetries, best_values: Floats
) -> Iterator[tuple[AlternativeKind, Floats]]:
    """Yield `best_values` with each frequency in turn increased by the sampling rate."""
    for index in symmetries.frequency_indices:
        _, _, nyquist, power, _ = symmetries.parameter_scales[index]
        if nyquist and best_values[index]:
            alias = best_values.copy()
            alias[index] = nyquist * ((best_values[index] / nyquist) ** power + 2) ** power
            yield "alias", alias


def _generate_swaps(
    symmetries: Symmetries, best_values: Floats
) -> Iterator[tuple[AlternativeKind, Floats]]:
    """Yield pairwise swaps that may be symmetries not visible in the equation, as of two lags."""
    indices = np.flatnonzero(
        ~symmetries.is_linear & (symmetries.space.first_copy_indices == np.arange(len(best_values)))
    )
    for pair in itertools.islice(itertools.combinations(indices.tolist(), 2), _MAX_CANDIDATES):
        first_mask, second_mask = (symmetries.space.first_copy_indices == index for index in pair)
        if (
            first_mask.sum() == second_mask.sum()
            and symmetries.space.is_integer[list(pair)].sum() != 1
        ):
            swapped_values = best_values.copy()
            swapped_values[first_mask], swapped_values[second_mask] = (
                best_values[second_mask],
                best_values[first_mask],
            )
            yield "swap", swapped_values


def _generate_swap_starts(symmetries: Symmetries, linearization: Linearization) -> Iterator[Floats]:
    """Yield swaps of similarly scaled parameters, for which others may compensate in a refit."""
    problem, best_values = linearization.problem, linearization.values
    if (
        problem.system.is_discrete_time
        or linearization.sample_count > _MAX_REFINED_SAMPLES
        or problem.space.layout.by_experiment
    ):
        return
    swappable = {index for rows in symmetries.swaps for index in rows.flat}
    indices = [
        i
        for i in symmetries.nonlinear_indices
        if i not in swappable and not problem.space.is_integer[i]
    ]
    if problem.system.is_continuous and len(indices) > _MAX_ODE_SWAP_PARAMETERS:
        return
    log_scales = np.log(symmetries.scales)
    pairs = sorted(
        (abs(log_scales[i] - log_scales[j]), i, j) for i, j in itertools.combinations(indices, 2)
    )
    for distance, first_index, second_index in pairs[:BATCH_SIZE]:
        swapped_values = best_values.copy()
        swapped_values[[first_index, second_index]] = best_values[[second_index, first_index]]
        if distance < 1 and (problem.space.project_values(swapped_values) == swapped_values).all():
            yield swapped_values


def _filter_equivalent(
    linearization: Linearization, candidates: list[tuple[AlternativeKind, Floats]]
) -> Iterator[tuple[AlternativeKind, Floats]]:
    """Yield the `candidates` that are within bounds and predict the same as the best solution."""
    space = linearization.problem.space
    candidates = [
        candidate
        for candidate in candidates
        if ((space.lower <= candidate[1]) & (candidate[1] <= space.upper)).all()
    ]
    for offset in range(0, min(len(candidates), _MAX_CANDIDATES), BATCH_SIZE):
        batch = candidates[offset : offset + BATCH_SIZE]
        distances = _compute_prediction_distances(
            linearization, np.array([values for _, values in batch])
        )
        yield from itertools.compress(
            batch, distances <= _compute_equivalence_tolerance(linearization)
        )


def _compute_equivalence_tolerance(linearization: Linearization) -> float:
    """Return the largest prediction distance at which two solutions count as identical."""
    dataset = linearization.problem.dataset
    fraction = np.max(dataset.statistics.scales / (dataset.statistics.rms + 1e-300)) ** 2
    return float(
        1e-3 * linearization.loss_per_unit_chi2
        + 1e-14 * max(fraction, 1e-10) * linearization.data_sum_of_squares
    )


def _compute_prediction_distances(linearization: Linearization, candidates: Floats) -> Floats:
    """Return the weighted squared distance of each candidate's predictions from the best's."""
    # The stride is odd, as an alias may agree on every second sample.
    stride = len(linearization.weights) // _MAX_COMPARED_SAMPLES | 1
    cells = slice(None, None, stride)
    distances: Floats = stride * dot(
        linearization.weights[cells],
        linearization.compute_prediction_shifts(candidates, cells) ** 2,
    )
    if (
        linearization.problem.likelihood.is_density
    ):  # Noise parameters do not affect the predictions.
        distances += np.abs(linearization.compute_loss_changes(candidates))
    return distances


def _classify_alternative(
    linearization: Linearization,
    symmetries: Symmetries,
    values: Floats,
    margins: Floats,
    is_identifiable: np.ndarray,
) -> tuple[AlternativeKind, Floats]:
    """Return the kind of alternative that `values` is, with shared values made exactly equal."""
    best_values = linearization.values
    distance = _compute_prediction_distances(linearization, values[None])[0]
    if distance > linearization.loss_per_unit_chi2 + linearization.problem.tolerances.negligible:
        return "seed", values
    is_periodic = np.isin(np.arange(len(best_values)), symmetries.periodic_indices)
    differs = (np.abs(values - best_values) > margins) & is_identifiable
    # is_equal[i, j]: whether value i equals the best solution's value j, up to sign.
    is_equal = (
        np.abs(np.abs(values[:, None]) - np.abs(best_values))
        <= margins / _MIN_SEPARATION / 10 + 1e-300
    )
    is_equal = np.where(
        is_equal.diagonal()[:, None], np.eye(len(best_values), dtype=bool), is_equal
    )
    snapped_values = np.where(
        is_equal.any(axis=1), np.copysign(best_values[is_equal.argmax(axis=1)], values), values
    )
    if (differs & is_equal.any(axis=1) & ~is_equal.diagonal() & ~symmetries.is_linear).any():
        return "swap", snapped_values
    if (differs & is_equal.diagonal() & ~symmetries.is_linear).any():
        return (
            "sign",
            snapped_values,
        )  # Such as a dose response with its slope negated and its asymptotes swapped.
    is_frequency_change = (differs & is_periodic).any() and (is_periodic | symmetries.is_linear)[
        differs
    ].all()
    best_frequencies, frequencies = (
        symmetries.compute_nyquist_ratios(best_values),
        symmetries.compute_nyquist_ratios(values),
    )
    # A squared sine has exact aliases below the Nyquist limit. A nearby frequency is not an alias.
    min_frequencies = (
        best_frequencies
        if distance <= _compute_equivalence_tolerance(linearization)
        else np.maximum(best_frequencies, 1)
    )
    if (
        is_frequency_change
        and (frequencies > min_frequencies)[differs[symmetries.frequency_indices]].all()
    ):
        return "alias", snapped_values
    return "seed", values
