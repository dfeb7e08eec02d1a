"""Best-subset selection for linear regression, by beam search."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gajax.discovery.library import Subset
from gajax.records import Floats

_BEAM_WIDTH = 48  # Subsets of each size whose neighbors are evaluated.
_RIDGE = 1e-14
_MIN_PIVOT = 1e-11  # A column with a smaller pivot is collinear with the others.


class Criterion(NamedTuple):
    """An extended BIC: -2 ln of a subset's posterior probability, up to a constant."""

    sample_count: float
    min_loss: float  # A loss that counts as an exact fit.
    penalties: Floats  # For each term.
    # The exponent of the residual in the loss. None if the loss is a negative log-likelihood.
    power: int | None = 2

    def __call__(self, losses: Any, penalties: Any) -> Any:
        if self.power is None:
            return 2 * self.sample_count * losses + penalties
        return (
            2 / self.power * self.sample_count * np.log(np.maximum(losses, self.min_loss))
            + penalties
        )


class Regression:
    """Minimizes |columns·values - target|², always including the first `base_count` columns."""

    def __init__(self, gram: Floats, base_count: int, offset: float = 0.0) -> None:
        """`gram` is the Gram matrix of the columns and the target (last). Losses add `offset`."""
        self.offset, norms = offset, np.sqrt(np.abs(np.diag(gram)))
        self.column_norms = np.where(norms > 0, norms, 1)
        gram = gram / self.column_norms / self.column_norms[:, None]
        inverse = np.linalg.pinv(gram[:base_count, :base_count], 1e-12, hermitian=True)
        self.base_count, self.base_projection = base_count, inverse @ gram[:base_count, base_count:]
        self.gram = (
            gram[base_count:, base_count:] - gram[base_count:, :base_count] @ self.base_projection
        )

    def solve_subset(self, subset: Subset) -> tuple[Floats, Floats]:
        """Return the least-squares coefficients of the base columns and of those in `subset`."""
        indices = np.array(subset, int)
        subset_values = self._invert_blocks(indices[None])[0] @ self.gram[indices, -1]
        base_values = self.base_projection[:, -1] - self.base_projection[:, indices] @ subset_values
        scales = self.column_norms[-1] / self.column_norms
        return base_values * scales[: self.base_count], subset_values * scales[
            self.base_count + indices
        ]

    def score_subsets(self, subsets: Iterable[Subset], criterion: Criterion) -> dict[Subset, float]:
        """Return the value of `criterion` for each of `subsets`."""
        scores: dict[Subset, float] = {}
        for group in group_by_size(subsets).values():
            indices = np.array(group, int)
            target_products = self.gram[indices, -1]
            loss_reductions = np.einsum(
                "bi,bij,bj->b", target_products, self._invert_blocks(indices), target_products
            )
            losses = self._denormalize_loss(self.gram[-1, -1] - loss_reductions)
            values = criterion(losses, criterion.penalties[indices].sum(axis=1))
            scores.update(zip(group, values.tolist(), strict=True))
        return scores

    def search_subsets(
        self, initial_subsets: Iterable[Subset], criterion: Criterion, max_size: int
    ) -> dict[Subset, float]:
        """Score good subsets of up to `max_size` columns, in forward, backward, forward passes."""
        scores_by_size: list[dict[Subset, float]] = [{} for _ in range(max_size + 1)]
        for subset, score in self.score_subsets({(), *initial_subsets}, criterion).items():
            if len(subset) <= max_size:
                scores_by_size[len(subset)][subset] = score
        visited_subsets: set[Subset] = set()
        for subset_size in [*range(max_size + 1), *range(max_size - 1, 0, -1), *range(2, max_size)]:
            best_subsets = sorted(
                scores_by_size[subset_size], key=scores_by_size[subset_size].__getitem__
            )[:_BEAM_WIDTH]
            if beam := [subset for subset in best_subsets if subset not in visited_subsets]:
                visited_subsets.update(beam)
                for subset, score in self._find_neighbors(beam, criterion, subset_size < max_size):
                    scores_by_size[len(subset)].setdefault(subset, score)
        return {
            subset: score for size_scores in scores_by_size for subset, score in size_scores.items()
        }

    def _denormalize_loss(self, normalized_loss: Floats) -> Any:
        return normalized_loss * self.column_norms[-1] ** 2 + self.offset

    def _invert_blocks(self, indices: np.ndarray) -> Floats:
        blocks = self.gram[indices[:, :, None], indices[:, None]]
        return np.linalg.inv(blocks + _RIDGE * np.eye(indices.shape[1]))

    def _find_neighbors(
        self, beam: Sequence[Subset], criterion: Criterion, may_grow: bool
    ) -> Iterable[tuple[Subset, float]]:
        """Yield the best (subset, score) pairs one column away from a subset in `beam`."""
        indices = np.array(beam, int)
        inverses, rows = self._invert_blocks(indices), self.gram[indices]
        solutions = inverses @ rows  # Of every column, and the target, on each subset.
        values = solutions[..., -1]
        pivots = np.diag(self.gram) - np.einsum("bip,bip->bp", rows, solutions)
        target_products = self.gram[-1, :-1] - np.einsum("bip,bi->bp", rows[..., :-1], values)
        losses, pivots = pivots[:, -1:], pivots[:, :-1]
        np.put_along_axis(pivots, indices, 0, axis=1)
        term_penalties = criterion.penalties[indices]
        penalties = term_penalties.sum(axis=1, keepdims=True)

        loss_increases = values**2 / np.abs(np.diagonal(inverses, axis1=1, axis2=2))
        for i, j, score in _find_lowest_scores(
            criterion(self._denormalize_loss(losses + loss_increases), penalties - term_penalties)
        ):
            yield beam[i][:j] + beam[i][j + 1 :], score
        if may_grow:
            loss_reductions = target_products**2 / np.maximum(pivots, _MIN_PIVOT)
            scores = criterion(
                self._denormalize_loss(losses - loss_reductions), penalties + criterion.penalties
            )
            for i, j, score in _find_lowest_scores(np.where(pivots > _MIN_PIVOT, scores, np.inf)):
                yield tuple(sorted((*beam[i], j))), score


def group_by_size(subsets: Iterable[Subset]) -> dict[int, list[Subset]]:
    """Return `subsets` grouped by their length, preserving their order."""
    groups: dict[int, list[Subset]] = {}
    for subset in subsets:
        groups.setdefault(len(subset), []).append(subset)
    return groups


def _find_lowest_scores(scores: Floats) -> Iterable[tuple[int, int, float]]:
    """Return (row, column, value) of enough lowest `scores` to fill a beam despite duplicates."""
    flat_scores, selection_count = scores.ravel(), 2 * _BEAM_WIDTH
    indices = (
        np.argpartition(flat_scores, selection_count)[:selection_count]
        if flat_scores.size > selection_count
        else np.arange(flat_scores.size)
    )
    indices = indices[flat_scores[indices] < np.inf]
    rows, columns = np.divmod(indices, max(scores.shape[1], 1))
    return zip(rows.tolist(), columns.tolist(), flat_scores[indices].tolist(), strict=True)
