"""Division of the training rows into windows, and selection of each step's batch of windows."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gajax.objective.simulation import Samples

_MAX_SHUFFLE_ROUNDS = 24


class Batches(NamedTuple):
    """The settings that select a step's windows."""

    size: int  # Windows in a batch,
    length: int  # and rows in a window.
    is_chained: bool  # Whether each window continues from the previous window's final state.
    is_shuffled: bool

    def select_windows(
        self,
        keys: jax.Array,
        step_counts: jax.Array,
        window_count: int,
        slot: jax.Array | None = None,
    ) -> jax.Array:
        """Return which of `window_count` windows each seed takes at its step, as int[size, seeds].

        With `slot`, only that row is returned. Chained windows run as evenly spaced streams, and
        others come once in each epoch.
        """
        slots = np.arange(self.size)[:, None] if slot is None else slot.astype(np.int64)
        salt = keys[0] ^ _hash_word(keys[1])
        if self.is_chained:
            rotation = salt % np.uint32(window_count) if self.is_shuffled else 0
            return jnp.asarray(
                (slots * window_count // self.size + step_counts + rotation) % window_count,
                jnp.int32,
            )
        start_index = (
            step_counts * self.size
        )  # Integer division is slow, so it is done once per batch.
        indices = (start_index % window_count).astype(jnp.uint32) + slots.astype(np.uint32)
        epochs = (start_index // window_count).astype(jnp.uint32) + (indices >= window_count)
        indices = jnp.where(indices >= window_count, indices - np.uint32(window_count), indices)
        if self.is_shuffled:
            indices = _shuffle_indices(indices, window_count, _hash_word(salt + _hash_word(epochs)))
        return indices.astype(jnp.int32)


def _shuffle_indices(indices: jax.Array, window_count: int, salt: jax.Array) -> jax.Array:
    """Permute `indices` by Hoang, Morris and Rogaway's swap-or-not, with no sort or table."""

    def apply_swap_round(_: Any, carry: Any) -> Any:
        indices, salt = carry[0], _hash_word(carry[1] + np.uint32(0x9E3779B9))
        pivot = (salt.astype(jnp.uint64) * window_count >> 32).astype(jnp.uint32)
        partners = jnp.where(pivot >= indices, pivot, pivot + np.uint32(window_count)) - indices
        is_swapped = _hash_word(jnp.maximum(indices, partners) ^ salt) >> 31 > 0
        return jnp.where(is_swapped, partners, indices), salt

    return lax.fori_loop(
        0,
        min(_MAX_SHUFFLE_ROUNDS, window_count.bit_length() + 4),
        apply_swap_round,
        (indices, salt),
    )[0]


def _hash_word(word: jax.Array) -> jax.Array:
    """Apply MurmurHash3's finalizer to the uint32 `word`."""
    word = (word ^ word >> 16) * np.uint32(0x85EBCA6B)
    word = (word ^ word >> 13) * np.uint32(0xC2B2AE35)
    return word ^ word >> 16


def create_windows(data: Samples, length: int, is_dynamic: bool) -> Any:
    """Return int32[2, windows]: each window's experiment, and its first row within that span."""
    experiment_windows = []
    for experiment, (first_row, row_count, _) in enumerate(data.row_ranges):
        offsets = np.arange(0, row_count, length)
        if not is_dynamic:
            offsets = offsets[data.weights[first_row + offsets].any(axis=1)]
        experiment_windows.append(np.stack([np.full_like(offsets, experiment), offsets]))
    return np.hstack(experiment_windows).astype(np.int32)


def split_validation(data: Samples, fraction: float) -> tuple[Samples, Any]:
    """Return `data` without the last `fraction` of each experiment, and that part's weights."""
    spans, training_weights = data.row_ranges.copy(), np.zeros_like(data.weights)
    spans[:, 1:] -= np.round(spans[:, 1:] * fraction).astype(spans.dtype)
    for first_row, row_count, _ in spans:
        training_weights[first_row : first_row + row_count] = data.weights[
            first_row : first_row + row_count
        ]
    validation_weights = data.weights - training_weights
    if not training_weights.any() or not validation_weights.any():
        raise ValueError(
            f"validation={fraction} of {data.row_ranges[:, 1].sum()} training rows leaves no "
            f"sample to {'validate' if training_weights.any() else 'train'} on. Change the "
            "fraction, or pass more rows."
        )
    total_weight = data.weights.sum()
    return data._replace(
        row_ranges=spans, weights=training_weights * (total_weight / training_weights.sum())
    ), validation_weights * (total_weight / validation_weights.sum())
