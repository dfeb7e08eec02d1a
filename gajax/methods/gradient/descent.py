"""Bounded optimizer steps for a block of seeds, with a lane (batch entry) per learning rate.

The last axis of every array indexes the seeds or the lanes. Each seed's lanes are adjacent.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gajax import backend, ga
from gajax.backend import threads
from gajax.methods.gradient.kernel_loss import KernelLoss
from gajax.methods.gradient.loss import TrainingLoss
from gajax.methods.gradient.updates import Optimizer
from gajax.parameters import Grid
from gajax.parameters.axes import Axes

MAX_CHUNK_STEPS = 1024
_MIN_RELATIVE_REDUCTION = 1e-6  # A smaller relative loss reduction is no improvement.


class TrainingPlan(NamedTuple):
    """The static arguments of the training program."""

    loss: TrainingLoss | KernelLoss
    check_loss: (
        TrainingLoss | KernelLoss | None
    )  # Scores the points, if the training loss does not.
    optimizer: Optimizer
    genome: ga.Genome  # Starts are sampled as chromosomes.
    candidate_count: int  # Each start is the best of this many candidates.
    vectorizes_sampling: bool = False  # Whether all seeds sample at once, or serially as needed.
    is_bounded: bool = True  # Whether any value has a bound, or is an integer.
    chunk_steps: int = MAX_CHUNK_STEPS  # The maximum number of steps in one call.
    is_single_threaded: bool = False  # Whether a CPU call uses one core, even if not fused.
    team_size: int = 1  # In a thread, which holds one lane: the threads that share its seed.


class StoppingRules(NamedTuple):
    """The limits that end a descent or a run. All are NumPy scalars."""

    max_stall_steps: Any
    restarts: Any
    steps: Any
    evaluations: Any
    target: Any
    check_interval: Any
    loss_scale: Any  # The scale of a relative loss reduction, or 0 to use the loss itself.


class SharedArguments(NamedTuple):
    """The traced arguments of the training program that all seeds share."""

    data: Any
    windows: Any
    # The data including validation rows, its windows, and the training and validation weights.
    check_data: Any
    grid: Grid  # Where starts are drawn.
    axes: Axes
    rates: Any  # float[learning rates]
    gradient_cost: Any  # In evaluations.
    limits: StoppingRules


class Lanes(NamedTuple):
    """The optimization state for each combination of seed and learning rate."""

    points: Any  # Before the first step, NaN where they are to be drawn.
    losses: Any
    gradients: Any
    optimizer: Any
    states: Any  # The model's, at the end of each of a batch's windows.
    alive: Any
    anchor: Any  # The score at the last progress,
    stalled: Any  # and the steps since.


class Totals(NamedTuple):
    """Each seed's cumulative costs, best solution and gradient counts."""

    steps: Any
    evaluations: Any
    values: Any
    loss: Any
    score: Any  # The validation loss of `values`, or else their training loss.
    rate: Any  # The learning rate that reached `values`.
    # Counts of the points with a finite loss at which the gradient was:
    usable: Any
    flat: Any
    undefined: Any
    is_spent: Any


class TrainingState(NamedTuple):
    """The complete state from which the next step is computed."""

    lanes: Lanes
    totals: Totals


def create_initial_state(plan: TrainingPlan, shared_args: SharedArguments) -> TrainingState:
    """Return one seed's state before the first step."""
    learning_rates, rate_count = shared_args.rates, len(shared_args.rates)
    points = np.full((len(plan.genome.bits), rate_count), np.nan, learning_rates.dtype)

    optimizer = (np.zeros((*shape, rate_count), dtype) for shape, dtype in plan.optimizer.leaves)
    states: tuple[Any, ...] = ()
    if plan.loss.batches and plan.loss.batches.is_chained:
        seed_arguments = np.zeros((2, 1), np.uint32), np.zeros(1, np.int64)
        shapes = jax.eval_shape(
            partial(_evaluate_points, plan), shared_args, points, *seed_arguments, ()
        )[2]
        states = tuple(np.zeros(leaf.shape, leaf.dtype) for leaf in shapes)
    # A non-finite state is replaced by the model's initial state.
    states = tuple(s + np.nan if s.dtype.kind in "fc" else s for s in states)
    zero, infinities = np.zeros(1, np.int64), np.full(rate_count, np.inf, learning_rates.dtype)
    is_active, stall_counts, initial_loss = (
        np.zeros(rate_count, bool),
        np.zeros(rate_count, np.int64),
        infinities[:1],
    )
    zeros = np.zeros_like(points)
    return TrainingState(
        Lanes(
            points, infinities, zeros, tuple(optimizer), states, is_active, infinities, stall_counts
        ),
        Totals._make(
            (
                zero,
                np.zeros(1),
                zeros[:, :1],
                initial_loss,
                initial_loss,
                learning_rates[:1],
                *[zero] * 3,
                is_active[:1],
            )
        ),
    )


