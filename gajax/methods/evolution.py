"""The GA's compiled programs: one seed per call on a CPU core, or a block on an accelerator."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gajax import backend, ga
from gajax.backend import threads
from gajax.backend.hoisting import scan_with_hoisting
from gajax.backend.placement import ACCELERATOR, get_host_devices
from gajax.ga import pruning
from gajax.methods import device_selection, genetic_kernel, genetic_kernel_shape
from gajax.models.python import PythonSystem
from gajax.objective import FitProblem, Problem
from gajax.parameters import Grid
from gajax.search import Placement, RunState

_MAX_CHUNK_GENERATIONS = 1024  # The limit for one call on a CPU core, or one kernel.
_MIN_PRUNING_SAMPLES = 8000  # From this many samples, pruning saves more than it costs.
_PRUNED_POPULATIONS = range(64, 1025)  # Pruning compares all pairs of chromosomes.
_LARGE_POPULATION = 2**12  # A smaller population's workspace is negligible.
# A block's random numbers are drawn this many generations ahead, and take at most this many words.
_MAX_STRIDE, _MAX_PREFETCH_WORDS = 16, 2**27
_MAX_BATCH_SIZE, _MAX_KERNEL_BATCH_SIZE = 2**18, 2**20
_WARMUP_STEP_COUNTS = (1, 2, 4, 8)


class GAConfig(NamedTuple):
    """The configuration of a GA for one problem, before a device is selected."""

    problem: Problem
    plan: ga.Plan
    grid: Grid  # In the search's precision.
    rates: ga.Rates
    is_exact: bool
    seconds: float | None

    def create_arguments(
        self, choices: backend.BackendConfig, **settings: Any
    ) -> tuple[_StaticArguments, _SharedArguments]:
        """Return a program's static and traced arguments for the backend settings `choices`."""
        objective, data = self.problem.prepare_search_objective(self.grid.step.dtype.type, choices)
        if self.is_exact:
            objective = replace(objective, is_exact=True)
        is_batched = choices.block > 1
        plan = replace(self.plan, rank_by_sorting=choices.rank_by_sorting, branch_free=is_batched)
        return _StaticArguments(objective, plan, **settings), _SharedArguments(
            data, self.grid, self.rates
        )


class GenerationInfo(NamedTuple):
    """The results that the host reads after a call. Each field has a first axis of seeds."""

    gene_integers: Any  # The best chromosome, decoded.
    generation: Any
    stop: Any  # A `ga.Stop`.
    best_losses: Any  # The best loss so far, at each generation of the call.
    is_extinct: Any  # Whether each of those generations was an extinction.


class _StaticArguments(NamedTuple):
    objective: Any
    plan: ga.Plan
    is_pruned: bool = False
    is_kernel: bool = False
    # Set if the kernel holds whole generations, and not only the losses.
    kernel_shape: genetic_kernel.KernelShape | None = None
    stride: int = 1


class _SharedArguments(NamedTuple):
    data: Any
    grid: Grid
    rates: ga.Rates


def create_engine(
    config: GAConfig, seed_count: int, step_count: float
) -> tuple[SingleSeedEngine | BlockEngine, Placement]:
    """Return the engine for `seed_count` seeds of `step_count` generations, and its placement."""
    problem = config.problem
    devices = device_selection.select_devices(
        problem, seed_count, _estimate_workload(config, step_count)
    )
    if devices[0].platform == "tpu" and config.is_exact:
        if problem.device is not None:
            raise ValueError("precision='exact' requires IEEE float64, which a TPU only emulates.")
        devices = backend.get_devices("cpu")
    engine: SingleSeedEngine | BlockEngine
    if not device_selection.uses_blocks(problem, devices):
        engine = SingleSeedEngine(config, devices)
    else:
        engine = BlockEngine(config, devices, seed_count)
        if engine.static.is_kernel and not device_selection.verify_kernel(
            engine.find_kernel_mismatch, engine.static, engine.placement, engine.shared
        ):
            engine = BlockEngine(config, devices, seed_count, has_failed_check=True)
    if config.plan.population < _LARGE_POPULATION:
        return engine, engine.placement
    with jax.default_device(devices[0]):
        return engine, engine.placement._replace(workspace=engine.measure_workspace())


