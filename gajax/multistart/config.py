"""The settings of a search, chosen once from the problem."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from gajax import ga
from gajax.multistart.continuation import Continuation, Stage
from gajax.multistart.genetic_sampler import (
    FROM_DEFAULT,
    FROM_INCUMBENT,
    Restarts,
    SamplerArrays,
    SamplerConfig,
)
from gajax.multistart.step import GroupConstants
from gajax.objective import FitProblem
from gajax.objective.problem import BATCH_SIZE
from gajax.objective.symmetries import Symmetries
from gajax.records import Floats
from gajax.solvers.levenberg_marquardt import SolverConfig, StoppingCriteria, WeightDecay

# Many short runs of the GA reach more basins than one long run, and the local solver does the rest.
POPULATION = 32
_MIN_COSTLY_LINEAR_PASSES = (
    16  # From this many, solving for the linear parameters is most of a run's cost.
)
_FLIPS_PER_CHILD = 2.5  # The mean number of mutated bits, whatever the chromosome's length.
# Widths of the distribution about each typical scale. Each schedule cycle uses the next.
SEARCH_WIDTHS = (1.0, 1.0, 2.0, 0.6)
KNOT_STRIDE = 8  # A data set of a batch has every 8th of the knots in `quantiles`.
# A network's large weights that cancel fit one more sample, and diverge between samples. So steps
# are penalized by this many squared errors for each factor of e in a squared weight,
_WEIGHT_DECAY, _WEIGHT_DECAY_WIDTH = 4, 20  # beyond this multiple of its typical scale.


class SolverLimits(NamedTuple):
    max_iterations: int
    tolerance: float  # See `StoppingCriteria`.


# A curved basin takes hundreds of steps, and NIST certifies 11 digits.
DEFAULT_LIMITS = SolverLimits(400, 1e-11)
# With many rows, a reduction far below one row's contribution does not justify an expensive step.
LONG_LIMITS, LONG_ROW_COUNT = SolverLimits(60, 1e-8), 20_000
_NETWORK_LIMITS = SolverLimits(100, 1e-6)  # Later steps mostly fit the noise.
_STIFF_LIMITS = SolverLimits(100, 1e-8)  # The integrator's step control makes the loss rough.
COARSE_LIMITS = SolverLimits(250, 3e-5)  # A stiff ODE does nearly all its descent at this stage.


class SearchConfig:
    """The search settings. With `is_batch`, each group is a data set with one start.

    No setting of a batch depends on its data.
    """

    def __init__(self, problem: FitProblem, is_batch: bool = False) -> None:
        self.problem, self.is_batch, space = problem, is_batch, problem.space
        self.continuation, self.symmetries = Continuation(problem, is_batch), Symmetries(problem)
        self.start_count = 1 if is_batch else BATCH_SIZE
        self.preliminary_iterations = 8 if is_batch else 16
        self.bounds, is_linear = (space.lower, space.upper), self.symmetries.is_linear

        objective = problem.objective
        if is_batch:  # Only loss differences matter, and log(count!) is expensive.
            likelihoods = tuple(
                likelihood.without_constants for likelihood in objective.likelihoods
            )
            objective = replace(objective, likelihoods=likelihoods)
        self.linear_indices = tuple(np.flatnonzero(is_linear).tolist())
        is_unbounded = np.isinf(space.lower) & np.isinf(space.upper)
        self.solver = SolverConfig(
            objective,
            self.linear_indices if self.continuation.projects_linear else (),
            self.continuation.uses_stiff_solver,
            bool(is_unbounded[is_linear].all()),
            bool(is_unbounded.all()),
        )
        self.step_cost = self.solver.count_step_evaluations(len(space))
        self.limits = _STIFF_LIMITS if self.continuation.uses_stiff_solver else DEFAULT_LIMITS
        self.weight_decay = None
        if problem.analysis.is_network:
            strength = np.float64(_WEIGHT_DECAY / problem.description.scored)
            widths = _WEIGHT_DECAY_WIDTH * self.symmetries.scales[:, None]
            self.limits, self.weight_decay = _NETWORK_LIMITS, WeightDecay(strength, widths)

        # Least squares solves the linear parameters exactly, and needs no noise parameters.
        self.is_noise = np.isin(
            [entry.name for entry in space.free], problem.analysis.noise_parameters
        )
        is_solved = (
            is_linear | self.is_noise & ~space.is_integer
        ) & self.continuation.solves_linear
        self.searched_indices = tuple(np.flatnonzero(~is_solved).tolist())
        pass_count = SolverConfig(objective, self.linear_indices).linear_pass_count
        is_mostly_linear = pass_count >= max(
            _MIN_COSTLY_LINEAR_PASSES, 4 * len(self.searched_indices)
        )
        self.population = POPULATION
        if is_mostly_linear and not self.continuation.is_periodic:
            self.population //= 4  # A chromosome then costs as much as a solver step.
        has_generations = self.searched_indices and not self.continuation.uses_stiff_solver
        self.generation_cost = self.population * (1 + pass_count) if has_generations else 0
        self.get_constants = cache(self._create_constants)
        self.get_sampler_constants = cache(self._create_sampler_constants)
        has_artifacts = problem.integrator and not is_batch
        self.find_integration_artifacts = problem.find_artifacts if has_artifacts else None

    def _create_constants(self, target: float = -math.inf) -> GroupConstants:
        """Return the constants of a group on the problem's data, with target loss `target`."""
        tolerances, preference = self.problem.tolerances, self.symmetries.preference
        exact_fit_loss = tolerances.origin + 1e-6 * (tolerances.exact - tolerances.origin)
        target = max(exact_fit_loss, np.nextafter(target, -math.inf))
        criteria = StoppingCriteria(0, 0, target, math.inf, tolerances.origin, tolerances.unit)
        criteria = self.apply_limits(StoppingCriteria(*map(np.float64, criteria)), self.limits)
        return GroupConstants(
            tolerances, preference, criteria, self.get_defaults(preference.scales)
        )

    def apply_limits(self, criteria: StoppingCriteria, limits: SolverLimits) -> StoppingCriteria:
        """Return `criteria` with `limits`, tightened for a loss whose ties are narrower."""
        tolerance = max(limits.tolerance * min(self.problem.tolerances.tie / 1e-8, 1), 2e-16)
        return criteria._replace(
            max_iterations=np.float64(limits.max_iterations), tolerance=np.float64(tolerance)
        )

    def get_solver(self, stage: Stage) -> SolverConfig:
        """Return the local solver's configuration at `stage`."""
        if stage.surrogate is None:
            return self.solver
        objective = self.solver.objective.as_least_squares
        return self.solver._replace(objective=objective, linear=self.linear_indices)

    def get_sampler(self, stage: Stage) -> SamplerConfig:
        """Return the sampler's configuration at `stage`. A CPU step then scores 32 candidates."""
        parent_count = self.population // (8 if self.is_batch else 4)
        child_count = 1 if self.is_batch else POPULATION // self.start_count
        return SamplerConfig(
            self.get_solver(stage), self.genome, self.population, max(parent_count, 2), child_count
        )

    @cached_property
    def genome(self) -> ga.Genome:
        return self.problem.space.create_genome(self.searched_indices)

    def _create_sampler_constants(self, search_width: float) -> dict[str, Any]:
        """Return the sampler's `arrays`, and its `knots` unless each data set has its own."""
        space = self.problem.space
        grid = space.create_grid(
            self.searched_indices, self.problem.analysis.parameter_scales, search_width
        )
        constants: dict[str, Any] = {}
        if self.is_batch:
            grid = grid._replace(offset=grid.offset / KNOT_STRIDE, step=grid.step / KNOT_STRIDE)
        else:
            constants["knots"] = np.asarray(grid.knots)[..., None]
        table = ga.mutation_table(min(_FLIPS_PER_CHILD / sum(self.genome.bits), 0.25))
        arrays = SamplerArrays(self.bounds, space.is_integer, grid._replace(knots=None), table)
        return constants | {"arrays": arrays}

    def get_defaults(self, scales: Floats) -> Floats:
        """Return `GroupConstants.defaults`. Noise parameters start at their typical `scales`."""
        values = np.where(self.is_noise[:, None], scales, 0)
        return np.clip(values, *(bound[:, None] for bound in self.bounds))

    @cached_property
    def _genes(self) -> Any:
        genes = np.full(len(self.is_noise), FROM_DEFAULT, np.int32)
        genes[list(self.searched_indices)] = np.arange(len(self.searched_indices))
        return genes

    @cached_property
    def _terms(self) -> Any:
        """For each parameter in an interchangeable term, such as a peak, the term's first index."""
        terms = np.arange(len(self.is_noise))
        for rows in self.symmetries.swaps:
            terms[rows] = rows[:, :1]
        return terms

    def plan_restarts(
        self,
        keys: Sequence[Any],
        iteration: int,
        generation_counts: Any,
        is_independent: Any,
        shares_gene_across_experiments: bool = False,
        is_given: Any = None,
    ) -> Restarts:
        """Return the restarts of one iteration, for a group with each of `keys`.

        A start that is not `is_independent`, bool[starts, groups], keeps part of the incumbent. If
        there are several starts, the last one instead samples close around it, which converges
        where derivatives are zero or misleading.

        Args:
            shares_gene_across_experiments: Whether one gene sets all experiments' copies of a
            parameter.
            is_given: bool[parameters], the values that all starts take from the incumbent.
        """
        genes = self._genes[:, None, None]
        shared_genes = (
            genes[self.problem.space.first_copy_indices]
            if shares_gene_across_experiments
            else genes
        )
        sources = np.broadcast_to(shared_genes, (len(genes), *is_independent.shape))
        radii = np.ones(is_independent.shape)
        if not is_independent.all():
            shape = len(genes) + 2, self.start_count
            uniform = np.stack(
                [np.random.default_rng([*x, iteration]).random(shape) for x in keys], -1
            )
            priorities = np.where(genes < 0, 1, uniform[self._terms])
            is_redrawn = priorities <= np.maximum(uniform[-1] ** 2 / 2, priorities.min(axis=0))
            if self.start_count > 1:
                is_redrawn[:, -1] = True
                radii[-1] = np.where(is_independent[-1], 1, 10 ** (-0.5 - 4 * uniform[-2, -1]))
            partial_sources = np.where(is_redrawn | (genes < 0), genes, np.int32(FROM_INCUMBENT))
            sources = np.where(is_independent, sources, partial_sources)
        if is_given is not None:
            sources = np.where(is_given[:, None, None], np.int32(FROM_INCUMBENT), sources)
        steps_per_generation = self.get_sampler(Stage(0)).steps_per_generation
        return Restarts(
            key=np.array(keys, np.uint32).T,
            iteration=np.full(len(keys), iteration, np.uint32),
            step_count=(np.atleast_1d(generation_counts) * steps_per_generation).astype(np.uint32),
            sources=sources,
            interpolation_fractions=radii,
            is_positive=None,
        )


def get_cycle_option[T](options: Sequence[T], cycle: int) -> T:
    """Return the option for this cycle through the continuation schedules."""
    return options[cycle % len(options)]
