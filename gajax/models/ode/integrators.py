"""Integrates an ODE's state over one time interval, for a batch of candidates.

`rates(state, time)` and the state are tuples of float[batch].
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gajax.records import Floats

StateVector = tuple[jax.Array, ...]
Derivatives = Callable[[StateVector, Any], StateVector]

_MAX_STEPS_PER_INTERVAL = 10_000
# Per median sample interval, unless the user requests more.
_MAX_STEPS, _MAX_STEPS_WITH_JUMPS = 64, 32
_JITTER = 0.2  # An interval that is too long by this fraction of a step adds no step.


@dataclass(frozen=True)
class Integrator:
    """A fixed-step integrator. Subclasses define `step` and `order`; gajax chooses the step size.

    The resolution is a traced number, so a finer one needs no recompilation.
    """

    order: ClassVar[int] = 1
    is_adaptive: ClassVar[bool] = False

    def step(self, rates: Derivatives, state: StateVector, time: Any, h: Any) -> StateVector:
        """Return the state at `time + h`, given `state` at `time`."""
        raise ValueError(
            f"{type(self).__name__} must implement the method step(rates, state, time, h)."
        )

    def initialize_controller(self, state: StateVector) -> Any:
        """Return the initial controller state, which is carried from one interval to the next."""
        return None

    def integrate_interval(
        self,
        rates: Derivatives,
        state: StateVector,
        controller_state: Any,
        interval: Any,
        resolution: Any,
    ) -> tuple[StateVector, Any]:
        """Integrate over `interval`: (start, end, the sample interval that contains them).

        A `resolution` that is an int is the number of steps, which reverse derivatives need.
        """
        start, end_time, sample_interval = interval
        step_count = resolution
        if not isinstance(step_count, int):
            step_count = self.count_steps(lax.stop_gradient(sample_interval), resolution, jnp)
        h = (end_time - start) / step_count
        is_shared = not np.ndim(step_count)  # Otherwise each candidate has different times.

        def advance_step(n: Any, state: StateVector) -> StateVector:
            new_state = tuple(self.step(rates, state, start + n * h, h))
            return (
                new_state
                if is_shared
                else jax.tree.map(partial(jnp.where, n < step_count), new_state, state)
            )

        return lax.fori_loop(
            0, step_count if is_shared else step_count.max(), advance_step, state
        ), controller_state

    def count_steps(self, sample_interval: Any, resolution: Any, xp: Any = np) -> Any:
        """Return the number of steps in `sample_interval`, using `xp` (NumPy or JAX)."""
        return xp.clip(
            xp.ceil(sample_interval / resolution - _JITTER), 1, _MAX_STEPS_PER_INTERVAL
        ).astype(xp.int32)

    def compute_resolution(self, steps: int, sample_interval: float) -> Floats:
        """Return the resolution that gives `steps` steps per `sample_interval`."""
        return np.array(sample_interval / steps)

    def choose_initial_steps(self, interval_count: int) -> int:
        """Return the steps per interval to try first, which is more for a small data set."""
        return 2 ** int(np.clip(math.log2(512 / interval_count), 0, 4))

    def refine_steps(self, step_count: Any, error_ratio: Any, has_jumps: bool) -> Any:
        """Return the step count to try next, if the error is `error_ratio` times too large."""
        order = 1 if has_jumps else self.order  # Across a jump, every method is first order.
        return step_count * 2 ** np.minimum(np.ceil(np.log2(2 * error_ratio) / order), 3).astype(
            int
        )

    def get_max_steps(self, has_jumps: bool) -> int:
        """Return the maximum steps per interval that automatic refinement may choose."""
        return _MAX_STEPS_WITH_JUMPS if has_jumps else _MAX_STEPS

    def get_reference_steps(self, step_count: int) -> int:
        """Return the step count against which a solution with `step_count` is checked."""
        return 3 * step_count

    def describe_method(self, resolution: float) -> str:
        """Return the method's name and `resolution` as text for the summary."""
        return f"{type(self).__name__} steps of up to {resolution:.3g}"


class RungeKutta(Integrator):
    """The classical fourth-order method."""

    order = 4

    def step(self, rates: Derivatives, state: StateVector, time: Any, h: Any) -> StateVector:
        def take_euler_step(derivatives: StateVector, step_size: Any) -> StateVector:
            return tuple(
                x + step_size * derivative for x, derivative in zip(state, derivatives, strict=True)
            )

        k1 = rates(state, time)
        k2 = rates(take_euler_step(k1, h / 2), time + h / 2)
        k3 = rates(take_euler_step(k2, h / 2), time + h / 2)
        k4 = rates(take_euler_step(k3, h), time + h)
        mean = tuple(a + 2 * (b + c) + d for a, b, c, d in zip(k1, k2, k3, k4, strict=True))
        return take_euler_step(mean, h / 6)

    def describe_method(self, resolution: float) -> str:
        return f"Runge-Kutta steps of up to {resolution:.3g}"
