"""The indices, random keys and initial states of a fit's runs."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from gajax.search import RunState, Search

MAX_SEEDS = 1_000_000
MAX_BYTES = 4 * 10**9  # For all seeds' states, and the steps that are under way.
_VECTORIZATION_THRESHOLD = 64


def resolve_run_indices(seeds: int | range) -> Sequence[int]:
    """Validate `seeds`, a count or a range, and return the run indices that it specifies."""
    run_indices = range(seeds) if _is_integer(seeds) else seeds  # type: ignore[arg-type]
    if (
        not isinstance(run_indices, range)
        or not run_indices
        or min(run_indices[0], run_indices[-1]) < 0
    ):
        raise ValueError(f"seeds must be a count of at least 1, or a range of runs, not {seeds!r}.")
    if run_indices[MAX_SEEDS:]:
        raise ValueError(
            f"seeds={seeds!r} exceeds the limit of {MAX_SEEDS:,}. Split it into ranges."
        )
    return run_indices


def create_run_keys(seed: int, run_indices: Sequence[int]) -> list[NDArray[np.uint32]]:
    """Return a random key for each run, which depends only on `seed` and the run's index."""
    if not _is_integer(seed) or seed < 0:
        raise ValueError(f"seed must be an integer of at least 0, not {seed!r}.")
    if len(run_indices) > _VECTORIZATION_THRESHOLD and max(run_indices) < 2**32 and seed < 2**128:
        return list(_spawn_keys(seed, np.array(run_indices, np.uint32)))
    sequences = (np.random.SeedSequence(seed, spawn_key=(n,)) for n in run_indices)
    return [np.asarray(sequence.generate_state(2), np.uint32) for sequence in sequences]


def _spawn_keys(seed: int, run_indices: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """Return the keys of `SeedSequence`, vectorized: one call takes half as long as a GPU run.

    Its algorithm is frozen: it hashes the index into the seed's pool, and that into the key.
    """

    def hash_words(words: Any, start: int, factor: int, call_count: int) -> Any:
        constants = np.array(
            [start * factor ** (call_count + n) % 2**32 for n in range(3)], np.uint32
        )
        words = (words ^ constants[:2]) * constants[1:]
        return words ^ words >> 16

    index_hashes = hash_words(run_indices[:, None], 0x43B0D7E5, 0x931E8875, 16)
    pool = 0xCA01F9DD * np.random.SeedSequence(seed).pool[:2] - 0x4973F715 * index_hashes
    return hash_words(pool ^ pool >> 16, 0x8B51F9DD, 0x58F38DED, 0)


def create_initial_states(search: Search, seed: int, run_indices: Sequence[int]) -> list[RunState]:
    """Return the state of each run in `run_indices` before its first step."""
    return search.start_all(create_run_keys(seed, run_indices))


def compute_available_bytes(search: Search, seed_count: int) -> int:
    """Return the part of `MAX_BYTES` that the states of `seed_count` seeds leave for workspace."""
    example_state = search.start(create_run_keys(0, [0])[0])
    bytes_per_seed = sum(np.asarray(leaf).nbytes for leaf in jax.tree.leaves(example_state.memory))
    if bytes_per_seed * seed_count > MAX_BYTES:
        raise ValueError(
            f"population x seeds is too large: {seed_count:,} seeds of "
            f"{bytes_per_seed / 1e6:,.3g} MB each would require "
            f"{bytes_per_seed * seed_count / 1e9:,.1f} GB, and the limit is {MAX_BYTES / 1e9:g} "
            "GB. Reduce the population, or split seeds into smaller ranges."
        )
    return MAX_BYTES - bytes_per_seed * seed_count


def _is_integer(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)
