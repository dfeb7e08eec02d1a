"""Yao and Sethares's genetic algorithm as a `Method`."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from gajax import backend, ga
from gajax.methods import evolution
from gajax.methods.protocol import Method
from gajax.objective.problem import Problem, cast_floats
from gajax.parameters import Grid
from gajax.records import Floats, History, trim_steps
from gajax.search import Budget, CancelCallback, Placement, RunState, Search
from gajax.validation import check_count, check_number

MAX_POPULATION = 1_000_000


@dataclass(frozen=True)
class GA(Method):
    """Yao and Sethares's GA2 with no local solve, so the solution lies on the genes' grid.

    Attributes:
        population: N, the number of chromosomes in each generation.
        parents: D, the number of best chromosomes that mate; or, as a float, their fraction of N.
        survival: ρ, the fraction of the parents that survives unchanged; at least one does.
        mutation: P_m, the probability that a child's bit flips.
        extinction_after: L_e, the generations without improvement that end an era. None is GA1.
            "auto" is the paper's 15, but None under roulette.
        patience: L_t, the generations without improvement that end a run.
        target: ζ. A run ends once its loss is below this.
        generations: The maximum number of generations in a run.
        selection: "rank", or "roulette" for the conventional GA, which has no survivors.
        reencode_zeros: Swap a one's-complement zero in the best chromosome.
            "auto" is on, but off under roulette.
        precision: Of the search. "auto" takes float32 where that can resolve the data and genes.
            "exact" gives the same bits on any machine, for equations of +, - and * alone.
        crossover: A replacement for `gajax.ga.crossover`, with the same arguments.
        mutate: A replacement for `gajax.ga.mutate`. Bits beyond a gene's length are dropped.
    """

    population: int = 240
    parents: int | float = 60
    survival: float = 0.5
    mutation: float = 0.01
    extinction_after: int | Literal["auto"] | None = "auto"
    patience: int | None = None
    target: float | None = None
    generations: int = 1000
    selection: Literal["rank", "roulette"] = "rank"
    reencode_zeros: bool | Literal["auto"] = "auto"
    precision: Literal["auto", "float32", "float64", "exact"] = "auto"
    crossover: Callable[..., Any] | None = None
    mutate: Callable[..., Any] | None = None

    step_limit: ClassVar[str] = "generations"
    is_on_grid: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_count("population", self.population, 2, MAX_POPULATION)
        if not (isinstance(self.parents, float) and 0 < self.parents <= 1):
            check_count("parents", self.parents, 2)
        for name in ("crossover", "mutate"):
            if not (getattr(self, name) is None or callable(getattr(self, name))):
                raise ValueError(
                    f"{name} must be a function with the arguments of ga.{name}, not "
                    f"{getattr(self, name)!r}."
                )
        check_number("survival", self.survival, 0, 1)
        check_number("mutation", self.mutation, 0, 1)
        if self.extinction_after != "auto":
            check_count("extinction_after", self.extinction_after, 1, optional=True)
        check_count("patience", self.patience, 1, optional=True)
        check_number("target", self.target, -math.inf, math.inf, optional=True)
        check_count("generations", self.generations, 1, 2**31 - 2)
        if self.precision not in ("auto", "float32", "float64", "exact"):
            raise ValueError(
                f"precision must be auto, float32, float64 or exact, not {self.precision!r}."
            )
        self._create_base_plan(ga.Genome([2]))

    def create_plan(self, genome: ga.Genome) -> ga.Plan:
        """Return the static settings of `gajax.ga.step` for `genome`."""
        plan, key = self._create_base_plan(genome), np.zeros(2, np.uint32)
        population = np.zeros((len(genome.bits), 3), np.uint32)
        if self.crossover:
            crossover = _Operator.from_function(
                "crossover", self.crossover, key, population, population, genome
            )
            plan = replace(plan, crossover=crossover)
        if self.mutate:
            table = self.create_rates().mutation_table
            plan = replace(
                plan,
                mutate=_Operator.from_function(
                    "mutate", self.mutate, key, population, genome, table
                ),
            )
        return plan

    def _create_base_plan(self, genome: ga.Genome) -> ga.Plan:
        is_rank_selection, parents = self.selection == "rank", self.parents
        if parents <= 1:
            parents = max(2, round(parents * self.population))
        return ga.Plan(
            genome=genome,
            population=self.population,
            parents=int(parents),
            survival=self.survival,
            selection=self.selection,
            reencode_zeros=is_rank_selection
            if self.reencode_zeros == "auto"
            else bool(self.reencode_zeros),
        )

    def create_rates(self) -> ga.Rates:
        """Return the traced settings of `gajax.ga.step`."""
        default_era_length = 15 if self.selection == "rank" else None
        era_length = (
            default_era_length if self.extinction_after == "auto" else self.extinction_after
        )
        return ga.rates(self.mutation, era_length, self.patience, self.target)

    def prepare(self, problem: Problem, budget: Budget) -> Search:
        return GeneticSearch(self, problem, budget)


@dataclass(frozen=True)
class _Operator:
    """A user's crossover or mutation function. Equality compares the traced programs."""

    name: str
    function: Callable[..., Any] = field(compare=False)
    fingerprint: Hashable = None

    @classmethod
    def from_function(
        cls, name: str, function: Callable[..., Any], *example_arguments: Any
    ) -> _Operator:
        operator = cls(name, function)
        apply_operator = lambda key: operator(key, *map(_to_traced_argument, example_arguments[1:]))  # noqa: E731
        return replace(
            operator,
            fingerprint=(
                function,
                backend.compute_fingerprint(apply_operator, example_arguments[0]),
            ),
        )

    def __call__(self, key: jax.Array, *arguments: Any) -> jax.Array:
        genome = next(argument for argument in arguments if isinstance(argument, ga.Genome))
        gene_count, chromosome_count = arguments[0].shape
        shape = gene_count, chromosome_count * (2 if self.name == "crossover" else 1)
        # A typed key works with jax.random whatever its default generator is.
        offspring = jnp.asarray(
            self.function(jax.random.wrap_key_data(key, impl="threefry2x32"), *arguments)
        )
        if offspring.shape != shape or not jnp.issubdtype(offspring.dtype, jnp.integer):
            raise ValueError(
                f"{self.name} returned {offspring.dtype} of shape {offspring.shape}, given pools "
                f"of shape {(gene_count, chromosome_count)}. It must return uint32 of shape "
                f"{shape}."
            )
        return offspring.astype(jnp.uint32) & genome.masks


