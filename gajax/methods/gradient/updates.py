"""A vectorized optax optimizer, with a learning rate and a state for each lane of the batch."""

import sys
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import jax
import numpy as np
lazy import optax

from gajax import backend
from gajax.methods.gradient.tree import FreeParameterTree
from gajax.methods.state_serialization import from_leaves, to_leaves


@dataclass(frozen=True)
class Optimizer:
    """An optimizer of float[parameters, lanes]. Its state is leaves with a last axis of lanes."""

    factory: Callable[[Any], Any] = field(compare=False)  # From a rate to a transformation.
    tree: FreeParameterTree = field(compare=False)
    fingerprint: Hashable = None  # Closures never compare equal.
    has_line_search: bool = False
    leaves: Any = ()  # The shape and type of each, for one lane.

    @staticmethod
    def from_factory(
        factory: Callable[[Any], Any], tree: FreeParameterTree, dtype: Any
    ) -> Optimizer:
        """Trace `factory`. Only optax's functions are cached, as others may change between fits."""
        is_optax = (
            getattr(sys.modules.get("optax"), getattr(factory, "__name__", ""), None) is factory
        )
        return (_trace_optimizer_cached if is_optax else _trace_optimizer)(factory, tree, dtype)

    def init(self, rates: jax.Array, points: jax.Array) -> Any:
        def init_lane(rate: jax.Array, point: jax.Array) -> Any:
            return to_leaves(
                _create_transformation(self.factory, rate).init(self.tree.to_tree(point))
            )

        return jax.vmap(init_lane, -1, -1)(rates, points)

    def update(
        self, compute_loss: Callable[[jax.Array], jax.Array], *lanes: Any
    ) -> tuple[Any, ...]:
        """Return (updates, new state, line-search trial counts, losses and gradients or None).

        `lanes` holds the learning rates, points, losses, gradients and state. The last result is
        None unless a line search evaluated the new points.
        """
        tree = self.tree

        def update_lane(
            rate: jax.Array, point: jax.Array, loss: Any, gradient: Any, leaves: Any
        ) -> Any:
            optimizer = optax.with_extra_args_support(_create_transformation(self.factory, rate))
            params, gradient_tree = tree.to_tree(point), tree.to_tree(gradient)
            extra_arguments = {
                "value": loss,
                "grad": gradient_tree,
                "value_fn": lambda x: compute_loss(tree.to_vector(x)),
            }
            state = from_leaves(leaves, optimizer.init(params))
            if not _find_line_searches(state):  # Line searches reject any other keyword.
                extra_arguments["obj_fn"] = extra_arguments[
                    "value_fn"
                ]  # The name that second-order methods use.
            updates, state = optimizer.update(gradient_tree, state, params, **extra_arguments)
            trial_count = sum(
                search.info.num_linesearch_steps for search in _find_line_searches(state)
            )
            last_state, evaluation = (
                state[-1] if isinstance(state, tuple) and state else state,
                None,
            )
            # No later transformation changes it.
            if isinstance(last_state, optax.ScaleByZoomLinesearchState):
                evaluation = last_state.value.astype(loss.dtype), tree.to_vector(last_state.grad)
            return (
                tree.to_vector(updates).astype(point.dtype),
                to_leaves(state, leaves),
                trial_count,
                evaluation,
            )

        return jax.vmap(update_lane, -1, -1)(*lanes)


def _create_transformation(factory: Callable[[Any], Any], rate: Any) -> Any:
    """Return `factory(rate)`. For `optax.lookahead`, the slow parameters join its state."""
    inner_transformation = factory(rate)
    if not getattr(getattr(inner_transformation, "init", None), "__qualname__", "").startswith(
        "lookahead."
    ):
        return inner_transformation

    def init(params: Any) -> Any:
        return inner_transformation.init(optax.LookaheadParams(params, params)), params

    def update(gradients: Any, state: Any, params: Any) -> Any:
        updates, new_state = inner_transformation.update(
            gradients, state[0], optax.LookaheadParams(params, state[1])
        )
        return updates.fast, (new_state, optax.apply_updates(state[1], updates.slow))

    return optax.GradientTransformation(init, update)


def _trace_optimizer(
    factory: Callable[[Any], Any], tree: FreeParameterTree, dtype: Any
) -> Optimizer:
    optimizer, points = Optimizer(factory, tree), np.zeros((tree.size, 1), dtype)

    def take_first_step(rates: Any, points: Any, losses: Any, gradients: Any, state: Any) -> Any:
        lane_arguments = rates, points, losses, gradients, state
        return optimizer.init(rates, points), optimizer.update(
            lambda x: (x * x).sum(), *lane_arguments
        )

    def create_state(rate: Any, point: Any) -> Any:
        state = _create_transformation(factory, rate).init(tree.to_tree(point))
        return state, to_leaves(state)

    with backend.pin_jax_config():
        state, leaves = jax.eval_shape(create_state, points[0, 0], points[:, 0])
    example_state = tuple(np.zeros((*leaf.shape, 1), leaf.dtype) for leaf in leaves)
    try:
        fingerprint = backend.compute_fingerprint(
            take_first_step, points[0], points, points[0], points, example_state
        )
    except (AttributeError, TypeError) as error:
        raise ValueError(
            f"The optimizer's update failed ({error}). Gradient passes it the gradients, the "
            "state, the parameters, and the keywords value, grad, value_fn and obj_fn. "
            "optax.lookahead must be the outermost transformation."
        ) from error
    leaf_specs = tuple((leaf.shape, leaf.dtype) for leaf in leaves)
    return Optimizer(factory, tree, fingerprint, bool(_find_line_searches(state)), leaf_specs)


_trace_optimizer_cached = lru_cache(maxsize=16)(_trace_optimizer)


def _find_line_searches(state: Any) -> list[Any]:
    return list(filter(_is_line_search, jax.tree.leaves(state, _is_line_search)))


def _is_line_search(node: Any) -> bool:
    return hasattr(getattr(node, "info", None), "num_linesearch_steps")
