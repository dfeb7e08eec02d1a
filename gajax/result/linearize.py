"""A fitted model's linear approximation about an operating point."""

import warnings
from collections.abc import Mapping
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree
lazy from scipy.linalg import block_diag

from gajax import backend
from gajax.models.difference import DifferenceSystem
from gajax.models.ode.system import ContinuousSystem
from gajax.models.system import Rows
from gajax.objective import FitProblem
from gajax.records import FitWarning, Floats
from gajax.result.export import get_experiment_indices
from gajax.validation import check_count
lazy from gajax.result import state_space
lazy from gajax.result.state_space import LinearModel

MAX_STATES = 2000

Matrices = tuple[Floats, Floats, Floats, Floats]


def linearize_model(
    problem: FitProblem,
    params: Mapping[str, float],
    at: Mapping[str, float] | None,
    pade: int | None,
    experiment: object,
) -> LinearModel:
    """Return the linearized model. `Fit.linearize` documents the arguments."""
    check_count("pade", pade, 0, 10, optional=True)
    system = problem.system
    if not (system.is_dynamic or system.lead_rows):
        raise ValueError("linearize requires a dynamic model, but this model is static.")
    if isinstance(system, ContinuousSystem) and system.jumps:
        raise ValueError("A dose or a reset has no derivative, so the model cannot be linearized.")
    with backend.pin_jax_config():
        point = _OperatingPoint(problem, params, at or {}, experiment)
        if isinstance(system, ContinuousSystem):
            matrices, channels = _linearize_continuous(system, point)
        else:
            matrices, channels = _linearize_discrete(point), [(name, 0.0) for name in point.inputs]
    if not all(np.isfinite(matrix).all() for matrix in matrices):
        raise ValueError(
            f"The model has no derivative at {point.values}. Specify a different operating point "
            "with at=."
        )

    model: LinearModel
    if not system.is_continuous:
        sample_interval = problem.setup.dt or problem.setup.row_step or True
        a, b, c = state_space.remove_unobservable_states(*matrices[:3])
        model = state_space.DiscreteModel(a, b, c, matrices[3], dt=sample_interval)
    else:
        if pade is not None:
            matrices, channels = (
                _add_pade_delays(matrices, channels, pade),
                [(n, 0.0) for n in point.inputs],
            )
        model = state_space.ContinuousModel(*matrices)
    names = [name for name, _ in channels]
    # An input that is read at two delays is two inputs.
    labels = [n if names.count(n) == 1 or not d else f"{n}(t - {d:g})" for n, d in channels]
    model.input_names, model.output_names = tuple(labels), system.outputs
    model.operating_point = point.values
    model.dead_times = {label: d for label, (_, d) in zip(labels, channels, strict=True) if d}
    return model


def warn_of_dead_times(model: LinearModel) -> None:
    """Warn of each dead time that the matrices of `model` omit."""
    for name, delay in model.dead_times.items():
        warnings.warn(
            f"The matrices leave out the dead time of {name!r}, {delay:.4g}. Approximate it with "
            "pade=3, or pass pade=0.",
            FitWarning,
            stacklevel=3,
        )


class _OperatingPoint:
    """The mean of each column, and of each state over a simulation of the data."""

    def __init__(
        self,
        problem: FitProblem,
        params: Mapping[str, float],
        at: Mapping[str, float],
        experiment: object,
    ) -> None:
        system, space, dataset = problem.system, problem.space, problem.dataset
        self.system = system
        self.inputs = [n for n in system.inputs if n not in ("t", *problem.description.constants)]
        is_shared = experiment is None and all(
            entry.name in (system.starting_parameters or ())
            for entry in space.free
            if entry.param.per_experiment
        )
        label = dataset.labels[0] if is_shared else experiment
        experiment_index = dataset.labels.index(str(label)) if str(label) in dataset.labels else 0
        values = jnp.asarray(space.to_values(params))[
            np.array(get_experiment_indices(problem, label), int), None
        ]
        self.params = space.layout.split_by_name(values, jnp.asarray(space.fixed))

        experiments = (
            dataset.time_series if experiment is None else [dataset.time_series[experiment_index]]
        )
        means = np.ma.masked_invalid(np.concatenate(experiments)).mean(axis=0).filled(0)
        self.values = dict(zip((*system.inputs, *system.outputs), means.tolist(), strict=True))
        self.state = self._compute_mean_state(problem, experiment_index)
        if isinstance(system, ContinuousSystem):
            states = {n: float(x[0]) for n, x in zip(system.states, self.state, strict=True)}
            self.values = states | self.values
        for name, value in at.items():
            if name not in self.values or not isinstance(value, Real):
                raise ValueError(
                    f"at requires numbers for {list(self.values)}, not {name}={value!r}."
                )
        self.values |= {name: float(value) for name, value in at.items()}

    def _compute_mean_state(self, problem: FitProblem, experiment: int) -> Any:
        system, data = self.system, problem.data
        first_row, row_count, _ = map(int, data.row_ranges[experiment])
        # With measurement feedback, even an unstable model stays near the data.
        observer_gain = jnp.ones(()) if system.has_feedback else None
        rows = Rows(
            jnp.asarray(data.table),
            jnp.int32(first_row),
            jnp.zeros(1),
            observer_gain,
            first_row,
            data.resolution,
        )

        def advance(k: jax.Array, carry: Any) -> Any:
            state = system.advance_state(self.params, carry[0], rows._replace(k=k))[0]
            return state, jax.tree.map(lambda mean, x: mean + x / row_count, carry[1], state)

        start = system.initialize_state(self.params, rows)
        zeros = jax.tree.map(lambda x: jnp.zeros(jnp.shape(x)), start)
        mean = lax.fori_loop(
            np.int32(first_row), np.int32(first_row + row_count), advance, (start, zeros)
        )[1]
        return mean.state if system.is_continuous else mean