def _is_running(plan: TrainingPlan, state: TrainingState, limits: StoppingRules) -> jax.Array:
    """Return whether each seed has another step to take."""
    lanes, totals = state
    has_work = (
        _group_by_seed(plan, lanes.alive, totals).any(-1) | limits.restarts | (totals.steps == 0)
    )
    return has_work & ~totals.is_spent & (totals.loss >= limits.target)


class ChunkInfo(NamedTuple):
    """What the host reads after a call. Each array has a first axis of seeds."""

    totals: Totals
    is_running: Any
    has_stalled: Any  # Whether some lane has not improved for `max_stall_steps` steps.
    has_score: Any  # Whether some lane's present descent has had a finite score.
    step_losses: Any  # [seeds, chunk_steps]: the best loss after each step of the call,
    step_evaluations: Any  # and the evaluations since the call began, as uint32.


def run_training_chunk(
    plan: TrainingPlan,
    shared_args: SharedArguments,
    step_count: Any,
    keys: Any,
    is_active: Any,
    block: TrainingState,
) -> tuple[TrainingState, ChunkInfo]:
    """Take up to `step_count` steps for the active seeds. All but `shared_args` has a first axis of
    seeds.
    """
    lanes, totals = backend.merge_seed_axis(block)
    state = TrainingState(lanes, totals._replace(is_spent=totals.is_spent | ~is_active))
    is_inline = isinstance(plan.loss, KernelLoss) and plan.loss.is_inline
    state, history = (_run_in_threads if is_inline else _run_steps)(
        plan, shared_args, step_count, keys.T, state
    )
    lanes, totals = block = backend.split_seed_axis(state, len(keys))
    return block, ChunkInfo(
        jax.tree.map(lambda x: x[..., 0], totals),
        _is_running(plan, state, shared_args.limits),
        lanes.stalled.max(-1) >= shared_args.limits.max_stall_steps,
        jnp.isfinite(lanes.anchor).any(-1),
        *(x.T for x in history),
    )


def _run_in_threads(
    plan: TrainingPlan,
    shared_args: SharedArguments,
    step_count: Any,
    keys: jax.Array,
    initial_state: TrainingState,
) -> tuple[TrainingState, Any]:
    """Run `_run_steps` as one kernel, with a thread for each lane and a team for each seed."""
    team_size = len(shared_args.rates)

    def run_lane(task: Any, arguments: Any) -> Any:
        (rate, keys, state), (shared_args, step_count) = task, arguments
        return _run_steps(
            plan._replace(team_size=team_size),
            shared_args._replace(rates=rate),
            step_count,
            keys,
            state,
        )

    keys, totals = jax.tree.map(lambda x: x.repeat(team_size, -1), (keys, initial_state.totals))
    tasks = (
        _get_lane_rates(shared_args, initial_state.lanes),
        keys,
        initial_state._replace(totals=totals),
    )
    state, history = threads.map_threads(run_lane, tasks, (shared_args, step_count), team_size)
    totals, history = jax.tree.map(lambda x: x[..., ::team_size], (state.totals, history))
    return state._replace(totals=totals), history


class _Loop(NamedTuple):
    step_index: Any
    history: Any  # See the last two fields of `ChunkInfo`. The seeds are the last axis here.
    state: TrainingState
    awaits_check: Any  # bool[lanes], or None if the plan has no checks.


