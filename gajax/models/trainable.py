"""Finds the trainable leaves of Flax and Equinox pytrees, without importing either library."""

import sys
from collections.abc import Mapping
from typing import Any

import jax

# Flax Linen's variable collections beside "params".
_LINEN_COLLECTIONS = {"batch_stats", "cache", "constants", "intermediates", "perturbations"}


def find_trainable_leaves(tree: Any) -> list[bool]:
    """Return, in the order of `jax.tree.leaves(tree)`, whether each leaf may be a parameter.

    Flax trains its `nnx.Param`s, or Linen's "params" collection. Equinox trains arrays, and not
    Python numbers, unless a module has no arrays. Any other leaf may be a parameter.
    """
    leaves = jax.tree.leaves(tree)
    if _is_instance(tree, "flax.nnx", "Variable"):
        return [_is_instance(tree, "flax.nnx", "Param")] * len(leaves)
    if _is_instance(tree, "equinox", "Module"):
        are_arrays = [hasattr(leaf, "dtype") for leaf in leaves]
        return are_arrays if any(are_arrays) else [isinstance(leaf, float) for leaf in leaves]
    if isinstance(tree, Mapping) and "params" in tree and _LINEN_COLLECTIONS & tree.keys():
        paths = jax.tree.flatten_with_path(tree)[0]
        return [getattr(path[0], "key", None) == "params" for path, _ in paths]
    children = jax.tree.leaves(tree, lambda node: node is not tree and _is_library_node(node))
    is_nnx = _is_instance(tree, "flax.nnx", "Module")
    return [
        flag
        for child in children
        for flag in (find_trainable_leaves(child) if _is_library_node(child) else [not is_nnx])
    ]


def _is_library_node(node: Any) -> bool:
    classes = ("flax.nnx", "Variable"), ("flax.nnx", "Module"), ("equinox", "Module")
    return any(_is_instance(node, *class_path) for class_path in classes)


def _is_instance(node: Any, module_name: str, class_name: str) -> bool:
    module = sys.modules.get(module_name)
    return module is not None and isinstance(node, getattr(module, class_name))
