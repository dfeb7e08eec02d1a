"""Finds an equation's linear parameters and its sign and permutation symmetries."""

from collections import Counter
from contextlib import suppress
from functools import lru_cache, reduce
from itertools import chain, islice
from operator import or_

from gajax.equations.algebra import MAX_NODE_COUNT, replace_names
from gajax.equations.equation import Equation
from gajax.equations.expression import Call, Name, Node, find_names, get_signed_terms, walk_tree
from gajax.equations.functions import OPERATIONS
from gajax.records import ModelStructure

MAX_ANALYZED_PARAMETERS = 1000  # Analysis time is superlinear, and about a second at this limit.
_Swap = tuple[tuple[str, ...], ...]  # The parameters of each of several interchangeable terms.


@lru_cache(maxsize=128)
def find_structure(
    equation: Equation, free_names: frozenset[str], known_names: frozenset[str] = frozenset()
) -> ModelStructure:
    """Analyze the `free_names` parameters. Other parameters and lagged `known_names` outputs are
    constants.
    """
    names = [name for name in equation.parameters if name in free_names]
    if len(names) > MAX_ANALYZED_PARAMETERS:
        return ModelStructure()
    return ModelStructure(
        _find_linear_parameters(equation, names, known_names),
        _find_sign_symmetries(equation, names),
        _find_swaps(equation, free_names),
    )


def _find_linear_parameters(
    equation: Equation, names: list[str], measured_outputs: frozenset[str]
) -> tuple[str, ...]:
    """Return a large set of `names` that never share a product or enter a nonlinear function."""
    # Sets of parameters are bit masks. A parameter that conflicts with itself is never linear.
    dependency_masks = {name: 1 << i for i, name in enumerate(names)}
    products: set[tuple[int, int]] = set()

    def compute_dependency_mask(node: Node) -> int:
        if isinstance(node, Name):
            lag_mask = reduce(
                or_, (dependency_masks.get(use.name, 0) for use in find_names(node)[1:]), 0
            )
            products.add((lag_mask, lag_mask))
            is_data = node.name in measured_outputs and (node.lag or node.lag_parameter)
            return lag_mask if is_data else dependency_masks.get(node.name, 0) | lag_mask
        if not isinstance(node, Call):
            return 0
        argument_masks = [compute_dependency_mask(argument) for argument in node.arguments]
        combined_mask = reduce(or_, argument_masks)
        if node.operation == "*":
            products.add((argument_masks[0], argument_masks[1]))
        elif node.operation in ("/", "where"):
            nonlinear_mask = argument_masks[1 if node.operation == "/" else 0]
            products.add((nonlinear_mask, nonlinear_mask))
        elif node.operation not in ("+", "-", "j", "real", "imag"):
            products.add((combined_mask, combined_mask))
        return combined_mask

    previous_masks = None
    while (
        previous_masks != dependency_masks
    ):  # Feedback carries a parameter into every later sample.
        previous_masks = dict(dependency_masks)
        for line in equation.lines:
            dependency_masks[line.name] = dependency_masks.get(
                line.name, 0
            ) | compute_dependency_mask(line.expression)

    conflicts = [0] * len(names)
    for left, right in products | {(right, left) for left, right in products}:
        for i in _get_bit_indices(left):
            conflicts[i] |= right
    candidates = sum(1 << i for i, conflict in enumerate(conflicts) if not conflict >> i & 1)
    selection_mask = 0
    for i in sorted(
        _get_bit_indices(candidates), key=lambda i: (conflicts[i] & candidates).bit_count()
    ):
        if not conflicts[i] & selection_mask:
            selection_mask |= 1 << i
    return tuple(names[i] for i in _get_bit_indices(selection_mask))