def _to_traced_argument(argument: Any) -> Any:
    return argument if isinstance(argument, ga.Genome) else jnp.asarray(argument)


class GeneticSearch(Search):
    """The `Search` of `GA`. Each run's `memory` is a `ga.State`."""

    step_name = "generation"

    def __init__(self, method: GA, problem: Problem, budget: Budget) -> None:
        # A generation begins only if the budget covers an extinction, which has no survivors.
        self.method, self.budget, self.step_cost = method, budget, method.population
        if (budget.evaluations or math.inf) < method.population:
            raise ValueError(
                f"evaluations={budget.evaluations} is too few: one generation of {method} requires "
                f"{method.population}."
            )
        self.is_exact = method.precision == "exact"
        indices = range(len(problem.space))
        uses_float32 = (
            problem.analysis.supports_float32
            if method.precision == "auto"
            else method.precision == "float32"
        )
        self.dtype = np.float32 if uses_float32 else np.float64
        self.plan = method.create_plan(problem.space.create_genome(indices))
        is_unbounded = any(param.is_unbounded for param in problem.space.params.values())
        self.grid = problem.space.create_grid(
            indices, problem.analysis.parameter_scales if is_unbounded else {}
        )
        if self.is_exact:
            _check_exactness(method, problem, self.grid)
        grid, rates = cast_floats((self.grid, method.create_rates()), self.dtype)
        self.config = evolution.GAConfig(
            problem, self.plan, grid, rates, self.is_exact, budget.seconds
        )
        self.placeholder_values, self.initial_state = (
            np.zeros(len(indices)),
            ga.init(self.plan, self.dtype),
        )
        self.stop_reasons = {
            ga.Stop.TARGET.value: "target reached",
            ga.Stop.PATIENCE.value: f"no improvement in {method.patience} generations",
        }

    def place(self, seeds: int) -> Placement:
        self.engine, placement = evolution.create_engine(
            self.config, seeds, self._estimate_step_count()
        )
        return placement

    def lower_program(self, device: Any, seeds: int) -> tuple[jax.stages.Lowered, Placement]:
        """Lower the program of `stride` generations for `device`, which need not be present."""
        engine = evolution.BlockEngine(self.config, [device], seeds)
        return engine.lower_program(), engine.placement._replace(stride=engine.static.stride)

    def _estimate_step_count(self) -> float:
        """Estimate a run's generations, assuming few if `patience` or `target` can stop it."""
        limits = [
            self.budget.steps,
            self.budget.evaluations and self.budget.evaluations / self.plan.population,
            self.method.patience and 4 * self.method.patience,
            None if self.method.target is None else 100,
        ]
        return min(filter(None, limits), default=math.inf)

    def count_evaluations(self, steps: int) -> int:
        children = self.plan.population - self.plan.survivors
        return min(steps, 2) * self.plan.population + max(steps - 2, 0) * children

    def start(self, key: NDArray[np.uint32]) -> RunState:
        return RunState(key, self.placeholder_values, memory=self.initial_state)

    def start_all(self, keys: Sequence[NDArray[np.uint32]]) -> list[RunState]:
        fields = self.start(keys[0])[1:]
        return [RunState(key, *fields) for key in keys]

    def restore_state(self, state: RunState) -> RunState:
        if state.values.size:
            return state
        return state._replace(values=self.decode_population(state.memory.best[:, None])[0])

    def decode_population(self, population: Any) -> Floats:
        """Return the values that `population` encodes, float[chromosomes, free parameters]."""
        with backend.pin_jax_config():
            gene_integers = np.asarray(
                ga.decode(jnp.asarray(population), self.plan.genome, np.float64)
            )
        return self.grid.to_values(gene_integers).T

    def advance(
        self, states: Sequence[RunState], steps: int, cancelled: CancelCallback
    ) -> list[RunState]:
        ga_states, generation_info = self.engine.advance(states, steps)
        values = self.grid.to_values(generation_info.gene_integers.astype(np.float64).T).T
        first_steps, evaluation_counts = np.array(
            [(state.steps, state.evaluations) for state in states]
        ).T
        step_counts = generation_info.generation - first_steps
        max_step_count = int(step_counts.max())
        best_losses = trim_steps(generation_info.best_losses, max_step_count)
        extinction_flags = trim_steps(generation_info.is_extinct, max_step_count)
        if step_counts.min() < max_step_count:
            extinction_flags = extinction_flags & (np.arange(max_step_count) < step_counts[:, None])
        evaluation_counts += self._count_evaluations(
            first_steps, step_counts, extinction_flags.sum(1, np.int16)
        )

        def extend_history(index: int, evaluations: int, history: History) -> History:
            first_step, step_count = first_steps[index], step_counts[index]
            step_numbers, is_extinct = (
                np.arange(1, step_count + 1),
                extinction_flags[index, :step_count],
            )
            costs = evaluations + self._count_evaluations(
                first_step, step_numbers, is_extinct.cumsum()
            )
            step_numbers += first_step
            return history.append_steps(
                step_numbers, costs, best_losses[index, :step_count], step_numbers[is_extinct]
            )

        histories = (
            state.history.defer(partial(extend_history, index, state.evaluations), max_step_count)
            for index, state in enumerate(states)
        )
        columns = (
            [state.key for state in states],
            values,
            best_losses[np.arange(len(states)), step_counts - 1].tolist(),
            generation_info.generation.tolist(),
            evaluation_counts.tolist(),
            histories,
            map(self.stop_reasons.get, generation_info.stop.tolist()),
            ga_states,
        )
        return list(map(RunState, *columns, strict=True))

    def _count_evaluations(self, first_step: Any, step_count: Any, extinction_count: Any) -> Any:
        """Count evaluations, excluding survivors: none in generation 0, one after an extinction."""
        survivors = self.plan.survivors
        extra_evaluations = (first_step == 0) * survivors + extinction_count * np.int64(
            survivors - 1
        )
        return step_count * (self.plan.population - survivors) + extra_evaluations


def _check_exactness(method: GA, problem: Problem, grid: Grid) -> None:
    reason = problem.get_inexact_reason()
    if method.selection != "rank":
        reason = "roulette selection sums the losses"
    if reason is None and (grid.knots is not None or (np.frexp(grid.step)[0] != 0.5).any()):
        reason = "a gene's step is not a power of two"
    if reason:
        raise ValueError(
            f"precision='exact' is not possible, as {reason}. It requires an equation of +, - and "
            "*, FixedPoint genes, the loss 'mse' and selection by rank."
        )
