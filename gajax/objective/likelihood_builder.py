"""Converts an equation's ~ lines into likelihoods, priors and the bounds that they imply."""

import math
from collections.abc import Mapping
from dataclasses import replace

import jax.numpy as jnp

from gajax import backend
from gajax.equations.equation import Equation
from gajax.equations.expression import Name, Node, evaluate_expression, find_names
from gajax.equations.noise import NoiseLine
from gajax.models.symbolic import SymbolicSystem
from gajax.objective.distributions import DISTRIBUTIONS, Distribution, Prior
from gajax.parameters import Param

_NU_BOUNDS = 0.1, 1e4  # Outside these, Student's t has no mean, or is effectively normal.
_PRIOR_STD_LIMIT = 12  # Standard deviations beyond which a lognormal prior excludes a value.


def create_distributions(system: SymbolicSystem) -> tuple[Distribution, ...]:
    """Return the noise distribution of each output, or () if the equation has no ~ line."""
    equation, distributions = system.equation, []
    constants = {*system.shapes, *(line.name for line in equation.constants)}
    for noise in equation.noises.values():
        if fitted_names := [
            name
            for name in _get_names(noise.arguments.get("trials", 0.0))
            if name not in system.inputs
        ]:
            raise ValueError(
                f"The trials in {noise.text!r} must be a column or a number, not the parameter "
                f"{fitted_names[0]!r}."
            )
        distribution_type, scale_node = (
            DISTRIBUTIONS[noise.distribution],
            next(iter(noise.arguments.values()), 0.0),
        )
        if isinstance(scale_node, Name) and scale_node.name in system.inputs and not scale_node.lag:
            distributions.append(distribution_type(system.get_column_index(scale_node.name)))
        else:
            distributions.append(
                distribution_type(
                    "even" if constants.issuperset(_get_names(scale_node)) else "modelled"
                )
            )
    return tuple(distributions)


def create_priors(
    system: SymbolicSystem, params: Mapping[str, Param], experiment_count: int
) -> tuple[tuple[str, Prior], ...]:
    """Return (name, prior) pairs. A prior on shared values counts once over all experiments."""
    priors = []
    for name, noise in system.equation.priors.items():
        center, *arguments = _evaluate_prior_arguments(noise)
        is_per_experiment = any(
            params[parameter].per_experiment
            for parameter in system.find_parameter_dependencies(name)
        )
        weight = 1.0 if is_per_experiment else 1 / experiment_count
        priors.append(
            (name, Prior(DISTRIBUTIONS[noise.distribution](), center, (*arguments,), weight))
        )
    return tuple(priors)


def compute_noise_bounds(equation: Equation, params: Mapping[str, Param]) -> dict[str, Param]:
    """Return the parameters that must be positive, with their missing bounds filled in."""
    bounds: dict[str, tuple[float, float | None]] = {}
    for noise in equation.noises.values():
        for role, node in noise.arguments.items():
            if isinstance(node, Name):
                bounds[node.name] = _NU_BOUNDS if role == "nu" else (0.0, None)
    for name, noise in equation.priors.items():
        if noise.is_logarithmic:
            median, sigma = _evaluate_prior_arguments(noise)
            sigma *= (
                1 if noise.distribution == "lognormal" else _PRIOR_STD_LIMIT / 2
            )  # Same density.
            bounds[name] = median * math.exp(-min(_PRIOR_STD_LIMIT * sigma, 200)), None
    return {
        name: replace(params[name], lower=lower, upper=params[name].upper or upper)
        for name, (lower, upper) in bounds.items()
        if name in params and params[name].lower is None and params[name].limits[1] > lower
    }


def _get_names(node: Node) -> list[str]:
    return list(dict.fromkeys(use.name for use in find_names(node)))


def _evaluate_prior_arguments(prior: NoiseLine) -> list[float]:
    with backend.pin_jax_config():
        nodes = prior.predicted, *prior.arguments.values()
        numbers = [
            node if isinstance(node, float) else float(jnp.asarray(evaluate_expression(node, str)))
            for node in nodes
        ]
    positive_arguments = numbers[not prior.is_logarithmic :]
    if not all(map(math.isfinite, numbers)) or min(positive_arguments) <= 0:
        raise ValueError(
            f"The prior {prior.text!r} requires finite arguments and a positive scale."
        )
    return numbers
