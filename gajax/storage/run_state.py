"""The resumable state of a fit's runs, and the platforms on which they were computed."""

import os
import platform
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jaxlib.version
import numpy as np

from gajax import __version__
from gajax.records import Cost
from gajax.search import Placement, RunState
from gajax.storage.fit_spec import FitSpec, describe_differences

Platform = dict[str, str]


@dataclass(frozen=True, eq=False)
class SearchCheckpoint:
    """The state that is needed to resume or replay a search.

    Attributes:
        numbers: The indices of the runs.
        states: Each run's state. Empty before the search begins.
        calibration: The cost of the calibration fits, or None until the options are resolved.
        spent: The seconds that count against a time budget.
        seconds: The total seconds, including calibration and compilation.
        platforms: Each platform on which some of the steps were taken.
    """

    job: FitSpec
    numbers: tuple[int, ...]
    states: tuple[RunState, ...] = ()
    calibration: Cost | None = None
    spent: float = 0.0
    seconds: float = 0.0
    platforms: tuple[Platform, ...] = ()

    @property
    def device(self) -> str | None:
        """The kind of device on which the last steps were taken."""
        return self.platforms[-1].get("backend") if self.platforms else None

    @property
    def placement(self) -> str:
        """A description of the last device and compilation path."""
        last_platform = self.platforms[-1] if self.platforms else {}
        return (
            f"{last_platform['device']} ({last_platform['path']})"
            if "path" in last_platform
            else ""
        )

    def record_progress(
        self, states: Sequence[RunState], search_seconds: float, seconds: float, platform: Platform
    ) -> SearchCheckpoint:
        """Return a copy with the new `states`, after `seconds` more of work on `platform`."""
        return replace(
            self,
            states=tuple(states),
            spent=search_seconds,
            seconds=self.seconds + seconds,
            platforms=deduplicate_platforms([*self.platforms, platform]),
        )


def flatten_method_state(method_state: Any) -> dict[str, Any]:
    """Return the leaves of the pytree `method_state`, keyed by their dotted paths as in a file."""
    paths, _ = jax.tree_util.tree_flatten_with_path(method_state)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in paths}


def unflatten_run_state(state: RunState, initial_state: RunState) -> RunState:
    """Return the saved `state`, with its `memory` in the pytree structure of `initial_state`.

    A state with an empty `memory` gets the `key` and `memory` of `initial_state`.
    """
    saved_leaves, expected_leaves = (
        flatten_method_state(state.memory),
        flatten_method_state(initial_state.memory),
    )
    if not saved_leaves:
        return state._replace(key=initial_state.key, memory=initial_state.memory)
    saved_shapes, expected_shapes = (
        {name: np.shape(leaf) for name, leaf in leaves.items()}
        for leaves in (saved_leaves, expected_leaves)
    )
    if saved_shapes != expected_shapes:
        raise ValueError(
            f"The saved state has the shapes {saved_shapes!s:.200}, but this method and model "
            f"require {expected_shapes!s:.200}. Use the method, model and gajax version of the "
            "saved run."
        )
    method_state = jax.tree.unflatten(
        jax.tree.structure(initial_state.memory), map(saved_leaves.get, expected_leaves)
    )
    return state._replace(memory=method_state)


def describe_platform(placement: Placement) -> Platform:
    """Return the versions and hardware that affect rounding, without user, host or paths."""
    simd_extensions = np.show_config(mode="dicts").get("SIMD Extensions", {})
    flags = os.environ.get("XLA_FLAGS", "").split()
    return {
        "gajax": __version__,
        "jax": jax.__version__,
        "jaxlib": jaxlib.version.__version__,
        "numpy": np.__version__,
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
        "backend": placement.kind,
        "device": placement.devices[0].device_kind,
        "path": placement.path,
        "instructions": " ".join(
            [*simd_extensions.get("baseline", ()), *simd_extensions.get("found", ())]
        ),
        "XLA_FLAGS": " ".join(flag for flag in flags if os.sep not in flag),
    }


def deduplicate_platforms(platforms: Sequence[Platform]) -> tuple[Platform, ...]:
    """Return `platforms` without duplicates, in order."""
    return tuple({tuple(entry.items()): entry for entry in platforms}.values())


def describe_platform_changes(old_platform: Platform, new_platform: Platform) -> Iterator[str]:
    """Yield a phrase for each key in both `old_platform` and `new_platform` whose value differs."""
    shared_keys = [name for name in old_platform if name in new_platform]
    return describe_differences(
        {name: old_platform[name] for name in shared_keys},
        {name: new_platform[name] for name in shared_keys},
    )
