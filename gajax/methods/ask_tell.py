"""A `Method` that wraps an evosax algorithm, or any algorithm with that interface."""

import inspect
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import lru_cache, partial
from itertools import cycle
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import NDArray

from gajax import backend, ga
from gajax.backend import threads
from gajax.backend.placement import ACCELERATOR, get_host_devices
from gajax.methods import device_selection
from gajax.methods.protocol import Method
from gajax.methods.starts import StartSampler
from gajax.methods.state_serialization import from_leaves, to_leaves
from gajax.objective import Problem
from gajax.parameters import Grid
from gajax.parameters.axes import Axes
from gajax.records import History, trim_steps
from gajax.search import Budget, CancelCallback, Placement, RunState, Search
from gajax.solvers.evolution_strategy import reflect_into_bounds
from gajax.validation import check_count, check_number

DEFAULT_GENERATIONS = 1000
_MAX_CHUNK_GENERATIONS = 1024  # The limit for one call.
# The seeds in a call, if samples * parameters * population is at most the second value.
_CPU_BLOCK_SIZE, _MAX_BLOCKED_WORK = 8, 100_000
_LAPACK_PATTERN = re.compile(r"= (cholesky|eigh?|geqrf|lu|qr|svd|triangular_solve)\b")
_NEVER = 2**31 - 1
_CHECKED_CANDIDATES = 64
_MIN_RELATIVE_REDUCTION = 1e-6  # A smaller relative loss reduction is no improvement.


@dataclass(frozen=True, repr=False)
class AskTell(Method):
    """An algorithm with evosax's `init`, `ask`, `tell` and `default_params`, in float64.

    Each value is scaled in units of a quarter of its range, or of its typical range. A candidate
    beyond a bound is evaluated at its reflection.

    Attributes:
        algorithm: Its class, such as `evosax.algorithms.CMA_ES`, or a function that creates it from
            `population_size` and `solution`, such as a `functools.partial` with more arguments.
        population: The number of candidates in a generation.
        params: Overrides of its `default_params`, such as `{"std_init": 0.1}`.
        generations: The maximum for a run. It is 1000 if there is no other budget.
        evaluations: A budget for each seed.
        seconds: A budget for all seeds together, which starts once the search is compiled.
        target: A seed ends once its loss is below this.
        restart_after: Restart from a new point after this many generations without improvement.
        start: As for `Gradient`. It sets the initial mean, or one member of the initial population.
    """

    algorithm: Callable[..., Any]
    population: int = 32
    _: KW_ONLY
    params: Mapping[str, Any] | None = None
    generations: int | None = None
    evaluations: int | None = None
    seconds: float | None = None
    target: float | None = None
    restart_after: int | None = None
    start: Any = None

    step_limit = "generations"
    takes_a_guess = True

    def __post_init__(self) -> None:
        if not callable(self.algorithm):
            raise ValueError(
                "algorithm must be a class, such as evosax.algorithms.CMA_ES, and not "
                f'{self.algorithm!r}. For evosax: pip install ".[evosax]" in a clone of gajax.'
            )
        check_count("population", self.population, 1, 1_000_000)
        check_count("generations", self.generations, 1, 2**31 - 2, optional=True)
        check_count("evaluations", self.evaluations, 1, optional=True)
        check_count("restart_after", self.restart_after, 1, 2**31 - 2, optional=True)
        check_number("seconds", self.seconds, 1e-3, 1e9, optional=True)
        check_number("target", self.target, -math.inf, math.inf, optional=True)

    def __repr__(self) -> str:
        name = getattr(getattr(self.algorithm, "func", self.algorithm), "__name__", "function")
        return super().__str__().replace(f"algorithm={self.algorithm!r}", name)

    __str__ = __repr__

    def prepare(self, problem: Problem, budget: Budget) -> Search:
        return _ExternalAlgorithmSearch(self, problem, budget)


