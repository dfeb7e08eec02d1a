"""Conversion between the vector of free values and the pytree that optax receives."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gajax.objective import Problem


class FreeParameterTree:
    """The free parameters as a Python model's pytree, or else as a dict by name.

    Masks, weight decay and matrix optimizers all depend on this structure.
    """

    def __init__(self, problem: Problem) -> None:
        space = problem.space
        self.shapes: dict[str, tuple[int, ...]] = {}
        for name, shape, _, is_fixed in space.layout.slots:
            if not is_fixed:
                copy_count = len(space.layout.by_experiment or [0])
                is_per_experiment = space.params[name].per_experiment
                self.shapes[name] = (copy_count, *shape) if is_per_experiment else shape
        self.names: Any = {name: name for name in self.shapes}
        if model_tree := getattr(getattr(problem, "system", None), "tree", None):
            names = [name if name in self.shapes else None for name in model_tree.leaves]
            self.names = jax.tree.unflatten(model_tree.structure, names)
        self.size = len(space)
        self._identity = jax.tree.structure(self.names), *self.shapes.items()

    def __hash__(self) -> int:
        return hash(self._identity[1:])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FreeParameterTree) and self._identity == other._identity

    def to_tree(self, vector: jax.Array) -> Any:
        end_indices = np.cumsum([math.prod(shape) for shape in self.shapes.values()])
        arrays = dict(zip(self.shapes, jnp.split(vector, end_indices[:-1]), strict=True))
        return jax.tree.map(lambda name: arrays[name].reshape(self.shapes[name]), self.names)

    def to_vector(self, tree: Any) -> jax.Array:
        """Flatten `tree` to the vector of free values. This inverts `to_tree`."""
        arrays = dict(zip(jax.tree.leaves(self.names), jax.tree.leaves(tree), strict=True))
        return jnp.concatenate([arrays[name].ravel() for name in self.shapes])
