"""The value types that gajax's packages share."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]


class FitWarning(UserWarning):
    """A warning that a fit may be unreliable. Each is also stored in the result's `warnings`."""


class ParameterScale(NamedTuple):
    """One parameter's magnitude and range, as inferred from the equation and the data."""

    scale: float | None = None  # A typical magnitude.
    value_range: tuple[float, float] | None = (
        None  # The column's range, for a position such as x - b.
    )
    nyquist: float | None = None  # The value at which a sine has two samples to a cycle.
    power: int = 1  # With `nyquist`: 1 for a frequency, -1 for a period.
    is_phase: bool = False


class ModelStructure(NamedTuple):
    """The linearity and symmetries of an equation in its free parameters."""

    linear: tuple[str, ...] = ()  # The outputs are affine in all of these together.
    flips: tuple[frozenset[str], ...] = ()  # Negating such a set changes no output.
    swaps: tuple[tuple[tuple[str, ...], ...], ...] = ()  # Sets of interchangeable terms.


class _Series(NamedTuple):
    steps: Integers = np.zeros(0, np.int64)
    evaluations: Integers = np.zeros(0, np.int64)
    losses: Floats = np.zeros(0)
    extinctions: Integers = np.zeros(0, np.int64)


_MAX_DEFERRED_STEPS = 4096
# The minimum that each update counts as, which bounds the recursion depth.
_MIN_DEFERRED_STEPS = 256


class History:
    """The steps at which a run's best loss fell, and those that were extinctions.

    Past step 1024 only one of each is kept per 0.2% of the step count, which bounds the length.
    Iteration gives `steps`, `evaluations`, `losses` and `extinctions`.
    """

    __slots__ = "_deferred_steps", "_source"

    def __init__(self, *arrays: Any, **named_arrays: Any) -> None:
        self._source: _Series | Callable[[], History] = _Series(*arrays, **named_arrays)
        self._deferred_steps = 0

    def _get_series(self) -> _Series:
        source = self._source
        if not isinstance(source, _Series):
            source = self._source = source()._get_series()
            self._deferred_steps = 0
        return source

    steps = property(lambda self: self._get_series().steps)
    evaluations = property(lambda self: self._get_series().evaluations)
    losses = property(lambda self: self._get_series().losses)
    extinctions = property(lambda self: self._get_series().extinctions)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._get_series())

    def __reduce__(self) -> Any:
        return History, tuple(self)

    def __repr__(self) -> str:
        return repr(self._get_series()).replace("_Series", "History", 1)

    def defer(self, update: Callable[[History], History], step_count: int = 0) -> History:
        """Return `update(self)`, to be computed when it is first read.

        On a GPU a seed's whole run takes less time than `append_steps`. `step_count` is the
        length of the arrays that `update` holds, so that their total stays bounded.
        """
        if step_count < _MIN_DEFERRED_STEPS:
            step_count = _MIN_DEFERRED_STEPS
        if self._deferred_steps + step_count > _MAX_DEFERRED_STEPS:
            self._get_series()
        history = History.__new__(History)
        history._source = partial(update, self)
        history._deferred_steps = self._deferred_steps + step_count
        return history

    def append_steps(
        self, steps: Any, evaluations: Any, losses: Any, extinctions: Any = ()
    ) -> History:
        """Return the history with later steps added, however they are divided among calls."""
        steps, evaluations, losses, extinctions = (
            np.concatenate([old_values, np.asarray(new_values, old_values.dtype)])
            for old_values, new_values in zip(
                self, (steps, evaluations, losses, extinctions), strict=True
            )
        )
        improved_indices = np.flatnonzero(losses < np.concatenate([[np.inf], losses[:-1]]))
        retained_indices = improved_indices[_subsample_steps(steps[improved_indices])]
        return History(
            steps[retained_indices],
            evaluations[retained_indices],
            losses[retained_indices],
            extinctions[_subsample_steps(extinctions)],
        )

    def replace_losses(self, losses: Floats) -> History:
        """Return the history of the same steps with other losses."""
        return History(self.steps, self.evaluations, losses, self.extinctions)

    def get_losses_at(self, steps: Integers) -> Floats:
        """Return the best loss after each of `steps`."""
        return np.append(np.inf, self.losses)[np.searchsorted(self.steps, steps, "right")]


def trim_steps(array: NDArray[Any], step_count: int) -> NDArray[Any]:
    """Return the first columns of a [seeds, steps] array, copied if that frees most of it."""
    return (
        array[:, :step_count].copy() if 2 * step_count < array.shape[1] else array[:, :step_count]
    )


def _is_short(steps: Integers) -> bool:
    return not steps.size or steps[-1] < 1024


def _subsample_steps(steps: Integers) -> Any:
    if _is_short(steps):
        return slice(None)
    shift = np.maximum(np.frexp(steps)[1] - 10, 0)
    return np.diff(steps >> shift << shift, append=-1) != 0


class Cost(NamedTuple):
    """The time and evaluations that a stage of a fit used, including any compilation."""

    seconds: float = 0.0
    evaluations: int = 0


@dataclass(frozen=True, eq=False)
class Run:
    """The result of one seed."""

    index: int  # The run's index. With the fit's `seed`, it determines every random draw.
    params: dict[str, float]
    loss: float  # In float64; inf if the run failed.
    evaluations: int
    steps: int  # Generations of a GA, or iterations of a Hybrid.
    stop_reason: str
    history: History = field(repr=False)
    valleys: Floats | None = field(default=None, repr=False)  # See RunState.valleys.

    @property
    def failed(self) -> bool:
        """Whether the run found no candidate with a finite loss."""
        return not math.isfinite(self.loss)


@dataclass(frozen=True)
class Description:
    """How a model and its data were interpreted, for display in a summary."""

    model: str
    loss: str = "the function's value"
    sources: tuple[str, ...] = ()
    experiments: int = 0
    outputs: tuple[str, ...] = ()
    inputs: tuple[str, ...] = ()
    hidden: tuple[str, ...] = ()
    constants: tuple[str, ...] = ()
    unused_columns: tuple[str, ...] = ()
    time: str | None = None
    simulation: str | None = None  # Free run or one step ahead, and from which start.
    scored: int = 0
    skipped: int = 0  # Missing samples.
    held_out: int = 0
