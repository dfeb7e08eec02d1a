"""Conversion between an external library's state and arrays that NumPy can serialize."""

from typing import Any

import jax
import jax.numpy as jnp


def to_leaves(state: Any, template: Any = None) -> tuple[jax.Array, ...]:
    """Return the leaves of `state`, with PRNG keys as key data, in `template`'s dtypes if given."""
    arrays = map(jnp.asarray, jax.tree.leaves(state))
    leaves = tuple(jax.random.key_data(leaf) if _is_key(leaf) else leaf for leaf in arrays)
    if template is None:
        return leaves
    return tuple(
        leaf.astype(template_leaf.dtype)
        for leaf, template_leaf in zip(leaves, template, strict=True)
    )


def from_leaves(leaves: Any, template: Any) -> Any:
    """Invert `to_leaves`, taking the pytree structure and key types from the state `template`."""
    template_leaves, structure = jax.tree.flatten(template)
    arrays = (
        jax.random.wrap_key_data(leaf, impl=jax.random.key_impl(template_leaf))
        if _is_key(template_leaf)
        else leaf
        for leaf, template_leaf in zip(leaves, template_leaves, strict=True)
    )
    return jax.tree.unflatten(structure, arrays)


def _is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