class _Algorithm:
    """An algorithm instance for one problem size. It compares by identity and holds no data."""

    def __init__(self, factory: Callable[..., Any], population: int, parameter_count: int) -> None:
        with backend.pin_jax_config():
            try:
                self.instance = factory(
                    population_size=population, solution=jnp.zeros(parameter_count)
                )
                # A Stein variational algorithm's `population_size` is that of each subpopulation.
                self.mean_count = getattr(self.instance, "num_populations", None)
                if self.mean_count:
                    if population % self.mean_count:
                        raise TypeError(
                            f"population={population} is not a multiple of "
                            f"num_populations={self.mean_count}."
                        )
                    subpopulation = population // self.mean_count
                    self.instance = factory(
                        population_size=subpopulation, solution=jnp.zeros(parameter_count)
                    )
                self.params, init = self.instance.default_params, self.instance.init
            except (AssertionError, AttributeError, TypeError) as error:
                raise ValueError(
                    f"The algorithm could not be constructed with population={population}: {error} "
                    "It must implement evosax's interface. Pass any other arguments with "
                    "functools.partial."
                ) from error
            self.has_population = "population" in inspect.signature(init).parameters
            self.shape, key = (population, parameter_count), jax.random.key(0)

            def run_first_generation(candidates: jax.Array, losses: jax.Array) -> Any:
                state = self.init(key, candidates, losses, self.params)
                proposals, state = self.instance.ask(key, state, self.params)
                return to_leaves(self.instance.tell(key, proposals, losses, state, self.params)[0])

            jaxpr = jax.make_jaxpr(run_first_generation)(np.zeros(self.shape), np.zeros(population))
        shapes, self.uses_lapack = jaxpr.out_avals, bool(_LAPACK_PATTERN.search(str(jaxpr)))
        self.leaves = tuple(np.zeros(leaf.shape, leaf.dtype) for leaf in shapes)

    def init(self, key: jax.Array, candidates: jax.Array, losses: jax.Array, params: Any) -> Any:
        means = candidates[: self.mean_count] if self.mean_count else candidates[0]
        arguments = (candidates, losses) if self.has_population else (means,)
        return self.instance.init(key, *arguments, params)

    def map_seeds(self, function: Callable[..., Any], *arrays: Any) -> Any:
        """Map `function` over seeds, serially if it uses LAPACK on a CPU.

        Batched LAPACK waits for XLA's thread pool, and deadlocks if all its threads do so.
        """
        if self.uses_lapack and backend.get_devices()[0].platform == "cpu":
            return lax.map(lambda seed_arguments: function(*seed_arguments), arrays)
        return jax.vmap(function)(*arrays)

    def restore_state(self, leaves: Any, params: Any) -> Any:
        template = self.init(
            jax.random.key(0), jnp.zeros(self.shape), jnp.zeros(self.shape[0]), params
        )
        return from_leaves(leaves, template)


# Only evosax's algorithms and their programs are cached. Other code may change between fits.
_get_cached_algorithm = lru_cache(maxsize=16)(_Algorithm)


class _SharedArguments(NamedTuple):
    data: Any
    params: Any
    grid: Grid
    axes: Axes
    units: Any  # float[size, 1]
    restart_after: Any
    target: Any


class _AskTellState(NamedTuple):
    algorithm: Any  # The leaves of its state.
    values: Any  # The best so far. Before the first step, the start, with NaN where it is drawn.
    loss: Any
    steps: Any
    anchor: Any  # The loss at this start's last improvement,
    stalled: Any  # and the generations since.
    is_lost: Any  # Whether every candidate of a generation had a NaN.