def _choose_kernel_shape(config: GAConfig, seed_count: int) -> genetic_kernel.KernelShape | None:
    """Return how a group of threads runs a seed, or None if only the losses should be a kernel."""
    problem, plan = config.problem, config.plan
    if not genetic_kernel.supports_plan(plan, config.grid.step.dtype):
        return None
    # Lanes that share a thread must not differ in their control flow.
    has_uniform_rows = isinstance(problem, FitProblem) and not (
        problem.system.is_continuous or isinstance(problem.system, PythonSystem)
    )
    is_recursive = isinstance(problem, FitProblem) and problem.system.is_dynamic
    counts = (
        seed_count,
        device_selection.count_samples(problem),
        device_selection.count_operations(problem),
    )
    return genetic_kernel_shape.choose_shape(
        plan, config.grid.step.dtype, *counts, has_uniform_rows, is_recursive
    )


def _estimate_workload(config: GAConfig, step_count: float) -> device_selection.Workload:
    plan, dtype = config.plan, config.grid.step.dtype
    roulette_launches = (
        2 * plan.population if plan.selection == "roulette" else 0
    )  # It is summed in order.
    has_kernel = lambda device: not _find_kernel_obstacle(config, device)  # noqa: E731
    launch_count = 2 if genetic_kernel.supports_plan(plan, dtype) else 17 + roulette_launches
    return device_selection.Workload(
        plan.population, step_count, config.seconds, launch_count, has_kernel, dtype=dtype
    )


def _find_kernel_obstacle(config: GAConfig, device: Any | None) -> str | None:
    static, shared_args = config.create_arguments(ACCELERATOR._replace(unroll=1))
    return device_selection.find_loss_kernel_obstacle(
        static.objective, shared_args.grid.step, shared_args.data, device
    )


class SingleSeedEngine:
    """Runs each seed's generations in a separate call on a CPU core."""

    def __init__(self, config: GAConfig, devices: list[Any]) -> None:
        problem, plan = config.problem, config.plan
        is_pruned = (
            isinstance(problem, FitProblem)
            # No term of the loss may be negative.
            and all(likelihood.is_residual for likelihood in problem.objective.likelihoods)
            and not problem.objective.priors
            and device_selection.count_samples(problem) >= _MIN_PRUNING_SAMPLES
            and plan.selection == "rank"
            and plan.population in _PRUNED_POPULATIONS
        )
        choices = backend.get_backend_config(devices[0])
        self.static, self.shared = config.create_arguments(choices, is_pruned=is_pruned)
        self.placement = device_selection.place_single_seeds(problem, devices)

    def advance(
        self, states: Sequence[RunState], steps: int
    ) -> tuple[list[ga.State], GenerationInfo]:
        """Advance the seed by up to `steps` generations. Return its new state and info."""
        (run,), generation_count = states, np.int32(min(steps, _MAX_CHUNK_GENERATIONS))
        state, generation_info = backend.call_program(
            _evolve_seed, self.static, self.shared, generation_count, run.key, run.memory
        )
        return [state], GenerationInfo(*(array[None] for array in generation_info))

    def measure_workspace(self) -> int:
        """Return the number of bytes that a call allocates."""
        initial_state = ga.init(self.static.plan, self.shared.grid.step.dtype)
        arguments = self.shared, np.int32(1), np.zeros(2, np.uint32), initial_state
        return backend.get_workspace_bytes(_evolve_seed, self.static, *arguments)


