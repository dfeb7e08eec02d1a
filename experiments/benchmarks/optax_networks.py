"""Small networks trained by an optax loop under vmap, in an idiomatic and a tuned version."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gajax
from experiments.benchmarks import networks
from experiments.paper import tasks

UNROLL = 8


class Case(NamedTuple):
    model: Any
    data: dict
    shapes: dict  # Of the weights, under gajax's names.
    is_recurrent: bool


def create_recurrent_data(row_count=200):
    u = np.repeat(np.random.default_rng(0).uniform(-2, 2, row_count // 5), 5)
    y = np.zeros(row_count)
    for k in range(1, row_count):
        y[k] = np.tanh(0.7 * y[k - 1]) + np.tanh(u[k - 1])
    return {"u": u, "y": y}


CASES = {
    "24 weights": Case(
        tasks.FEED_FORWARD,
        networks.DATA,
        {"w1": (3, 3), "b1": (3,), "w2": (3, 3), "b2": (3,)},
        False,
    ),
    "19 weights, recurrent": Case(
        tasks.RECURRENT,
        {name: column[:192] for name, column in tasks.create_serial_rotation_task().data.items()},
        {"w1": (1, 3), "b1": (3,), "r1": (7,)},
        True,
    ),
    "8 recurrent units": Case(
        gajax.Network("u", "y", hidden=8, recurrent=True, standardize=False),
        create_recurrent_data(),
        {"w1": (1, 8), "b1": (8,), "r1": (8, 8), "w2": (8, 1), "b2": (1,)},
        True,
    ),
    "1,247 weights": Case(
        gajax.Network(outputs=tasks.OUTPUTS, hidden=(32, 31), standardize=False),
        networks.DATA,
        {"w1": (3, 32), "b1": (32,), "w2": (32, 31), "b2": (31,), "w3": (31, 3), "b3": (3,)},
        False,
    ),
}


def draw_weights(name, seed_count):
    rng = np.random.default_rng(0)
    return {
        key: rng.uniform(-0.4, 0.4, (seed_count, *shape)).astype(np.float32)
        for key, shape in CASES[name].shapes.items()
    }


def compute_loss(name, is_tuned, weights):
    """Return one seed's mean squared error. If `is_tuned`, small products are elementwise."""
    model, data, shapes, is_recurrent = CASES[name]
    inputs, targets = (np.float32([data[key] for key in data if key[0] == x]).T for x in "uy")
    is_logistic, layer_count = model.activation == "logistic", sum(key[0] == "w" for key in shapes)

    def multiply_matrix(x, matrix):
        if is_tuned and matrix.size <= 64:
            return sum(x[..., i, None] * row for i, row in enumerate(matrix))
        return jnp.matmul(x, matrix, precision="highest")

    def apply_layers(x, feedback=0.0):
        """Return the first layer's activations and the outputs."""
        layers = []
        for n in range(1, layer_count + 1):
            preactivation = multiply_matrix(x, weights[f"w{n}"]) + (feedback if n == 1 else 0.0)
            if is_logistic:
                x = jax.nn.sigmoid(preactivation - weights[f"b{n}"])
            else:
                x = (
                    preactivation + weights[f"b{n}"]
                    if n == layer_count
                    else jnp.tanh(preactivation + weights[f"b{n}"])
                )
            layers.append(x)
        return layers[0], x

    if is_recurrent:
        matrix = weights["r1"]
        if matrix.ndim == 1:
            matrix = jnp.zeros((3, 3), matrix.dtype).at[tasks.NEIGHBOR_MASK.T].set(matrix)

        def advance_state(state, x):
            return apply_layers(x, multiply_matrix(state, matrix))

        outputs = jax.lax.scan(
            advance_state, jnp.zeros(len(matrix)), inputs, unroll=UNROLL if is_tuned else 1
        )[1]
    else:
        outputs = apply_layers(inputs)[1]
    is_scored = ~np.isnan(targets)
    return jnp.sum(is_scored * (outputs - np.nan_to_num(targets)) ** 2) / is_scored.sum()


def create_job(name, seed_count, step_count, learning_rate, is_tuned=False, compiler_options=None):
    """Return a function that trains every seed in one compiled scan, and returns the best losses.

    Tuned, the seeds are the last axis, the time loop is unrolled, and small products are fused.
    """
    optimizer, axis = optax.adam(learning_rate), -1 if is_tuned else 0
    compute_losses = jax.vmap(lambda weights: compute_loss(name, is_tuned, weights), axis)

    def train_networks(weights):
        def update_weights(carry, _):
            weights, state, best_losses = carry
            losses, pull_back = jax.vjp(compute_losses, weights)
            updates, state = optimizer.update(*pull_back(jnp.ones_like(losses)), state)
            return (
                optax.apply_updates(weights, updates),
                state,
                jnp.minimum(best_losses, losses),
            ), None

        start = weights, optimizer.init(weights), jnp.full(seed_count, jnp.inf, np.float32)
        return jax.lax.scan(update_weights, start, length=step_count)[0][2]

    jitted_function = jax.jit(train_networks, compiler_options=compiler_options)
    start = {key: jnp.moveaxis(x, 0, axis) for key, x in draw_weights(name, seed_count).items()}
    return lambda: np.asarray(jitted_function(start))
