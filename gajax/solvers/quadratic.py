"""A batch of quadratic models of the loss, and the linear algebra for computing steps.

The Gram matrix G is float[P + 1, P + 1, batch]: with v = (step, 1), the predicted loss is vᵀGv.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gajax.backend.tracing import trace_loop


class DenseQuadratic(NamedTuple):
    """A quadratic model with one Gram matrix for all parameters."""

    gram: jax.Array

    @property
    def gradient(self) -> jax.Array:
        """Half the gradient of the loss, as float[P, batch]."""
        return self.gram[:-1, -1]

    @property
    def curvatures(self) -> jax.Array:
        """The Gram matrix's diagonal for the parameters, as float[P, batch]."""
        return _get_diagonal(self.gram)[:-1]

    def multiply_hessian(self, step: jax.Array) -> jax.Array:
        """Return the change in `gradient` caused by `step`."""
        return jnp.sum(self.gram[:-1, :-1] * step[:, None], axis=0)

    def rescale_axes(self, factors: jax.Array) -> DenseQuadratic:
        """Return the model for steps measured in units of `factors`, float[P, batch]."""
        return DenseQuadratic(_rescale_gram(self.gram, factors))

    def add_weight_decay(self, decay: jax.Array, values: jax.Array) -> DenseQuadratic:
        """Return the model of the loss plus Σ decay·(values + step)², up to a constant."""
        diagonal = np.eye(len(values))[..., None] * decay
        rows = jnp.concatenate([diagonal, (decay * values)[:, None]], axis=1)
        return DenseQuadratic(self.gram + jnp.pad(rows, ((0, 1), (0, 0), (0, 0))))

    def solve_step(
        self, damping: jax.Array, is_fixed: jax.Array, right_hand_side: jax.Array
    ) -> jax.Array:
        """Solve (G + diag(damping))·step = `right_hand_side`, with step = 0 where `is_fixed`."""
        augmented_matrix = _build_augmented_matrix(
            self.gram[:-1, :-1], damping, is_fixed, right_hand_side
        )
        return eliminate_unknowns(augmented_matrix, range(len(right_hand_side)))[0][:, -1]

    def eliminate_parameters(self, linear_indices: Sequence[int]) -> tuple[jax.Array, jax.Array]:
        """Return the Schur complement's diagonal after eliminating `linear_indices`, and the min
        pivot.
        """
        reduced_matrix, pivots = eliminate_unknowns(self.gram, linear_indices)
        return _get_diagonal(reduced_matrix)[:-1], jnp.min(pivots, axis=0)


class ArrowheadQuadratic(NamedTuple):
    """A Gram matrix for each experiment, over shared and local parameters. The cost is linear."""

    gram: jax.Array  # float[L + 1, L + 1, experiments, batch]
    parameter_indices: np.ndarray  # int[experiments, L]: each row's parameter.

    @property
    def gradient(self) -> jax.Array:
        return self._gather_experiments(self.gram[:-1, -1])

    @property
    def curvatures(self) -> jax.Array:
        return self._gather_experiments(_get_diagonal(self.gram)[:-1])

    def multiply_hessian(self, step: jax.Array) -> jax.Array:
        return self._gather_experiments(
            jnp.sum(self.gram[:-1, :-1] * step[self.parameter_indices.T][:, None], axis=0)
        )

    def rescale_axes(self, factors: jax.Array) -> ArrowheadQuadratic:
        return ArrowheadQuadratic(
            _rescale_gram(self.gram, factors[self.parameter_indices.T]), self.parameter_indices
        )

    def solve_step(
        self, damping: jax.Array, is_fixed: jax.Array, right_hand_side: jax.Array
    ) -> jax.Array:
        """Eliminate each experiment's local parameters, then solve for the shared ones."""
        shared_rows, local_rows = self._row_partition
        weights = np.where(
            self.parameter_indices[0] == self.parameter_indices[-1],
            1 / len(self.parameter_indices),
            1,
        )[:, None, None]
        damping, is_fixed, right_hand_side = (
            array[self.parameter_indices.T] for array in (damping, is_fixed, right_hand_side)
        )
        augmented_matrix = _build_augmented_matrix(
            self.gram[:-1, :-1], weights * damping, is_fixed, weights * right_hand_side
        )
        reduced_matrix = eliminate_unknowns(augmented_matrix, local_rows)[0]
        columns = np.append(shared_rows, len(augmented_matrix))
        shared_steps = eliminate_unknowns(
            reduced_matrix[shared_rows][:, columns].sum(axis=2), range(len(shared_rows))
        )[0][:, -1]
        local_steps = reduced_matrix[local_rows, -1] - jnp.sum(
            reduced_matrix[local_rows][:, shared_rows] * shared_steps[:, None], axis=1
        )
        return self._merge_rows(shared_steps, local_steps)

    def eliminate_parameters(self, linear_indices: Sequence[int]) -> tuple[jax.Array, jax.Array]:
        (shared_rows, local_rows), is_linear = (
            self._row_partition,
            np.isin(self.parameter_indices[0], linear_indices),
        )
        reduced_matrix, local_pivots = eliminate_unknowns(
            self.gram, local_rows[is_linear[local_rows]]
        )
        shared_gram = reduced_matrix[shared_rows][:, shared_rows].sum(axis=2)
        shared_gram, pivots = eliminate_unknowns(
            shared_gram, np.flatnonzero(is_linear[shared_rows])
        )
        pivots = jnp.concatenate([pivots, local_pivots.reshape(-1, reduced_matrix.shape[-1])])
        return self._merge_rows(
            _get_diagonal(shared_gram), _get_diagonal(reduced_matrix)[local_rows]
        ), jnp.min(pivots, axis=0)

    @property
    def _row_partition(self) -> tuple[np.ndarray, np.ndarray]:
        """The row indices of the shared parameters, and those of the local parameters."""
        is_shared = self.parameter_indices[0] == self.parameter_indices[-1]
        return np.flatnonzero(is_shared), np.flatnonzero(~is_shared)

    def _gather_experiments(self, per_experiment: jax.Array) -> jax.Array:
        shared_rows, local_rows = self._row_partition
        return self._merge_rows(per_experiment[shared_rows].sum(axis=1), per_experiment[local_rows])

    def _merge_rows(self, shared_values: jax.Array, local_values: jax.Array) -> jax.Array:
        shared_rows, local_rows = self._row_partition
        order = np.argsort(
            np.append(
                self.parameter_indices[0, shared_rows], self.parameter_indices[:, local_rows].T
            )
        )
        return jnp.concatenate([shared_values, local_values.reshape(-1, local_values.shape[-1])])[
            order
        ]


