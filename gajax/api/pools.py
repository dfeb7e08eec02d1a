"""`pools`: a GA's gene pools, recomputed on request so that a fit does not have to store them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gajax import backend, runner
from gajax.api.load import restore_fit
from gajax.methods import Method
from gajax.methods.genetic import GeneticSearch
from gajax.records import Floats
from gajax.runs import prepare_search


@dataclass(frozen=True, eq=False)
class Pools:
    """The final gene pool of each run, and its diversity. The first axis is that of `fit.runs`.

    Attributes:
        params: For each free parameter, float[runs, population].
        losses: float[runs, population], in float64; inf where one is not finite.
        diversity: float[runs, generations]: the mean fraction of bits in which two chromosomes
            differ. It is 0.5 in a random pool, and NaN after a run's last generation.
    """

    params: dict[str, Floats]
    losses: Floats
    diversity: Floats


def pools(source: Any, *, method: Method | None = None, **code: Any) -> Pools:
    """Return the final gene pools of a fit by `GA`, and their diversity in each generation.

    `source` is a result or its file. `method` and any other Python code are as for `replay`.
    """
    restored_fit = restore_fit(source, code, None, method).require_unchanged()
    problem, method, run_state = restored_fit.context.set_device(restored_fit.saved.trail.device)
    search = prepare_search(problem, method)
    if not isinstance(search, GeneticSearch):
        raise ValueError(f"pools requires a fit by GA, but the method of this fit is {method}.")
    final_states_by_run = {
        run_index: final_state
        for run_index, final_state in zip(run_state.numbers, run_state.states, strict=False)
        if final_state.steps
    }
    if not final_states_by_run:
        raise ValueError("The search was stopped before its first step. Resume it.")
    placement = runner.select_placement(search, len(run_state.numbers))
    states, final_states = (
        runner.create_initial_states(search, run_state.job.seed, list(final_states_by_run)),
        list(final_states_by_run.values()),
    )
    diversity = np.full(
        (len(final_states_by_run), max(final_state.steps for final_state in final_states)), np.nan
    )
    bit_positions = np.arange(32, dtype=np.uint32)[:, None, None]
    with backend.use_device(placement.devices[0]):
        for block_start in range(0, len(states), placement.block):
            block = range(block_start, min(block_start + placement.block, len(states)))
            while active_indices := [i for i in block if states[i].steps < final_states[i].steps]:
                next_states = search.advance([states[i] for i in active_indices], 1, lambda: False)
                for i, state in zip(active_indices, next_states, strict=True):
                    if state.stop_reason and state.steps < final_states[i].steps:
                        raise ValueError(_NOT_REPRODUCIBLE_MESSAGE)
                    set_bit_counts = (np.asarray(state.memory.pool) >> bit_positions & 1).sum(
                        axis=2
                    )
                    states[i], population_size = state, search.plan.population
                    mean_hamming_distance = (
                        2
                        * np.sum(set_bit_counts * (population_size - set_bit_counts))
                        / (population_size * (population_size - 1))
                    )
                    diversity[i, state.steps - 1] = mean_hamming_distance / sum(
                        search.plan.genome.bits
                    )
    if any(
        (state.values != final_state.values).any()
        for state, final_state in zip(states, final_states, strict=True)
    ):
        raise ValueError(_NOT_REPRODUCIBLE_MESSAGE)
    values = np.array([search.decode_population(np.asarray(state.memory.pool)) for state in states])
    losses = problem.score_candidates(values.reshape(-1, len(problem.space))).reshape(
        values.shape[:2]
    )
    params = dict(zip(problem.space.keys, np.moveaxis(values, 2, 0), strict=True))
    return Pools(params, losses, diversity)


_NOT_REPRODUCIBLE_MESSAGE = (
    "The runs are not reproducible here, so pools are unavailable. gajax.replay reports the cause."
)