def _find_sign_symmetries(equation: Equation, names: list[str]) -> tuple[frozenset[str], ...]:
    """Return a basis of the sign changes that preserve the outputs, by algebra modulo 2."""
    # A node's mask holds the names whose sign it follows. Each constraint must flip an even number.
    bit_masks = {name: 1 << i for i, name in enumerate([*names, *equation.hidden])}
    constraints: list[int] = []

    def compute_sign_mask(node: Node) -> int:
        if isinstance(node, Name):
            constraints.append(bit_masks.get(node.lag_parameter or "", 0))
            constraints.append(0 if node.delay is None else compute_sign_mask(node.delay))
            return bit_masks.get(node.name, 0)
        if not isinstance(node, Call):
            return 0
        first_mask, *other_masks = (compute_sign_mask(argument) for argument in node.arguments)
        exponent, symmetry = node.arguments[-1], OPERATIONS[node.operation].symmetry
        if node.operation in ("*", "/"):
            return first_mask ^ other_masks[0]
        if node.operation == "^" and isinstance(exponent, float) and exponent.is_integer():
            return first_mask if exponent % 2 else 0
        if node.operation == "+" or symmetry == "odd":
            constraints.extend(first_mask ^ mask for mask in other_masks)
            return first_mask
        if symmetry != "even":
            constraints.extend([first_mask, *other_masks])
        return 0

    for line in equation.lines:
        sign_mask = compute_sign_mask(line.expression)
        if line.expression != 0:
            constraints.append(sign_mask ^ bit_masks.get(line.name, 0))
    basis = list(bit_masks.values())
    for constraint in set(constraints):
        violating = [flip for flip in basis if (flip & constraint).bit_count() % 2]
        satisfying = [flip for flip in basis if not (flip & constraint).bit_count() % 2]
        basis = satisfying + [flip ^ violating[0] for flip in violating[1:]]
    flips = (frozenset(name for name in names if flip & bit_masks[name]) for flip in basis)
    return tuple(filter(None, flips))


def _find_swaps(equation: Equation, free_names: frozenset[str]) -> tuple[_Swap, ...]:
    """Return the groups of interchangeable terms, whether inline or in lines of their own."""
    swaps = _find_interchangeable_terms([line.expression for line in equation.lines], free_names)
    with suppress(ValueError, RecursionError):  # The inlined lines may be too large.
        inlined_swaps = _find_interchangeable_terms(_inline_lines(equation), free_names)
        covered_names = {name for swap in inlined_swaps for term in swap for name in term}
        swaps = [
            *inlined_swaps,
            *(swap for swap in swaps if covered_names.isdisjoint(chain(*swap))),
        ]
    return tuple(swaps)


def _inline_lines(equation: Equation) -> list[Node]:
    """Return the equation's expressions, with each stateless hidden line substituted."""
    retained_names = {use.name for use in equation.uses if use.lag or use.lag_parameter}
    retained_names |= {*equation.outputs, *equation.noise_arguments}
    inlined_lines: dict[str, Node] = {}
    expressions, node_count = [], 0
    for line in (*equation.values, *(x for x in equation.lines if x.kind != "value")):
        expression = replace_names(line.expression, lambda use: inlined_lines.get(use.name))
        node_count += sum(1 for _ in islice(walk_tree(expression), MAX_NODE_COUNT))
        if node_count >= MAX_NODE_COUNT:
            raise ValueError(
                "The inlined equation is too large to analyze: it reaches the limit of "
                f"{MAX_NODE_COUNT:,} nodes."
            )
        if line.kind == "value" and line.name not in retained_names:
            inlined_lines[line.name] = expression
        else:
            expressions.append(expression)
    return expressions


def _find_interchangeable_terms(expressions: list[Node], free_names: frozenset[str]) -> list[_Swap]:
    """Return the terms of one sum that differ only in parameters that nothing else uses."""
    total_counts = Counter(use.name for expression in expressions for use in find_names(expression))
    swaps = []
    for node in (node for expression in expressions for node in walk_tree(expression)):
        if isinstance(node, Call) and node.operation == "+":
            terms_by_template: dict[object, list[tuple[str, ...]]] = {}
            for sign, term in get_signed_terms(node):
                term_counts = Counter(use.name for use in find_names(term))
                exclusive_parameters = tuple(
                    name
                    for name in term_counts
                    if name in free_names and term_counts[name] == total_counts[name]
                )
                if exclusive_parameters:
                    terms_by_template.setdefault(
                        (sign, _create_template(term, exclusive_parameters)), []
                    ).append(exclusive_parameters)
            swaps += [tuple(terms) for terms in terms_by_template.values() if len(terms) > 1]
    return swaps


def _create_template(node: Node, exclusive_parameters: tuple[str, ...]) -> object:
    if isinstance(node, Call):
        return node.operation, tuple(
            _create_template(argument, exclusive_parameters) for argument in node.arguments
        )
    return (
        f"own {exclusive_parameters.index(node.name)}"
        if isinstance(node, Name) and node.name in exclusive_parameters
        else node
    )


def _get_bit_indices(mask: int) -> list[int]:
    return [i for i in range(mask.bit_length()) if mask >> i & 1]
