"""Linear algebra on tall, thin arrays.

BLAS would split each such product among threads, and on a busy machine wait a time slice for
them: 8 ms for a dot product of 100,000 numbers. These functions use one thread where that is cheap.
"""

from typing import Any

import numpy as np

from gajax.records import Floats

_MAX_SINGLE_THREAD_SIZE = 8192  # BLAS uses one thread for arrays up to about this size.
_MAX_THIN_COLUMNS = 48  # With more columns, threaded BLAS is faster.
_MIN_EIGENVALUE_RATIO = 1e-9  # Below this, the Gram matrix is too ill-conditioned.


def dot(left: Floats, right: Floats) -> Any:
    """Return `left @ right`, for vectors and matrices."""
    is_wide = any(
        array.ndim == 2 and min(array.shape) > _MAX_THIN_COLUMNS for array in (left, right)
    )
    if max(left.size, right.size) <= _MAX_SINGLE_THREAD_SIZE or is_wide:
        return left @ right
    if left.ndim == right.ndim == 2 and len(left) > len(right):
        return np.einsum("ji,jk->ki", left.T, right, order="C").T
    return np.einsum(f"{'ij'[2 - left.ndim :]},{'jk'[: right.ndim]}", left, right)


def compute_column_norms(matrix: Floats) -> Floats:
    """Return the Euclidean norm of each column of `matrix`."""
    return np.sqrt(np.einsum("ij,ij->j", matrix, matrix))


def compute_svd(matrix: Floats) -> tuple[Floats, Floats, Floats]:
    """Return (U, s, Vᵀ), with a row of Vᵀ for every column even if there are fewer rows."""
    row_count, column_count = matrix.shape
    if matrix.size > _MAX_SINGLE_THREAD_SIZE:
        eigenvalues, right_vectors = np.linalg.eigh(dot(matrix.T, matrix))
        if eigenvalues[0] > _MIN_EIGENVALUE_RATIO * eigenvalues[-1]:
            singular_values, right_vectors = np.sqrt(eigenvalues[::-1]), right_vectors[:, ::-1]
            return dot(matrix, right_vectors / singular_values), singular_values, right_vectors.T
    if row_count < column_count:
        matrix = np.pad(matrix, ((0, column_count - row_count), (0, 0)))
    left_vectors, singular_values, right_vectors = np.linalg.svd(matrix, full_matrices=False)
    return left_vectors[:row_count], singular_values, right_vectors


def project_out(regressors: Floats, target: Floats) -> tuple[Floats, int]:
    """Return the least-squares residual of `target` on `regressors`, and the regressors' rank."""
    norms = compute_column_norms(regressors)
    scaled_regressors = np.divide(regressors, np.where(norms > 0, norms, 1), order="F")
    if scaled_regressors.size <= _MAX_SINGLE_THREAD_SIZE:
        solution, _, rank, _ = np.linalg.lstsq(scaled_regressors, target, rcond=1e-7)
    else:
        solution, _, rank, _ = np.linalg.lstsq(
            dot(scaled_regressors.T, scaled_regressors), dot(target, scaled_regressors), 1e-13
        )
    return target - dot(scaled_regressors, np.asarray(solution, np.float64)), int(rank)
