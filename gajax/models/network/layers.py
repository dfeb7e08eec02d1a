"""A network's arithmetic, on arrays whose last axis is the batch.

Candidates share no matrix product: each has separate weights, and batched tiny products are slow.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_MAX_UNROLLED_TERMS = 12  # A longer sum is a loop, so that compile time stops growing.
_MIN_MATMUL_SIZE = 400
_MAX_SLICES = 32


class Unit(NamedTuple):
    """A neuron type: its activation function, initialization gain and bias sign."""

    activation: Callable[[jax.Array], jax.Array]
    gain: float = 1.0  # Initial weights have a standard deviation of gain/sqrt(fan-in).
    bias_sign: int = 1


UNITS = {
    "linear": Unit(lambda x: x),
    "tanh": Unit(jnp.tanh),
    "relu": Unit(lambda x: jnp.where(x < 0, 0, x), math.sqrt(2)),
    "sigmoid": Unit(lax.logistic, 2.0),
    "logistic": Unit(lax.logistic, 2.0, bias_sign=-1),  # The paper's (4.3).
    "softmax": Unit(lambda x: jax.nn.softmax(x, axis=0)),  # Across the layer's units.
    "threshold": Unit(lambda x: jnp.where(jnp.isnan(x), x, x > 0)),
}


def add_weighted_signals(
    weighted_sum: jax.Array, weights: jax.Array, signals: jax.Array
) -> jax.Array:
    """Return total[units, batch] + Σ weights[sources, units, batch]·signals[sources, batch|1]."""

    def add_source(
        weighted_sum: jax.Array, source: tuple[jax.Array, jax.Array]
    ) -> tuple[jax.Array, None]:
        return weighted_sum + source[0] * source[1], None

    # With one candidate, batched rows form a matrix product, which prevents kernel fusion.
    if weighted_sum.shape[-1] == 1 and weights.size >= _MIN_MATMUL_SIZE:
        return weighted_sum + jnp.einsum("su,s->u", weights[..., 0], signals[:, 0])[:, None]
    if len(weights) > _MAX_UNROLLED_TERMS:
        return lax.scan(add_source, weighted_sum, (weights, signals))[0]
    for source in zip(jnp.unstack(weights), jnp.unstack(signals), strict=True):
        weighted_sum, _ = add_source(weighted_sum, source)
    return weighted_sum


def take_rows(array: jax.Array, rows: Any) -> jax.Array:
    """Return array[rows] for static `rows`, with zeros for an index of -1.

    Slices are preferred, as a gather's reverse derivative is a scatter, which prevents fusion.
    """
    rows = np.asarray(rows)
    is_zero = rows < 0
    is_contiguous = np.where(is_zero[1:], is_zero[:-1], ~is_zero[:-1] & (np.diff(rows) == 1))
    runs = np.split(rows, np.flatnonzero(~is_contiguous) + 1)
    zeros = jnp.zeros((len(rows), *array.shape[1:]), array.dtype)
    if len(runs) > _MAX_SLICES:
        return jnp.concatenate([zeros[:1], array])[rows + 1]
    return jnp.concatenate(
        [zeros[: len(run)] if run[0] < 0 else array[run[0] : run[-1] + 1] for run in runs]
    )
