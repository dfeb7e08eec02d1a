"""Quantities derived from the parameters, with delta-method standard errors."""

import difflib
import math
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gajax import backend
from gajax.equations.expression import Line, Name, evaluate_expression, find_names
from gajax.equations.syntax import parse_equation
from gajax.inference.fit_summary import Derived, Uncertainty, compute_t_quantiles
from gajax.inference.linearization import Linearization
from gajax.records import Floats

_MAX_REPORTED_LINES = 12
_LABEL = re.compile(r"^\s*\w+\s*=(?!=)")  # As in "half_life = log(2)/r".


def select_reported_lines(
    lines: Sequence[Line], names: Sequence[str], are_fitted: Any
) -> list[str]:
    """Return the names of `lines` that depend on a fitted parameter and not on the experiment."""
    is_fitted = dict(zip(names, are_fitted.tolist(), strict=True))
    for line in lines:
        dependency_flags = [is_fitted.get(use.name) for use in find_names(line.expression)]
        if None not in dependency_flags:  # Else it differs between experiments.
            is_fitted[line.name] = any(dependency_flags)
    return [line.name for line in lines if is_fitted.get(line.name) and "`" not in line.name][
        :_MAX_REPORTED_LINES
    ]


def derive_quantities(
    texts: Sequence[str],
    lines: Sequence[Line],
    uncertainty: Uncertainty,
    confidence_level: float,
    experiment: object,
    get_linearization: Callable[[], Linearization | None],
) -> list[Derived]:
    """Evaluate `texts` with delta-method errors. They may refer to the equation's `lines`."""
    indices = {name: index for index, name in enumerate(uncertainty.names)}
    if experiment is not None:
        suffix = f"[{experiment}]"
        indices |= {
            n.removesuffix(suffix): index for n, index in indices.items() if n.endswith(suffix)
        }
    expressions = [_parse_expression(text, lines) for text in texts]
    used_names, lines = _find_dependencies(expressions, lines, indices)
    used_indices = np.array([indices[name] for name in used_names], int)

    def evaluate_at(values: Floats) -> tuple[Floats, Floats]:
        return backend.call_program(
            _evaluate_with_gradients, (tuple(used_names), tuple(lines), tuple(expressions)), values
        )

    values, covariance = (
        uncertainty.values[used_indices],
        uncertainty.covariance_matrix[np.ix_(used_indices, used_indices)],
    )
    results = []
    for i, (text, value, gradient) in enumerate(zip(texts, *evaluate_at(values), strict=True)):
        has_gradient = gradient != 0
        sub_covariance, nonzero_gradient = (
            covariance[np.ix_(has_gradient, has_gradient)],
            gradient[has_gradient],
        )
        with np.errstate(all="ignore"):
            error = (
                math.sqrt(max(nonzero_gradient @ sub_covariance @ nonzero_gradient, 0))
                if np.isfinite(sub_covariance).all()
                else math.nan
            )
        shift = np.zeros(len(values))
        if np.isinf(sub_covariance).any():
            error = _compute_combination_error(
                get_linearization(),
                [uncertainty.names[j] for j in used_indices[has_gradient]],
                nonzero_gradient,
            )
        elif error > 0:
            shift[has_gradient] = sub_covariance @ nonzero_gradient / error
        quantile = float(
            compute_t_quantiles(
                confidence_level,
                uncertainty.freedom[used_indices[has_gradient]].min(initial=np.inf),
            )
        )
        # Step along the direction of greatest change, so that the interval of 1/r matches that of
        # r.
        lower, upper = (evaluate_at(values + sign * quantile * shift)[0][i] for sign in (-1, 1))
        names = [uncertainty.names[j] for j in used_indices[has_gradient]]
        if len(names) == 1 and names[0] in uncertainty.profiles:
            endpoints = (
                np.where(has_gradient, endpoint, values)
                for endpoint in uncertainty.intervals(confidence_level)[names[0]]
            )
            first_value, second_value = (evaluate_at(endpoint)[0][i] for endpoint in endpoints)
            if min(first_value, second_value) <= value <= max(first_value, second_value):
                interval = (
                    float(min(first_value, second_value)),
                    float(max(first_value, second_value)),
                )
                results.append(Derived(text, float(value), error, interval))
                continue
        if not -np.inf < lower < value < upper < np.inf:
            lower, upper = value - quantile * error, value + quantile * error
        results.append(Derived(text, float(value), error, (float(lower), float(upper))))
    return results


