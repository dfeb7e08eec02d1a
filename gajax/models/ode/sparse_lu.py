"""Solves one sparse linear system per candidate, without pivoting.

The elimination is planned once, in NumPy, as index tables for two short loops, so the compiled
program does not grow with the matrix.
"""

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

import jax
import numpy as np
from jax import lax
from numpy.typing import NDArray


class SparseLU:
    """The LU elimination plan for one sparsity pattern. A matrix is float[entries, batch].

    Attributes:
        rows, columns: The position of each entry, diagonal first, including fill-in.
    """

    def __init__(self, pattern: NDArray[np.bool_]) -> None:
        self.size = row_count = len(pattern)
        fill_pattern, is_remaining = (
            pattern & ~np.eye(row_count, dtype=bool),
            np.ones(row_count, bool),
        )
        lower: list[tuple[int, int]] = []
        upper: list[tuple[int, int]] = []
        self._order: list[int] = []
        updates = []
        for _ in range(row_count):
            active_pattern = fill_pattern & is_remaining & is_remaining[:, None]
            # Markowitz criterion: choose the pivot that needs the fewest products.
            k = int(
                np.where(
                    is_remaining,
                    active_pattern.sum(axis=0) * active_pattern.sum(axis=1),
                    row_count**2,
                ).argmin()
            )
            pivot_rows, pivot_columns = (
                np.flatnonzero(line).tolist() for line in (active_pattern[:, k], active_pattern[k])
            )
            fill_pattern[np.ix_(pivot_rows, pivot_columns)] = True
            np.fill_diagonal(fill_pattern, False)
            is_remaining[k] = False
            self._order.append(k)
            lower += [(i, k) for i in pivot_rows]
            upper += [(k, j) for j in pivot_columns]
            updates += [((i, j), (i, k), (k, j), (k, k)) for i in pivot_rows for j in pivot_columns]
        entries = [*((k, k) for k in range(row_count)), *lower, *upper]
        entry_indices = {entry: n for n, entry in enumerate(entries)}
        self._lower, self._upper = (
            [
                [(entry_indices[i, j], j) for i, j in triangle if i == row]
                for row in range(row_count)
            ]
            for triangle in (lower, upper)
        )
        self.rows, self.columns = np.array(entries, np.uint32).T
        indices = [entry_indices[entry] for update in updates for entry in update]
        self._updates: Any = np.array(indices, np.uint32).reshape(-1, 4)

    def factor_matrix(self, matrix: jax.Array) -> jax.Array:
        """Return L and U in the layout of `matrix` = L·D⁻¹·U. They share the diagonal D."""

        def eliminate_entry(matrix: jax.Array, indices: jax.Array) -> tuple[jax.Array, None]:
            entry, lower_entry, upper_entry, pivot = (
                _get_entry(matrix, index) for index in indices
            )
            return _set_entry(matrix, indices[0], entry - lower_entry * upper_entry / pivot), None

        return lax.scan(eliminate_entry, matrix, self._updates)[0] if len(self._updates) else matrix

    def solve_system(self, factors: jax.Array, rhs: Sequence[jax.Array]) -> list[jax.Array]:
        """Return x such that A·x = `rhs`, where `factors` is the result of `factor_matrix(A)`."""
        x, entries = list(rhs), list(factors)

        def sum_row_products(row: list[tuple[int, int]]) -> Any:
            return reduce(operator.add, (entries[index] * x[j] for index, j in row))

        # XLA treats a division as expensive and stores its result, but recomputes a product for
        # each use.
        for k in self._order:
            x[k] = (x[k] - sum_row_products(self._lower[k]) if self._lower[k] else x[k]) / entries[
                k
            ]
        for k in reversed(self._order):
            x[k] = (
                (x[k] * entries[k] - sum_row_products(self._upper[k])) / entries[k]
                if self._upper[k]
                else x[k]
            )
        return x


def _get_entry(array: jax.Array, index: jax.Array) -> jax.Array:
    return lax.dynamic_index_in_dim(array, index, keepdims=False)


def _set_entry(array: jax.Array, index: jax.Array, value: jax.Array) -> jax.Array:
    return lax.dynamic_update_index_in_dim(array, value, index, 0)