class _ExternalAlgorithmSearch(Search):
    step_name = "generation"
    step_cost: int
    is_accelerated = is_kernel = False

    def __init__(self, method: AskTell, problem: Problem, budget: Budget) -> None:
        self.problem, self.step_cost, parameter_count = (
            problem,
            method.population,
            len(problem.space),
        )
        self.budget = budget if any(budget) else Budget(steps=DEFAULT_GENERATIONS)
        if (budget.evaluations or math.inf) < method.population:
            raise ValueError(
                f"evaluations={budget.evaluations} is too few: one generation of {method} requires "
                f"{method.population}."
            )
        module = getattr(method.algorithm, "func", method.algorithm).__module__
        create_algorithm = _get_cached_algorithm if module.startswith("evosax.") else _Algorithm
        self.algorithm = create_algorithm(method.algorithm, method.population, parameter_count)
        try:
            params = self.algorithm.params.replace(**method.params) if method.params else None
        except TypeError as error:
            field_names = list(vars(self.algorithm.params))
            raise ValueError(
                f"params must be a dict with keys from {field_names}: {error}"
            ) from error
        self.starts, axes = StartSampler(problem, method.start), Axes.from_space(problem.space)
        # An explicit start does not narrow the sampling range or fill the population with copies.
        sampler = (
            self.starts if isinstance(method.start, str | None) else StartSampler(problem, None)
        )
        units = np.diff(axes.to_points(sampler.compute_quantiles([0.25, 0.75]))) / 2
        self.shared = _SharedArguments(
            data=problem.data,
            params=jax.tree.map(np.asarray, params or self.algorithm.params),
            grid=sampler.grid,
            axes=axes,
            units=np.where(units > 0, units, 1.0),
            restart_after=np.int32(method.restart_after or _NEVER),
            target=np.float64(-math.inf if method.target is None else method.target),
        )
        # XLA dispatches an algorithm's many small operations one by one, so seeds share them.
        is_cheap = (
            device_selection.count_samples(problem) * parameter_count * method.population
            <= _MAX_BLOCKED_WORK
        )
        self.block_size = (
            _CPU_BLOCK_SIZE
            if is_cheap and not getattr(problem.objective, "calls_python", False)
            else 1
        )

    def place(self, seeds: int) -> Placement:
        step_limit, evaluations, seconds = self.budget
        max_steps = min(step_limit or math.inf, (evaluations or math.inf) / self.step_cost)
        problem = self.problem
        has_kernel = lambda device: not self._find_kernel_obstacle(device)  # noqa: E731
        workload = device_selection.Workload(
            self.step_cost, max_steps, seconds, has_kernel=has_kernel
        )
        devices = device_selection.select_devices(problem, seeds, workload)
        if not device_selection.uses_blocks(problem, devices):
            return device_selection.place_single_seeds(problem, devices)._replace(
                block=self.block_size, path=device_selection.PLAIN_XLA
            )
        self.block_size = device_selection.choose_block_size(seeds, devices, ACCELERATOR.block)
        self.is_accelerated = True
        obstacle = self._find_kernel_obstacle(device_selection.get_kernel_device(problem, devices))
        placement = device_selection.place_blocks(
            problem, devices, self.block_size, device_selection.LOSS_KERNEL
        )
        if obstacle:
            return placement._replace(path=f"{device_selection.SCAN}, as {obstacle}")
        program = self._get_kernel_objective()
        self.is_kernel = device_selection.verify_kernel(
            self._find_kernel_mismatch, program[0], placement, program[1]
        )
        return (
            placement if self.is_kernel else placement._replace(path=device_selection.FAILED_CHECK)
        )

    def _get_kernel_objective(self) -> tuple[Any, Any]:
        return self.problem.prepare_search_objective(np.float64, ACCELERATOR._replace(unroll=1))

    def _find_kernel_obstacle(self, device: Any | None) -> str | None:
        objective, data = self._get_kernel_objective()
        return device_selection.find_loss_kernel_obstacle(
            objective, self.shared.units, data, device
        )

    def _find_kernel_mismatch(self) -> str | None:
        objective, data = self._get_kernel_objective()
        values = self.problem.sample(np.random.default_rng(0), _CHECKED_CANDIDATES)
        actual = backend.call_program(_compute_losses, (objective, True), values.T, data)
        with jax.default_device(get_host_devices()[0]):
            expected = self.problem.score_candidates(values)
        return (
            None
            if threads.are_mostly_close(actual, expected)
            else "its losses differ from the CPU's"
        )

    def count_evaluations(self, steps: int) -> int:
        return steps * self.step_cost

    def start(self, key: NDArray[np.uint32]) -> RunState:
        return self.start_all([key])[0]

    def start_all(self, keys: Sequence[NDArray[np.uint32]]) -> list[RunState]:
        zero, infinity, origin = np.int32(0), np.float64(np.inf), self.problem.space.origin
        initial_states = [
            _AskTellState(
                self.algorithm.leaves, start_values, infinity, zero, infinity, zero, np.False_
            )
            for start_values in self.starts.get_first_values(keys, self.is_accelerated)
        ]
        return [
            RunState(key, origin, memory=method_state)
            for key, method_state in zip(keys, cycle(initial_states))
        ]

    def advance(
        self, states: Sequence[RunState], steps: int, cancelled: CancelCallback
    ) -> list[RunState]:
        block, indices = backend.stack_seeds([state.memory for state in states], self.block_size)
        keys, is_active = np.zeros((self.block_size, 2), np.uint32), np.zeros(self.block_size, bool)
        keys[indices], is_active[indices] = [state.key for state in states], True
        objective, data = self.problem.prepare_search_objective(
            np.float64, backend.get_backend_config()
        )
        if self.is_kernel:
            objective, data = self._get_kernel_objective()
        static = (objective, self.is_kernel), self.algorithm, self.starts.genome
        shared_args, generation_count = (
            backend.to_device(self.shared._replace(data=data)),
            min(steps, _MAX_CHUNK_GENERATIONS),
        )
        block, losses = backend.launch_program(
            _evolve_block, static, shared_args, np.int32(generation_count), keys, is_active, block
        )
        totals, losses = backend.fetch_rows((block._replace(algorithm=()), losses), indices)
        losses = trim_steps(losses, generation_count)

        def extend_history(index: int, first_step: int, history: History) -> History:
            step_numbers = np.arange(first_step + 1, totals.steps[index] + 1)
            return history.append_steps(
                step_numbers, step_numbers * self.step_cost, losses[index, : step_numbers.size]
            )

        histories = (
            state.history.defer(partial(extend_history, index, state.steps), generation_count)
            for index, state in enumerate(states)
        )
        reasons = np.where(totals.loss < self.shared.target, 2, totals.is_lost).tolist()
        columns = (
            [state.key for state in states],
            totals.values,
            totals.loss.tolist(),
            totals.steps.tolist(),
            [step_count * self.step_cost for step_count in totals.steps.tolist()],
            histories,
            [(None, "its candidates became NaN", "target reached")[reason] for reason in reasons],
            backend.unstack_seeds(block, indices),
        )
        return list(map(RunState, *columns, strict=True))