def derive_batch(
    text: str, lines: Sequence[Line], names: Sequence[str], values: Floats
) -> tuple[Floats, Floats]:
    """Return an expression at values[names, batch], and its gradient, float[names, batch]."""
    expression = _parse_expression(text, lines)
    indices = {name: index for index, name in enumerate(names)}
    used_names, lines = _find_dependencies([expression], lines, indices)
    used_indices, gradients = [indices[name] for name in used_names], np.zeros_like(values)
    static = tuple(used_names), tuple(lines), (expression,)
    results, jacobians = backend.call_program(
        _evaluate_batch_with_gradients, static, values[used_indices].T
    )
    gradients[used_indices] = jacobians[:, 0].T
    return results[:, 0], gradients


def _evaluate_batch_with_gradients(static: Any, values: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jax.vmap(partial(_evaluate_with_gradients, static))(values)


def _parse_expression(text: Any, lines: Sequence[Line]) -> Any:
    if text in (line.name for line in lines):
        return Name(text)
    parsed_lines = (
        parse_equation(f"derived = {_LABEL.sub('', text)}")[0] if isinstance(text, str) else ()
    )
    if len(parsed_lines) != 1:
        raise ValueError(f"derive requires one expression, such as 'log(2)/r', not {text!r}.")
    return parsed_lines[0].expression


def _find_dependencies(
    expressions: Sequence[Any], lines: Sequence[Line], indices: dict[str, int]
) -> tuple[list[str], list[Line]]:
    """Return the parameter names and the lines on which `expressions` depend."""
    names = dict.fromkeys(use.name for node in expressions for use in find_names(node))
    required_lines: list[Line] = []
    for line in reversed(lines):
        if line.name in names:
            required_lines.insert(0, line)
            names |= dict.fromkeys(use.name for use in find_names(line.expression))
    used_names = [name for name in names if name not in (line.name for line in required_lines)]
    for name in (name for name in used_names if name not in indices):
        if per_experiment_keys := [key for key in indices if key.startswith(f"{name}[")]:
            raise ValueError(
                f"{name!r} has one value per experiment. Select one with experiment=, or write "
                f"`{per_experiment_keys[0]}`."
            )
        close_matches = difflib.get_close_matches(name, indices, 12, 0)
        raise ValueError(
            f"{name!r} is not a parameter or a derived parameter. Valid names include "
            f"{close_matches}."
        )
    return used_names, required_lines


def _evaluate_with_gradients(static: Any, values: jax.Array) -> tuple[jax.Array, jax.Array]:
    names, lines, expressions = static

    def evaluate_expressions(values: jax.Array) -> jax.Array:
        environment = dict(zip(names, values, strict=True))
        for line in lines:
            environment[line.name] = evaluate_expression(
                line.expression, lambda use: environment[use.name]
            )
        return jnp.array(
            [evaluate_expression(node, lambda use: environment[use.name]) for node in expressions],
            float,
        )

    return evaluate_expressions(values), jax.jacfwd(evaluate_expressions)(values)


def _compute_combination_error(
    linearization: Linearization | None, names: list[str], derivatives: Floats
) -> float:
    """Return the standard error of a function of unidentifiable parameters, such as a*b, or inf."""
    if linearization is None:
        return math.inf
    keys, gradient = linearization.problem.space.keys, np.zeros(len(linearization.values))
    for name, derivative in zip(names, derivatives, strict=True):
        if name in keys:
            gradient[keys.index(name)] = derivative
    if (
        not linearization.is_in_null_space[gradient != 0].any()
        or linearization.has_null_component(gradient[None])[0]
    ):
        return math.inf
    return float(
        np.linalg.norm(gradient @ linearization.inverse_information_root)
        * math.sqrt(linearization.loss_per_unit_chi2)
    )
