"""Example 4.2's networks and bit patterns, and some harder tasks of the same kind."""

import itertools
from typing import NamedTuple

import numpy as np

import gajax

PATTERNS = np.array(list(itertools.product([0.0, 1.0], repeat=3)))
OUTPUTS = ["y1", "y2", "y3"]
NOISE = 0.1
HOLDOUT_FRACTION = 1 / 3  # 64 words are trained on, and 32 more test the result.
# The paper's figure is lost. Feedback from each unit and its neighbours gives its 19 parameters.
NEIGHBOR_MASK = np.abs(np.subtract.outer(range(3), range(3))) <= 1


class Task(NamedTuple):
    """Noisy data, and the target bits of each row, which are NaN in rows that are not scored."""

    data: dict
    inputs: np.ndarray
    target_bits: np.ndarray


def create_network(hidden, outputs=OUTPUTS, unit="logistic", recurrent=False):
    """Return a network as in the paper: one activation for all units, and no standardization."""
    return gajax.Network(
        outputs=outputs,
        hidden=hidden,
        activation=unit,
        output_activation=unit,
        recurrent=recurrent,
        standardize=False,
    )


FEED_FORWARD = create_network(3)
RECURRENT = create_network((), recurrent=NEIGHBOR_MASK)


def draw_words(rng):
    """Return each pattern 8 times, shuffled, followed by each pattern 4 times, shuffled."""
    return np.concatenate([rng.permutation(np.tile(PATTERNS, (n, 1))) for n in (8, 4)])


def create_noisy_task(rng, inputs, targets):
    outputs = targets + rng.uniform(-NOISE, NOISE, targets.shape)
    data = {f"u{i + 1}": column for i, column in enumerate(inputs.T)}
    return Task(data | dict(zip(OUTPUTS, outputs.T, strict=False)), inputs, targets)


def create_rotation_task():
    """Return the task that maps the bits b1 b2 b3 to b3 b1 b2."""
    rng = np.random.default_rng(0)
    bits = draw_words(rng)
    return create_noisy_task(rng, bits, np.roll(bits, 1, axis=1))


def create_serial_rotation_task():
    """Return the rotation task with one input bit per row. Only each word's last row is scored."""
    rng = np.random.default_rng(0)
    bits = draw_words(rng)
    targets = np.full((bits.size, 3), np.nan)
    targets[2::3] = np.roll(bits, 1, axis=1)
    return create_noisy_task(rng, bits.reshape(-1, 1), targets)


def create_parity_task():
    """Return the task whose target is 1 if an odd number of the three bits is set."""
    rng = np.random.default_rng(0)
    bits = draw_words(rng)
    return create_noisy_task(rng, bits, bits.sum(axis=1, keepdims=True) % 2)


def compute_outputs(model, params, inputs):
    """Return the network's outputs, computed in NumPy as a check that shares no code with gajax."""

    def get_array(name, *shape):
        return np.reshape([v for key, v in params.items() if key.startswith(f"{name}[")], shape)

    def apply_activation(preactivation, bias):
        if model.activation == "logistic":
            return 0.5 + 0.5 * np.tanh((preactivation - bias) / 2)
        return (preactivation + bias > 0).astype(float)

    if model.hidden:
        hidden_activations = apply_activation(
            inputs @ get_array("w1", -1, model.hidden), get_array("b1", -1)
        )
        return apply_activation(
            hidden_activations @ get_array("w2", model.hidden, -1), get_array("b2", -1)
        )
    feedback, outputs = np.zeros((3, 3)), [np.zeros(3)]
    feedback[np.broadcast_to(model.recurrent, (3, 3)).T] = get_array("r1", -1)
    bias = get_array("b1", 3)
    for preactivation in inputs @ get_array("w1", -1, 3):
        outputs.append(apply_activation(preactivation + outputs[-1] @ feedback, bias))
    return np.array(outputs[1:])


def create_success_test(model, task):
    def are_all_bits_correct(run):
        """Return whether the rounded outputs equal the targets in training and held-out rows."""
        rounded_outputs = compute_outputs(model, run.params, task.inputs).round()
        return bool(np.all((rounded_outputs == task.target_bits) | np.isnan(task.target_bits)))

    return are_all_bits_correct