Quadratic = DenseQuadratic | ArrowheadQuadratic


def create_quadratic(objective: Any, gram: jax.Array, indices: tuple[int, ...]) -> Quadratic:
    """Return the quadratic model for `gram`, the result of `objective.gram(..., indices)`."""
    return (
        DenseQuadratic(gram)
        if gram.ndim == 3
        else ArrowheadQuadratic(gram, objective.get_block_indices(indices))
    )


def predict_loss_change(model: Quadratic, step: jax.Array) -> jax.Array:
    """Return the change in the loss that `model` predicts for `step`."""
    return jnp.sum(step * (2 * model.gradient + model.multiply_hessian(step)), axis=0)


def eliminate_unknowns(matrix: jax.Array, unknowns: Any) -> tuple[jax.Array, jax.Array]:
    """Apply Gauss-Jordan elimination to a semi-definite matrix. An unknown with no pivot becomes 0.

    Also return each pivot as a fraction of its diagonal entry. LAPACK would process the batch
    serially, outside the kernel, and would fail on a singular matrix.
    """

    def eliminate_column(reduced_matrix: jax.Array, i: jax.Array) -> tuple[jax.Array, jax.Array]:
        pivot = reduced_matrix[i, i]
        row = jnp.where(pivot > 1e-15 * matrix[i, i], reduced_matrix[i] * (1 / pivot), 0)
        # With this barrier, XLA updates the matrix in place instead of copying it.
        row, column, relative_pivot = lax.optimization_barrier(
            (row, reduced_matrix[:, i, None], pivot / matrix[i, i])
        )
        return lax.dynamic_update_index_in_dim(
            reduced_matrix - column * row, row, i, 0
        ), relative_pivot

    if not len(unknowns):
        return matrix, jnp.zeros((0, *matrix.shape[2:]))
    return trace_loop(lax.scan, eliminate_column, matrix, np.array(unknowns, np.uint32))


def _rescale_gram(gram: jax.Array, factors: jax.Array) -> jax.Array:
    factors = jnp.concatenate([factors, jnp.ones_like(factors[:1])])
    return gram * factors * factors[:, None]


def _get_diagonal(matrix: jax.Array) -> jax.Array:
    row_count = len(matrix)
    return matrix.reshape(row_count * row_count, *matrix.shape[2:])[:: row_count + 1]


def _build_augmented_matrix(
    matrix: jax.Array, damping: Any, is_fixed: Any, right_hand_side: Any
) -> jax.Array:
    """Return the damped `matrix`, zero where `is_fixed`, with `right_hand_side` appended."""
    identity = np.expand_dims(
        np.eye(len(right_hand_side), dtype=bool), tuple(range(2, matrix.ndim))
    )
    matrix = jnp.where(
        is_fixed[:, None] | is_fixed[None], 0, jnp.where(identity, matrix + damping, matrix)
    )
    return jnp.concatenate([matrix, right_hand_side[:, None]], axis=1)