def _compute_losses(scoring: tuple[Any, bool], values: jax.Array, data: Any) -> jax.Array:
    objective, is_kernel = scoring
    if is_kernel:
        return threads.map_threads(objective.compute_losses, values, data)
    return objective.compute_losses(values, data)


def _evolve_block(
    static: Any,
    shared_args: _SharedArguments,
    generation_count: Any,
    keys: Any,
    is_active: Any,
    state: _AskTellState,
) -> tuple[_AskTellState, jax.Array]:
    """Run the active seeds for up to `generation_count` generations. Also return their best-loss
    histories.
    """

    def is_running(state: _AskTellState) -> jax.Array:
        return is_active & ~state.is_lost & (state.loss >= shared_args.target)

    def take_step(carry: Any) -> Any:
        step_index, state, loss_history = carry
        scoring, algorithm, genome = static
        state = _run_generation(
            scoring, algorithm, genome, shared_args, keys, state, is_running(state)
        )
        return (
            step_index + 1,
            state,
            lax.dynamic_update_index_in_dim(loss_history, state.loss, step_index, 0),
        )

    initial_carry = np.int32(0), state, jnp.zeros((_MAX_CHUNK_GENERATIONS, len(keys)))
    _, state, losses = lax.while_loop(
        lambda c: (c[0] < generation_count) & is_running(c[1]).any(), take_step, initial_carry
    )
    return state, losses.T