class BlockEngine:
    """Runs a block of seeds in lockstep, in calls that the host dispatches asynchronously."""

    def __init__(
        self, config: GAConfig, devices: list[Any], seeds: int, has_failed_check: bool = False
    ) -> None:
        self.breeding, problem, plan = config, config.problem, config.plan
        kernel_device = device_selection.get_kernel_device(problem, devices)
        obstacle = _find_kernel_obstacle(config, kernel_device)
        is_kernel = not (obstacle or has_failed_check)
        choices = backend.get_backend_config(kernel_device) if kernel_device else ACCELERATOR
        block = device_selection.choose_block_size(
            seeds, devices, _MAX_KERNEL_BATCH_SIZE // plan.population
        )
        shape = _choose_kernel_shape(config, block) if is_kernel else None
        max_stride, path = _MAX_CHUNK_GENERATIONS, device_selection.GPU_KERNEL
        if shape is None:
            words_per_generation = 4 * plan.population * len(plan.genome.bits)
            max_block = min(
                _MAX_BATCH_SIZE // plan.population,
                _MAX_PREFETCH_WORDS // _MAX_STRIDE // words_per_generation,
            )
            block = device_selection.choose_block_size(
                seeds, devices, min(choices.block, max_block)
            )
            max_stride = int(
                np.clip(_MAX_PREFETCH_WORDS // (block * words_per_generation), 1, _MAX_STRIDE)
            )
            path = (
                f"{device_selection.SCAN}, as {obstacle}"
                if obstacle
                else device_selection.LOSS_KERNEL
            )
            path = device_selection.FAILED_CHECK if has_failed_check else path
        seconds = device_selection.estimate_step_seconds(
            problem, _estimate_workload(config, 1), block, is_kernel
        )
        stride = device_selection.choose_stride(seconds, max_stride)
        self.placement = device_selection.place_blocks(problem, devices, block, path, stride)
        self.static, self.shared = config.create_arguments(
            choices._replace(unroll=1) if is_kernel else choices,
            is_kernel=is_kernel,
            kernel_shape=shape,
            stride=_MAX_CHUNK_GENERATIONS if shape else self.placement.stride,
        )

    def advance(self, states: Sequence[RunState], steps: int) -> tuple[list[Any], GenerationInfo]:
        """Advance by `steps` generations. Return the new states, on the device, and their info."""
        block, indices = backend.stack_seeds([run.memory for run in states], self.placement.block)
        keys, final_steps = (
            np.zeros((len(block.best), 2), np.uint32),
            np.zeros(len(block.best), np.int32),
        )
        keys[indices] = [run.key for run in states]
        final_steps[indices] = [run.steps + steps for run in states]
        shared_args, call_histories = backend.to_device(self.shared), []
        with backend.pin_jax_config():
            device_arguments = jax.device_put((keys, final_steps), backend.get_devices()[0])
            for _ in range(0, steps, self.static.stride):
                block, generation_info = backend.launch_program(
                    _evolve_block, self.static, shared_args, *device_arguments, block
                )
                call_histories.append(generation_info[3:])
        final_info, call_histories = backend.fetch_rows(
            (generation_info[:3], call_histories), indices
        )
        history = (
            call_histories[0]
            if len(call_histories) == 1
            else map(np.hstack, zip(*call_histories, strict=True))
        )
        return backend.unstack_seeds(block, indices), GenerationInfo(*final_info, *history)

    def find_kernel_mismatch(self) -> str | None:
        """Return how one generation in the kernel differs from the CPU result, or None."""
        host = get_host_devices()[0]
        host_static, shared_args = self.breeding.create_arguments(backend.get_backend_config(host))
        key, generation_count = np.ones(2, np.uint32), np.int32(1)
        run = RunState(
            key, np.zeros(0), memory=ga.init(host_static.plan, shared_args.grid.step.dtype)
        )
        with jax.default_device(host):
            backend.compile_ahead(
                _evolve_seed, host_static, shared_args, generation_count, key, run.memory
            )
        # Most initial losses may overflow, which would make the comparison uninformative.
        for step_count in _WARMUP_STEP_COUNTS:
            (previous_state,) = backend.to_host(self.advance([run], step_count)[0])
            run = run._replace(memory=previous_state, steps=int(previous_state.generation))
            if np.isfinite(previous_state.errors).mean() > 0.25:
                break
        (actual,) = backend.to_host(self.advance([run], 1)[0])
        with jax.default_device(host):
            expected = backend.call_program(
                _evolve_seed, host_static, shared_args, generation_count, key, previous_state
            )[0]
        is_same = (actual.pool == expected.pool).all(axis=0)
        if self.static.kernel_shape and not is_same.all():  # A user's operator may round otherwise.
            return "its population differs from the CPU's"
        is_close = threads.are_mostly_close(actual.errors[is_same], expected.errors[is_same])
        return None if is_close else "its losses differ from the CPU's"

    def lower_program(self) -> jax.stages.Lowered:
        """Lower the program of one call for the placement's device."""
        device = self.placement.devices[0]
        return backend.lower_for_device(
            _evolve_block, self.static, device, *self._create_example_arguments()
        )

    def measure_workspace(self) -> int:
        """Return the number of bytes that a call allocates."""
        return backend.get_workspace_bytes(
            _evolve_block, self.static, *self._create_example_arguments()
        )

    def _create_example_arguments(self) -> tuple[Any, ...]:
        initial_state = ga.init(self.static.plan, self.shared.grid.step.dtype)
        per_seed_arguments = np.zeros(2, np.uint32), np.int32(0), initial_state
        block_size = self.placement.block
        return self.shared, *jax.tree.map(
            lambda x: np.broadcast_to(x, (block_size, *x.shape)), per_seed_arguments
        )


def _compute_losses(static: _StaticArguments, values: jax.Array, data: Any) -> jax.Array:
    if static.is_kernel:
        return threads.map_threads(static.objective.compute_losses, values, data)
    return static.objective.compute_losses(values, data)


def _run_generation(
    static: _StaticArguments, shared_args: _SharedArguments, key: jax.Array, state: ga.State
) -> ga.State:
    def evaluate_population(
        population: jax.Array, static: _StaticArguments = static, data: Any = shared_args.data
    ) -> jax.Array:
        values = shared_args.grid.to_values(
            ga.decode(population, static.plan.genome, state.errors.dtype)
        )
        return _compute_losses(static, values, data)

    if not static.is_pruned:
        return ga.step(key, state, evaluate_population, static.plan, shared_args.rates)
    first_rows, row_counts, _ = shared_args.data.row_ranges.T
    screening_spans = jnp.stack([first_rows, *[row_counts // pruning.SCREENING_RATIO] * 2], axis=1)
    compute_screening_losses = partial(
        evaluate_population,
        static=static._replace(objective=replace(static.objective, length=None)),
        data=shared_args.data._replace(row_ranges=screening_spans),
    )
    compute_pruned_losses = partial(
        pruning.compute_pruned_errors,
        evaluate_population,
        compute_screening_losses,
        static.plan,
        state,
    )
    return ga.step(key, state, compute_pruned_losses, static.plan, shared_args.rates)


def _is_running(state: ga.State, rates: ga.Rates) -> jax.Array:
    return ga.stop_reason(state, rates) == ga.Stop.RUNNING


def _create_generation_info(
    static: _StaticArguments, rates: ga.Rates, state: ga.State, *history: jax.Array
) -> GenerationInfo:
    gene_integers = ga.decode(state.best[:, None], static.plan.genome, state.errors.dtype)[:, 0]
    return GenerationInfo(gene_integers, state.generation, ga.stop_reason(state, rates), *history)


def _evolve_seed(
    static: _StaticArguments,
    shared_args: _SharedArguments,
    generation_count: jax.Array,
    key: jax.Array,
    state: ga.State,
) -> tuple[ga.State, GenerationInfo]:
    """Run one seed for up to `generation_count` generations."""

    def has_next_generation(carry: Any) -> jax.Array:
        step_index, state, _ = carry
        return (step_index < generation_count) & _is_running(state, shared_args.rates)

    def run_generation(carry: Any) -> Any:
        step_index, state, history = carry
        state = _run_generation(static, shared_args, key, state)
        history_entry = state.best_error, state.went_extinct
        history = jax.tree.map(
            lambda a, b: lax.dynamic_update_index_in_dim(a, b, step_index, 0),
            history,
            history_entry,
        )
        return step_index + 1, state, history

    history = (
        jnp.zeros(_MAX_CHUNK_GENERATIONS, state.errors.dtype),
        jnp.zeros(_MAX_CHUNK_GENERATIONS, bool),
    )
    _, state, history = lax.while_loop(
        has_next_generation, run_generation, (np.int32(0), state, history)
    )
    return state, _create_generation_info(static, shared_args.rates, state, *history)


def _evolve_block(
    static: _StaticArguments,
    shared_args: _SharedArguments,
    keys: jax.Array,
    final_steps: jax.Array,
    block: ga.State,
) -> tuple[ga.State, GenerationInfo]:
    """Run each seed for `stride` generations, but not past its entry in `final_steps`.

    The loop has a fixed length, because a termination test would synchronize with the host.
    """
    create_info = jax.vmap(partial(_create_generation_info, static, shared_args.rates))
    if static.kernel_shape:
        settings = static.objective.compute_losses, static.plan, static.kernel_shape, static.stride
        counts = final_steps - block.generation
        next_states, *history = genetic_kernel.evolve_block(
            *settings, shared_args, keys, counts, block
        )
        return next_states, create_info(next_states, *history)

    def run_generation(key: Any, final_steps: Any, generation_index: Any, state: ga.State) -> Any:
        # `generation_index` equals `state.generation` for a running seed. It is known in advance,
        # so the random draws can be hoisted out of the loop.
        next_state = _run_generation(
            static, shared_args, key, state._replace(generation=generation_index)
        )
        is_running = (generation_index < final_steps) & _is_running(state, shared_args.rates)
        state = jax.tree.map(partial(jnp.where, is_running), next_state, state)
        return state, jnp.stack([state.best_error, state.went_extinct])

    def step_block(states: ga.State, n: jax.Array) -> Any:
        return jax.vmap(run_generation)(keys, final_steps, block.generation + n, states)

    next_states, history = scan_with_hoisting(
        step_block, block, jnp.arange(static.stride, dtype=jnp.int32)
    )
    best_losses, extinction_flags = history.T
    return next_states, create_info(next_states, best_losses, extinction_flags > 0)