def _linearize_continuous(
    system: ContinuousSystem, point: _OperatingPoint
) -> tuple[Matrices, list[tuple[str, float]]]:
    """Return (A, B, C, D), and the input name and dead time of each column of B."""
    used_channels: dict[tuple[str, int | None], None] = {}

    def evaluate_dynamics(
        state: jax.Array, perturbations: Mapping[Any, Any]
    ) -> tuple[jax.Array, jax.Array]:
        def read_input(name: str, delay: int | None) -> jax.Array:
            used_channels[name, delay] = None
            is_delayed_time = name == "t" and delay is not None
            return jnp.full(1, 1.0 if is_delayed_time else point.values[name]) + perturbations.get(
                (name, delay), 0
            )

        arguments = point.params, tuple(state[:, None]), read_input
        rates, outputs = system.compute_rates(*arguments), system.compute_outputs(*arguments)
        return jnp.hstack(rates), jnp.hstack(outputs[: len(system.outputs)])

    state = jnp.array([point.values[name] for name in system.states])
    evaluate_dynamics(state, {})
    channels = [channel for name in point.inputs for channel in used_channels if channel[0] == name]
    (a, b), (c, d) = jax.tree.map(
        np.asarray,
        jax.jit(
            jax.jacfwd(
                lambda x, u: evaluate_dynamics(x, dict(zip(channels, u, strict=True))), (0, 1)
            )
        )(state, jnp.zeros(len(channels))),
    )
    is_dynamic = (
        a.any(axis=0) | a.any(axis=1) | b.any(axis=1) | c.any(axis=0)
    )  # The rest are constants.
    delays = system.compute_dead_times(
        point.params, Rows(jnp.zeros(()), jnp.int32(0), jnp.zeros(1), None)
    )
    channel_delays = [(name, 0.0 if i is None else float(delays[i][0])) for name, i in channels]
    return (a[is_dynamic][:, is_dynamic], b[is_dynamic], c[:, is_dynamic], d), channel_delays


def _add_pade_delays(matrices: Matrices, channels: list[tuple[str, float]], order: int) -> Matrices:
    """Prepend a Padé approximation of each dead time to B, and merge each input's columns."""
    passthrough = np.zeros((0, 0)), np.zeros((0, 1)), np.zeros((1, 0)), np.ones((1, 1))
    blocks = [
        state_space.compute_pade_matrices(delay, order) if delay and order else passthrough
        for _, delay in channels
    ]
    if not blocks:
        return matrices
    names = dict.fromkeys(name for name, _ in channels)
    input_map = np.array(
        [[name == channel_name for name in names] for channel_name, _ in channels], float
    )
    a, b, c, d = matrices
    pa, pb, pc, pd = (block_diag(*matrices) for matrices in zip(*blocks, strict=True))
    augmented_a = np.block([[a, b @ pc], [np.zeros((len(pa), len(a))), pa]])
    return (
        augmented_a,
        np.vstack([b @ pd, pb]) @ input_map,
        np.hstack([c, d @ pc]),
        d @ pd @ input_map,
    )


def _linearize_discrete(point: _OperatingPoint) -> Matrices:
    """Return (A, B, C, D), whose state is the model's state followed by the lagged inputs."""
    system, lag_count = point.system, point.system.lead_rows
    row = jnp.array([point.values[name] for name in (*system.inputs, *system.outputs)])
    columns = np.array([system.get_column_index(name) for name in point.inputs], int)
    steady_table = jnp.tile(row, (lag_count + 2, 1))

    def advance_state(state: Any, table: jax.Array, observer_gain: jax.Array | None) -> Any:
        rows = Rows(table, jnp.int32(lag_count), jnp.zeros(1), observer_gain)
        state, outputs = system.advance_state(point.params, state, rows)
        if isinstance(
            system, DifferenceSystem
        ):  # Rotate each ring buffer back, so that the step is time-invariant.
            state = jax.tree.map(lambda x: jnp.roll(x, -1, 0) if x.ndim == 2 else x, state)
        return state, jnp.hstack(outputs[: len(system.outputs)])

    state = point.state
    if system.has_feedback:  # Put the outputs' past at the operating point.
        state = lax.fori_loop(
            0, lag_count + 1, lambda _, x: advance_state(x, steady_table, jnp.ones(()))[0], state
        )
    flat_state, unflatten = ravel_pytree(state)
    if (state_count := len(flat_state) + lag_count * len(columns)) > MAX_STATES:
        raise ValueError(
            f"The linear model would have {state_count:,} states. The limit is {MAX_STATES:,}."
        )

    def evaluate_dynamics(x: jax.Array, u: jax.Array) -> tuple[jax.Array, jax.Array]:
        window = jnp.vstack([x[len(flat_state) :].reshape(lag_count, len(columns)), u])
        state, outputs = advance_state(
            unflatten(flat_state + x[: len(flat_state)]),
            steady_table.at[:-1, columns].add(window),
            None,
        )
        return jnp.hstack([ravel_pytree(state)[0], window[1:].ravel()]), outputs

    jacobians = jax.jit(jax.jacfwd(evaluate_dynamics, (0, 1)))(
        jnp.zeros(state_count), jnp.zeros(len(columns))
    )
    (a, b), (c, d) = jax.tree.map(np.asarray, jacobians)
    return a, b, c, d