def _run_steps(
    plan: TrainingPlan,
    shared_args: SharedArguments,
    step_count: Any,
    keys: jax.Array,
    initial_state: TrainingState,
) -> tuple[TrainingState, Any]:
    """Return the state after up to `step_count` steps, and each step's losses and evaluations.

    A branch costs a GPU a read by the host, and a CPU a copy of the state. So an inner loop takes
    steps without any, and ends only when some seed needs a start or a check.
    """
    seed_count, take_step = keys.shape[1], partial(_take_step, plan, shared_args)
    # Matrix products need the seeds first, so the inner loop keeps them that way.
    has_seeds_first = getattr(plan.loss, "is_wide", False) and not plan.optimizer.has_line_search

    def record_step(index: jax.Array, history: Any, totals: Totals) -> Any:
        evaluation_counts = jnp.floor(totals.evaluations.ravel()) - jnp.floor(
            initial_state.totals.evaluations
        )
        rows = totals.loss.ravel(), evaluation_counts.astype(np.uint32)
        write_row = partial(lax.dynamic_update_index_in_dim, index=index, axis=0)
        return jax.tree.map(write_row, history, rows)

    def is_set_in_any_lane(flags: Any) -> Any:
        return flags is not None and _gather_lanes(plan, flags).any()

    def has_next_step(loop: _Loop) -> jax.Array:
        return (loop.step_index < step_count) & _is_running(
            plan, loop.state, shared_args.limits
        ).any()

    def run_step(loop: _Loop) -> _Loop:
        if has_seeds_first:
            state, awaits_check = jax.vmap(take_step)(keys.T[..., None], loop.state)
        else:
            state, awaits_check = take_step(keys, loop.state)
        history = record_step(loop.step_index, loop.history, state.totals)
        return _Loop(loop.step_index + 1, history, state, jax.tree.map(jnp.ravel, awaits_check))

    def run_inner_loop(initial_loop: _Loop) -> _Loop:
        def should_continue(loop: _Loop) -> jax.Array:
            must_end = is_set_in_any_lane(_needs_start(plan, loop.state, shared_args.limits))
            must_end |= is_set_in_any_lane(loop.awaits_check)
            return (loop.step_index == initial_loop.step_index) | (has_next_step(loop) & ~must_end)

        if not has_seeds_first:
            return lax.while_loop(should_continue, run_step, initial_loop)
        initial_loop = initial_loop._replace(
            state=backend.split_seed_axis(initial_loop.state, seed_count)
        )
        final_loop = lax.while_loop(should_continue, run_step, initial_loop)
        return final_loop._replace(state=backend.merge_seed_axis(final_loop.state))

    def run_outer_iteration(loop: _Loop) -> _Loop:
        needs_start, state = _needs_start(plan, loop.state, shared_args.limits), loop.state
        restart = partial(_start_descents, plan, shared_args, keys, state, needs_start)
        state = state._replace(
            lanes=lax.cond(is_set_in_any_lane(needs_start), restart, lambda: state.lanes)
        )
        index, history, state, awaits_check = run_inner_loop(loop._replace(state=state))
        if plan.check_loss:
            check = partial(_check_points, plan, shared_args, state, awaits_check)
            state = lax.cond(is_set_in_any_lane(awaits_check), check, lambda: state)
            history = record_step(index - 1, history, state.totals)
        return _Loop(index, history, state, awaits_check)

    shape = plan.chunk_steps, seed_count
    history = jnp.zeros(shape, initial_state.totals.loss.dtype), jnp.zeros(shape, np.uint32)
    initial_loop = _Loop(
        np.int32(0),
        history,
        initial_state,
        plan.check_loss and jnp.zeros_like(initial_state.lanes.alive),
    )
    final_loop = lax.while_loop(has_next_step, run_outer_iteration, initial_loop)
    return final_loop.state, final_loop.history


def _gather_lanes(plan: TrainingPlan, array: jax.Array) -> jax.Array:
    return array if plan.team_size == 1 else threads.gather_team(array, plan.team_size)


