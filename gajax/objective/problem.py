"""The interface through which methods access a problem."""

from collections.abc import Mapping
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gajax import backend
from gajax.objective.model_analysis import ProblemAnalysis, Tolerances
from gajax.parameters import Space
from gajax.records import Description, Floats

BATCH_SIZE = 8  # Candidates refined or scored at once: one vector of float64.
_VALUES_PER_CALL = 2048  # In one call of the program of `score_candidates`.


class Objective(Protocol):
    """The static part of a problem. If `has_residuals`, it also has `Simulation.compute_gram`."""

    @property
    def has_residuals(self) -> bool: ...

    def compute_losses(self, values: jax.Array, data: Any) -> jax.Array:
        """Return the losses, float[batch], of `values`, float[free parameters, batch]."""


class Problem:
    """The input of a method: a static `objective`, its traced `data`, and a `space` to search."""

    objective: Any
    data: Any
    space: Space
    description: Description
    options: Mapping[str, Any]  # The arguments, except data, that recreate this problem.
    analysis = ProblemAnalysis()
    tolerances = Tolerances()
    warnings: tuple[str, ...] = ()
    max_row_count = 0  # Rows in the longest experiment.
    device: str | None = None  # The device type that the user requested.

    def sample(self, random: np.random.Generator, count: int, spread: float = 1.0) -> Floats:
        """Return float[count, free parameters] of plausible values, even for unbounded ones."""
        indices = range(len(self.space))
        genome, grid = (
            self.space.create_genome(indices),
            self.space.create_grid(indices, self.analysis.parameter_scales, spread),
        )
        gene_values = random.random((len(indices), count)) * genome.masks
        return grid.to_values(
            gene_values - genome.has_encoding("ones_complement") * (genome.masks / 2)
        ).T

    def compute_holdout_losses(self, values: Floats) -> Floats | None:
        """Return the losses of `values` on the held-out rows, or None if there are none."""
        return None

    def find_artifacts(self, values: Floats) -> np.ndarray:
        """Return which of values[candidates, free parameters] fit only by integration error."""
        return np.zeros(len(values), bool)

    def prepare_search_objective(
        self, dtype: Any, choices: backend.BackendConfig
    ) -> tuple[Any, Any]:
        """Return the objective and data in the form that computes losses fastest in `dtype`."""
        return self.objective, cast_floats(self.data, dtype)

    def get_inexact_reason(self) -> str | None:
        """Return the reason that exact arithmetic is unavailable, or None if it is available."""
        return "it comes from minimize"

    def score_candidates(self, values: Floats, data: Any = None) -> Floats:
        """Return the float64 loss of values[candidates, free parameters], or inf if not finite."""
        data = self.data if data is None else data
        candidate_count, example = len(values), self._create_score_blocks()
        if not candidate_count:
            return np.zeros(0)
        call_size = len(example) * BATCH_SIZE
        call_count = -(-candidate_count // call_size)
        padded_values = np.empty((call_count * call_size, values.shape[1]))
        padded_values[:candidate_count], padded_values[candidate_count:] = values, values[-1]
        blocks = padded_values.reshape(
            call_count, len(example), BATCH_SIZE, values.shape[1]
        ).swapaxes(2, 3)
        block_counts = -(
            -np.minimum(np.arange(candidate_count, 0, -call_size), call_size) // BATCH_SIZE
        )
        calls = list(zip(blocks, block_counts.astype(np.int32), strict=True))
        with backend.pin_jax_config():
            score_blocks = backend.bind_program(_score_blocks, self.objective, data, calls[0])
            losses = np.concatenate(backend.map_on_cores(score_blocks, calls), axis=None)[
                :candidate_count
            ]
        return np.where(np.isfinite(losses), losses, np.inf)

    def _create_score_blocks(self) -> Floats:
        """Return zero blocks of a fixed shape, so that every candidate count rounds identically."""
        parameter_count = len(self.space)
        return np.zeros(
            (
                max(_VALUES_PER_CALL // (BATCH_SIZE * max(parameter_count, 1)), 1),
                parameter_count,
                BATCH_SIZE,
            )
        )

    def prepare_scoring(self) -> None:
        """Start compiling the program of `score_candidates` while a search compiles."""
        example = self._create_score_blocks(), np.int32(1)
        backend.compile_ahead(_score_blocks, self.objective, self.data, example)


def pad_to_batch(values: Floats) -> Floats:
    """Return `values` as float[free parameters, BATCH_SIZE], padded with the first candidate."""
    batch = np.empty((values.shape[1], BATCH_SIZE))
    batch[:] = values[0][:, None]
    batch[:, : len(values)] = values.T
    return batch


def cast_floats(tree: Any, dtype: Any) -> Any:
    """Return `tree` with its floating-point leaves converted to `dtype`."""
    with np.errstate(over="ignore"):
        return jax.tree.map(
            lambda array: array.astype(dtype) if array.dtype.kind == "f" else array, tree
        )


def _score_blocks(objective: Objective, data: Any, arguments: Any) -> jax.Array:
    """Return the losses, float[blocks, BATCH_SIZE], of the first `block_count` blocks."""
    blocks, block_count = arguments

    def score_block(index: jax.Array, losses: jax.Array) -> jax.Array:
        row = objective.compute_losses(
            lax.dynamic_index_in_dim(blocks, index, keepdims=False), data
        )
        return lax.dynamic_update_index_in_dim(losses, row.astype(losses.dtype), index, 0)

    return lax.fori_loop(
        np.int32(0), block_count, score_block, jnp.zeros((len(blocks), BATCH_SIZE))
    )