def _run_generation(
    scoring: tuple[Any, bool],
    algorithm: _Algorithm,
    genome: ga.Genome,
    shared_args: _SharedArguments,
    keys: jax.Array,
    run_state: _AskTellState,
    is_running: jax.Array,
) -> _AskTellState:
    """Run a generation. The nth uses `split(fold_in(key, n), 3)` as its init, ask and tell keys."""
    params, axes, (population, parameter_count) = (
        shared_args.params,
        shared_args.axes,
        algorithm.shape,
    )
    typed_keys = jax.random.wrap_key_data(keys, impl="threefry2x32")
    start_keys, ask_keys, tell_keys = jax.vmap(
        lambda key, n: jax.random.split(jax.random.fold_in(key, n), 3), out_axes=1
    )(typed_keys, run_state.steps)
    needs_start = (run_state.steps == 0) | (run_state.stalled >= shared_args.restart_after)

    def sample_seed_population(
        key: jax.Array, start_values: jax.Array, step_count: jax.Array
    ) -> jax.Array:
        chromosomes = ga.random_pool(key, genome, population)
        values = shared_args.grid.to_values(ga.decode(chromosomes, genome, jnp.float64))
        is_given = (
            (step_count == 0) & ~jnp.isnan(start_values)[:, None] & (np.arange(population) == 0)
        )
        return (
            axes.to_points(jnp.where(is_given, start_values[:, None], values)) / shared_args.units
        ).T

    def init_leaves(key: jax.Array, candidates: jax.Array, losses: jax.Array) -> Any:
        return to_leaves(algorithm.init(key, candidates, losses, params), algorithm.leaves)

    def ask_candidates(key: jax.Array, leaves: Any) -> Any:
        candidates, state = algorithm.instance.ask(
            key, algorithm.restore_state(leaves, params), params
        )
        return candidates.astype(jnp.float64), to_leaves(state, leaves)

    def tell_losses(key: jax.Array, candidates: jax.Array, losses: jax.Array, leaves: Any) -> Any:
        state = algorithm.restore_state(leaves, params)
        return to_leaves(algorithm.instance.tell(key, candidates, losses, state, params)[0], leaves)

    def replace_restarted(compute_new: Callable[[], Any], old_values: Any) -> Any:
        return lax.cond(
            needs_start.any(),
            lambda: _select_by_seed(needs_start, compute_new(), old_values),
            lambda: old_values,
        )

    def sample_populations() -> jax.Array:
        return jax.vmap(sample_seed_population)(start_keys, run_state.values, run_state.steps)

    leaves = run_state.algorithm
    if not algorithm.has_population:
        leaves = replace_restarted(
            lambda: algorithm.map_seeds(init_leaves, start_keys, sample_populations(), None), leaves
        )
    candidates, leaves = algorithm.map_seeds(ask_candidates, ask_keys, leaves)
    if algorithm.has_population:
        candidates = replace_restarted(sample_populations, candidates)
    values = axes.to_values(
        reflect_into_bounds(
            candidates.reshape(-1, parameter_count).T * shared_args.units, *axes.bounds
        )
    )
    losses = _compute_losses(scoring, values, shared_args.data)
    has_nan = jnp.isnan(values).any(0)
    losses = ga.finite_or_inf(jnp.where(has_nan, jnp.inf, losses)).reshape(-1, population)
    leaves = algorithm.map_seeds(tell_losses, tell_keys, candidates, losses, leaves)
    if algorithm.has_population:
        leaves = replace_restarted(
            lambda: algorithm.map_seeds(init_leaves, start_keys, candidates, losses), leaves
        )

    min_losses, best_indices = losses.min(1), losses.argmin(1) + population * np.arange(len(keys))
    reference_losses = jnp.where(needs_start, jnp.inf, run_state.anchor)
    has_progressed = min_losses + _MIN_RELATIVE_REDUCTION * jnp.abs(min_losses) < reference_losses
    has_improved = is_running & ((min_losses < run_state.loss) | (run_state.steps == 0))
    has_nan = has_nan.reshape(-1, population).all(1) & (shared_args.restart_after == _NEVER)
    best_values, loss = _select_by_seed(
        has_improved, (values[:, best_indices].T, min_losses), (run_state.values, run_state.loss)
    )
    return _AskTellState(
        leaves,
        best_values,
        loss,
        steps=run_state.steps + is_running,
        anchor=jnp.where(has_progressed, min_losses, reference_losses),
        stalled=jnp.where(has_progressed | needs_start, 0, run_state.stalled + 1),
        is_lost=run_state.is_lost | (is_running & has_nan),
    )


def _select_by_seed(mask: jax.Array, new_values: Any, old_values: Any) -> Any:
    """Return each seed's slice of the pytree `new_values` where `mask` holds, and of `old_values`
    elsewhere.
    """
    return jax.tree.map(
        jax.vmap(jnp.where), jax.tree.map(lambda _: mask, old_values), new_values, old_values
    )