def _group_by_seed(plan: TrainingPlan, array: jax.Array, totals: Totals) -> jax.Array:
    """Reshape `array` from [..., lanes] to [..., seeds, learning rates]."""
    return _gather_lanes(plan, array).reshape(*array.shape[:-1], totals.steps.shape[-1], -1)


def _get_lane_rates(shared_args: SharedArguments, lanes: Lanes) -> jax.Array:
    """Return each lane's learning rate. This avoids `jnp.tile`, which a kernel does not support."""
    seed_count = len(lanes.alive) // len(shared_args.rates)
    return jnp.broadcast_to(shared_args.rates, (seed_count, len(shared_args.rates))).ravel()


def _needs_start(plan: TrainingPlan, state: TrainingState, limits: StoppingRules) -> jax.Array:
    """Return which lanes begin a new descent in the next step."""
    may_start = _is_running(plan, state, limits) & (limits.restarts | (state.totals.steps == 0))
    is_active = state.lanes.alive
    return ~is_active & may_start.repeat(is_active.shape[-1] // may_start.shape[-1], -1)


def _take_step(
    plan: TrainingPlan, shared_args: SharedArguments, keys: jax.Array, state: TrainingState
) -> tuple[TrainingState, jax.Array | None]:
    """Update the active lanes and evaluate all lanes, after `_start_descents` has set new starts.

    Also returns the lanes that `_check_points` must score before the next step.
    """
    (lanes, totals), limits, rate_count = state, shared_args.limits, len(shared_args.rates)
    is_running, is_new = _is_running(plan, state, limits), _needs_start(plan, state, limits)
    lanes = lanes._replace(alive=lanes.alive & is_running.repeat(rate_count))
    lanes, is_evaluated, trial_counts = _update_lanes(plan, shared_args, lanes)
    lanes = lanes._replace(alive=lanes.alive | is_new)
    needs_evaluation = lanes.alive & ~is_evaluated

    def evaluate_lanes() -> Any:
        return _evaluate_points(plan, shared_args, lanes.points, keys, totals.steps, lanes.states)

    if plan.optimizer.has_line_search:
        evaluation = lax.cond(
            needs_evaluation.any(), evaluate_lanes, lambda: (lanes.losses, lanes.gradients, ())
        )
    else:
        evaluation = evaluate_lanes()
    losses, gradients, states = evaluation
    lanes = lanes._replace(losses=ga.finite_or_inf(losses), gradients=gradients, states=states)
    cost = (
        _group_by_seed(plan, trial_counts + needs_evaluation, totals).sum(-1)
        * shared_args.gradient_cost
    )
    total_evaluations = (
        totals.evaluations
        + cost
        + plan.candidate_count * _group_by_seed(plan, is_new, totals).any(-1)
    )
    is_due, is_last = is_running, jnp.zeros_like(is_running)
    if plan.check_loss:
        check_counts = _group_by_seed(plan, lanes.alive, totals).sum(-1)
        is_last = (
            total_evaluations
            + 2 * check_counts
            + rate_count * plan.team_size * shared_args.gradient_cost
            > limits.evaluations
        )
        is_due &= (totals.steps % limits.check_interval == 0) | (totals.steps + 1 == limits.steps)
        is_due |= is_running & is_last
        total_evaluations += check_counts * is_due
    # A line search's cost is known only afterwards. A step that exceeds the budget is discarded.
    is_within_budget = is_running & (total_evaluations <= limits.evaluations)
    totals = totals._replace(
        steps=totals.steps + is_running,
        evaluations=jnp.where(is_within_budget, total_evaluations, totals.evaluations),
        is_spent=totals.is_spent | (is_running & (is_last | ~is_within_budget)),
    )
    stall_counts = lanes.stalled + is_running.repeat(rate_count)
    lanes = lanes._replace(
        alive=lanes.alive & is_within_budget.repeat(rate_count), stalled=stall_counts
    )
    is_scored = lanes.alive & is_due.repeat(rate_count)
    state = _check_gradients(plan, TrainingState(lanes, totals))
    if plan.check_loss:
        return state, is_scored
    state = _record_scores(plan, shared_args, state, lanes.losses, lanes.losses, is_scored)
    return state, None


def _evaluate_points(
    plan: TrainingPlan,
    shared_args: SharedArguments,
    points: jax.Array,
    keys: Any,
    step_counts: Any,
    states: Any,
) -> tuple[jax.Array, jax.Array, Any]:
    """Return the losses at `points`, their projected gradients, and the new model states."""
    axes, values = shared_args.axes, _to_values(plan, shared_args, points)
    arguments = shared_args.data, shared_args.windows, keys, step_counts, states
    losses, gradients, states = plan.loss.compute_loss_and_gradient(values, *arguments)
    if not plan.is_bounded:
        return losses, gradients * axes.unit, states
    lower_bound, upper_bound = axes.bounds
    is_constrained = jnp.where(
        gradients > 0, points <= lower_bound, points >= upper_bound
    ) & ~jnp.isnan(gradients)
    is_constrained |= axes.is_integer | (points < lower_bound) | (points > upper_bound)
    return losses, jnp.where(is_constrained, 0, gradients * axes.compute_jacobian(values)), states


def _to_values(plan: TrainingPlan, shared_args: SharedArguments, points: jax.Array) -> jax.Array:
    return shared_args.axes.to_values(points) if plan.is_bounded else points * shared_args.axes.unit


def _check_points(
    plan: TrainingPlan, shared_args: SharedArguments, state: TrainingState, is_scored: jax.Array
) -> TrainingState:
    """Score the lanes on all training rows, and on the validation rows if any, in one pass."""
    (data, windows, weights), values = (
        shared_args.check_data,
        _to_values(plan, shared_args, state.lanes.points),
    )
    compute_full_loss = plan.check_loss.compute_full_loss  # type: ignore[union-attr]
    losses = jax.vmap(
        lambda row_weights: compute_full_loss(values, data._replace(weights=row_weights), windows)
    )(weights)
    losses = ga.finite_or_inf(losses)
    scores = jnp.where(losses[0] < jnp.inf, losses[-1], jnp.inf)
    return _record_scores(plan, shared_args, state, losses[0], scores, is_scored)


def _start_descents(
    plan: TrainingPlan,
    shared_args: SharedArguments,
    keys: jax.Array,
    state: TrainingState,
    needs_start: jax.Array,
) -> Lanes:
    """Restart the lanes in `needs_start` at a new point, which the lanes of a seed share."""
    (lanes, totals), rate_count = state, len(shared_args.rates)
    seed_arguments = keys, totals.steps, lanes.points[:, ::rate_count]
    starts = _choose_starts(
        plan, shared_args, _group_by_seed(plan, needs_start, totals).any(-1), seed_arguments
    )
    points = starts.repeat(rate_count, -1)
    restarted_lanes = lanes._replace(
        points=points,
        optimizer=plan.optimizer.init(_get_lane_rates(shared_args, lanes), points),
        states=tuple(jnp.nan if s.dtype.kind in "fc" else s for s in lanes.states),
        anchor=jnp.inf,
        stalled=0,
    )
    return jax.tree.map(partial(jnp.where, needs_start), restarted_lanes, lanes)


def _draw_points(
    plan: TrainingPlan, shared_args: SharedArguments, key: jax.Array, step: jax.Array
) -> jax.Array:
    """Return one seed's candidate starts, as float[size, draws]."""
    population = ga.random_pool(ga.split(key, 1, step)[0], plan.genome, plan.candidate_count)
    values = shared_args.grid.to_values(ga.decode(population, plan.genome, jnp.float64))
    return shared_args.axes.to_points(values.astype(shared_args.rates.dtype))


def _insert_start_values(points: jax.Array, step: jax.Array, start_values: jax.Array) -> jax.Array:
    """At step 0, override `points` with the entries of `start_values` that are not NaN."""
    return jnp.where(
        ((step == 0) & ~jnp.isnan(start_values))[:, None], start_values[:, None], points
    )


def _choose_starts(
    plan: TrainingPlan, shared_args: SharedArguments, needs_start: jax.Array, seeds: Any
) -> jax.Array:
    """Return the best of each seed's draws, float[size, seeds], where `needs_start` holds.

    `seeds` has the keys, the steps and the given points, with a last axis of seeds.
    """
    if isinstance(plan.loss, KernelLoss):
        return _choose_starts_in_threads(plan, plan.loss, shared_args, needs_start, seeds)

    def choose_start(key: jax.Array, step: jax.Array, start_values: jax.Array) -> jax.Array:
        points = _insert_start_values(
            _draw_points(plan, shared_args, key, step), step, start_values
        )
        if plan.candidate_count == 1:
            return points[:, 0]
        losses = plan.loss.compute_full_loss(
            shared_args.axes.to_values(points), shared_args.data, shared_args.windows
        )
        return points[:, jnp.argmin(ga.finite_or_inf(losses))]

    seeds = tuple(x.T for x in seeds)
    if plan.vectorizes_sampling:
        return jax.vmap(choose_start)(*seeds).T
    choose_if_needed = lambda x: lax.cond(x[0], choose_start, lambda *seed: seed[2], *x[1])  # noqa: E731
    return lax.map(choose_if_needed, (needs_start, seeds)).T


def _choose_starts_in_threads(
    plan: TrainingPlan,
    loss: KernelLoss,
    shared_args: SharedArguments,
    needs_start: jax.Array,
    seeds: Any,
) -> jax.Array:
    """Choose starts in a kernel. Each task computes one candidate, if its seed needs a start."""

    def get_point(task: Any, shared_args: SharedArguments) -> jax.Array:
        (key, step, start_values), candidate_index = jax.tree.map(lambda x: x[..., 0], task)
        points = _draw_points(plan, shared_args, key, step)  # Only what is read gets computed.
        point = lax.map(
            lambda row: row[candidate_index][None], points
        )  # A loop keeps the kernel short.
        return _insert_start_values(point, step, start_values)

    def score_point(task: Any, shared_args: SharedArguments) -> jax.Array:
        def compute_loss() -> jax.Array:
            values = shared_args.axes.to_values(get_point(task[1:], shared_args))
            return loss._replace(is_inline=True).compute_full_loss(
                values, shared_args.data, shared_args.windows
            )

        return lax.cond(task[0][0], compute_loss, lambda: jnp.zeros(1, shared_args.rates.dtype))

    best_indices = jnp.zeros(len(needs_start), np.int32)
    if plan.candidate_count > 1:
        repeated_arguments = jax.tree.map(
            lambda x: x.repeat(plan.candidate_count, -1), (needs_start, seeds)
        )
        candidate_indices = lax.broadcasted_iota(
            np.int32, (len(best_indices), plan.candidate_count), 1
        ).ravel()
        losses = loss.map_tasks(score_point, (*repeated_arguments, candidate_indices), shared_args)
        best_indices = lax.argmin(
            ga.finite_or_inf(losses).reshape(-1, plan.candidate_count), 1, np.int32
        )
    return loss.map_tasks(get_point, (seeds, best_indices), shared_args)


def _update_lanes(
    plan: TrainingPlan, shared_args: SharedArguments, lanes: Lanes
) -> tuple[Lanes, jax.Array, jax.Array]:
    """Return the updated lanes, those that a line search evaluated, and its trial counts."""

    @jax.custom_jvp
    def compute_loss(point: jax.Array) -> jax.Array:
        values = _to_values(plan, shared_args, point[:, None])
        return plan.loss.compute_full_loss(values, shared_args.data, shared_args.windows)[0]

    @compute_loss.defjvp
    def compute_loss_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
        losses, gradients, _ = _evaluate_points(
            plan, shared_args, primals[0][:, None], None, None, ()
        )
        return losses[0], jnp.sum(gradients[:, 0] * tangents[0])

    def apply_update() -> tuple[Lanes, jax.Array, jax.Array]:
        learning_rates = _get_lane_rates(shared_args, lanes)
        updates, state, trial_counts, evaluation = plan.optimizer.update(
            compute_loss, learning_rates, *lanes[:4]
        )
        points = unclipped_points = lanes.points + updates
        if plan.is_bounded:
            points = jnp.clip(unclipped_points, *shared_args.axes.bounds)
            points = jnp.where(shared_args.axes.is_integer, lanes.points, points)
        points, state = jax.tree.map(
            partial(jnp.where, lanes.alive), (points, state), (lanes.points, lanes.optimizer)
        )
        updated_lanes = lanes._replace(points=points, optimizer=state)
        if evaluation is None:
            return updated_lanes, none_evaluated, zero_trials + trial_counts * lanes.alive
        is_evaluated = lanes.alive & (points == unclipped_points).all(axis=0)
        updated_lanes = updated_lanes._replace(losses=evaluation[0], gradients=evaluation[1])
        return updated_lanes, is_evaluated, zero_trials + trial_counts * lanes.alive

    none_evaluated, zero_trials = jnp.zeros_like(lanes.alive), jnp.zeros_like(lanes.stalled)
    if not plan.optimizer.has_line_search:
        return apply_update()
    return lax.cond(lanes.alive.any(), apply_update, lambda: (lanes, none_evaluated, zero_trials))


def _check_gradients(plan: TrainingPlan, state: TrainingState) -> TrainingState:
    """Count the kinds of gradient, and end the descents that cannot continue."""
    lanes, totals = state
    is_valid = lanes.alive & (lanes.losses < jnp.inf)
    norm = jnp.sum(jnp.abs(lanes.gradients), axis=0)
    is_defined, is_nonzero = jnp.isfinite(norm), norm != 0

    def add_count(running_count: jax.Array, is_counted: jax.Array) -> jax.Array:
        return running_count + _group_by_seed(plan, is_valid & is_counted, totals).sum(-1)

    totals = totals._replace(
        usable=add_count(totals.usable, is_defined & is_nonzero),
        flat=add_count(totals.flat, ~is_nonzero),
        undefined=add_count(totals.undefined, ~is_defined),
    )
    # One batch may have a zero gradient where the full loss does not.
    is_active = is_valid & is_defined & (is_nonzero | (plan.loss.batches is not None))
    return TrainingState(lanes._replace(alive=is_active), totals)


def _record_scores(
    plan: TrainingPlan,
    shared_args: SharedArguments,
    state: TrainingState,
    losses: Any,
    scores: Any,
    is_scored: Any,
) -> TrainingState:
    """Update each seed's best point, and end the scored descents that have stalled."""
    (lanes, totals), scores = state, jnp.where(is_scored, scores, jnp.inf)
    seed_scores = _group_by_seed(plan, scores, totals)
    is_best = seed_scores.argmin(-1)[:, None] == np.arange(seed_scores.shape[1])
    has_improved = seed_scores.min(-1) < totals.score

    def select_best(new_values: jax.Array, old_values: jax.Array) -> jax.Array:
        return jnp.where(
            has_improved,
            jnp.where(is_best, _group_by_seed(plan, new_values, totals), 0).sum(-1),
            old_values,
        )

    totals = totals._replace(
        values=select_best(_to_values(plan, shared_args, lanes.points), totals.values),
        loss=select_best(losses, totals.loss),
        score=select_best(scores, totals.score),
        rate=select_best(_get_lane_rates(shared_args, lanes), totals.rate),
    )
    loss_scale = jnp.where(
        shared_args.limits.loss_scale > 0, shared_args.limits.loss_scale, jnp.abs(scores)
    )
    has_progressed = (
        scores + _MIN_RELATIVE_REDUCTION * loss_scale.astype(scores.dtype) < lanes.anchor
    )
    stall_counts = jnp.where(has_progressed, 0, lanes.stalled)
    is_active = lanes.alive & (~is_scored | (stall_counts < shared_args.limits.max_stall_steps))
    reference_scores = jnp.where(has_progressed, scores, lanes.anchor)
    return TrainingState(
        lanes._replace(alive=is_active, anchor=reference_scores, stalled=stall_counts), totals
    )
