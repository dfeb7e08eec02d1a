"""Converts PEtab formulas and SBML operators to expression trees, and trees to equation text."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from itertools import pairwise
from operator import eq, ge, gt, le, lt, ne

from gajax.equations.algebra import (
    add_nodes,
    divide_nodes,
    multiply_nodes,
    negate_node,
    validate_node_count,
)
from gajax.equations.expression import Call, Name, Node, find_names, get_signed_terms
from gajax.equations.functions import ALIASES
from gajax.petab.parser import parse_formula

TIME = Name("`time")  # No id has a backtick.

_COMPARISONS = {"lt": "<", "leq": "<=", "gt": ">", "geq": ">=", "eq": "==", "neq": "!="}
_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<=", "==": "==", "!=": "!="}
_PREDICATES = {"<": lt, "<=": le, ">": gt, ">=": ge, "==": eq, "!=": ne}
_RECIPROCALS = {"sec": "cos", "csc": "sin", "cot": "tan"}
_RECIPROCALS |= {f"{name}h": f"{base_function}h" for name, base_function in _RECIPROCALS.items()}
_COMMON_FUNCTIONS = """exp sqrt log2 log10 sin cos tan asin acos atan sinh cosh tanh asinh acosh
atanh abs sign floor ceil erf""".split()  # noqa: SIM905


def multiply_factors(factors: Iterable[Node]) -> Node:
    """Return the product of `factors`, or 1 if there are none."""
    return reduce(multiply_nodes, [1.0, *factors])


def subtract_nodes(left: Node, right: Node) -> Node:
    """Return the expression `left - right`."""
    return add_nodes([left, negate_node(right)])


def substitute_names(node: Node, get_replacement: Callable[[Name], Node]) -> Node:
    """Return `node` with each name replaced by `get_replacement(name)`, simplifying 0 and 1."""
    if not isinstance(node, Call):
        return get_replacement(node) if isinstance(node, Name) else node
    arguments = [substitute_names(argument, get_replacement) for argument in node.arguments]
    if node.operation in _MIRRORED:
        return build_comparison(node.operation, *arguments)
    if node.operation == "+":
        return add_nodes(arguments)
    if node.operation == "where":
        return build_piecewise([arguments[1], arguments[0], arguments[2]])
    if node.operation == "-":
        return negate_node(*arguments)
    if node.operation not in ("*", "/"):
        return Call(node.operation, tuple(arguments))
    combine = multiply_nodes if node.operation == "*" else divide_nodes
    if _is_negative(arguments[0]):  # -a*b reads better than (-a)*b.
        return negate_node(combine(negate_node(arguments[0]), arguments[1]))
    return combine(*arguments)


def _is_negative(node: Node) -> bool:
    return node.operation == "-" if isinstance(node, Call) else isinstance(node, float) and node < 0


def find_reachable(graph: Mapping[str, Iterable[str]], start_names: Iterable[str]) -> set[str]:
    """Return `start_names` and every name reachable from them in `graph`."""
    visited_names = set(stack := list(start_names))
    while stack:
        new_names = set(graph.get(stack.pop(), ())) - visited_names
        visited_names |= new_names
        stack += new_names
    return visited_names


def find_dependents(formulas: Mapping[str, Node | None], names: Iterable[str]) -> set[str]:
    """Return `names` and every name whose formula in `formulas` depends on them."""
    graph: dict[str, list[str]] = {}
    for name, formula in formulas.items():
        for use in find_names(formula or 0.0):
            graph.setdefault(use.name, []).append(name)
    return find_reachable(graph, names)


def build_operator_call(name: str, arguments: Sequence[Node]) -> Node | None:
    """Return the call of the MathML operator or function `name`, or None if it is unsupported."""
    result = _build_call(name, arguments)
    repeats_arguments = name in ("rem", "quotient") or (name in _COMPARISONS and arguments[2:])
    if result is not None and repeats_arguments:
        validate_node_count(result, f"{name}(...)")
    return result


def _build_call(name: str, arguments: Sequence[Node]) -> Node | None:
    name = {"ceiling": "ceil", "ln": "log", "pow": "power"}.get(name, name)
    match name, list(arguments):
        case "plus", _:
            return add_nodes(arguments)
        case "times", _:
            return multiply_factors(arguments)
        case "minus", [operand]:
            return negate_node(operand)
        case "minus", [operand, second_operand]:
            return subtract_nodes(operand, second_operand)
        case "divide", [numerator, denominator]:
            return divide_nodes(numerator, denominator)
        case "power", [base, exponent]:
            return base if exponent == 1 else Call("^", (base, exponent))
        case "root", [degree, operand]:
            return (
                Call("sqrt", (operand,))
                if degree == 2
                else Call("^", (operand, divide_nodes(1.0, degree)))
            )
        case "log", [operand]:
            return Call("log", (operand,))
        case "log", [operand, base]:
            return divide_nodes(Call("log", (operand,)), Call("log", (base,)))
        case "factorial", [operand]:
            return Call("gamma", (add_nodes([operand, 1.0]),))
        case "quotient", [numerator, denominator]:  # Rounded toward zero.
            ratio = divide_nodes(numerator, denominator)
            return multiply_nodes(Call("sign", (ratio,)), Call("floor", (Call("abs", (ratio,)),)))
        case "rem", [numerator, denominator]:
            magnitudes = Call("abs", (numerator,)), Call("abs", (denominator,))
            return multiply_nodes(Call("sign", (numerator,)), Call("mod", magnitudes))
        case "min" | "max", [first_operand, *other_operands]:
            return Call(name, tuple(arguments)) if other_operands else first_operand
        case "piecewise", [_, *_]:
            return build_piecewise(arguments)
        case _, [_, _, *_] if name in _COMPARISONS:
            return multiply_factors(
                build_comparison(_COMPARISONS[name], *pair) for pair in pairwise(arguments)
            )
        case _, [operand] if name in _RECIPROCALS:
            return divide_nodes(1.0, Call(_RECIPROCALS[name], (operand,)))
        case _, [operand] if name.startswith("arc") and name[3:] in _RECIPROCALS:
            return Call(f"a{_RECIPROCALS[name[3:]]}", (divide_nodes(1.0, operand),))
        case _, [operand] if ALIASES.get(name, name) in _COMMON_FUNCTIONS:
            return Call(ALIASES.get(name, name), (operand,))
    return _build_logical_call(name, [*map(_to_boolean, arguments)])


def _build_logical_call(name: str, booleans: list[Node]) -> Node | None:
    match name, booleans:
        case "and", _:
            return multiply_factors(booleans)
        case "or", _:
            return Call("max", tuple(booleans)) if len(booleans) > 1 else add_nodes(booleans)
        case "xor", _:
            return reduce(lambda a, b: Call("abs", (subtract_nodes(a, b),)), booleans or [0.0])
        case "not", [operand]:
            return subtract_nodes(1.0, operand)
        case "implies", [operand, second_operand]:
            return Call("max", (subtract_nodes(1.0, operand), second_operand))
    return None


def _to_boolean(node: Node) -> Node:
    """Return `node` as an expression that is 0 or 1. Any nonzero number is true."""

    def is_boolean(node: Node) -> bool:
        if not isinstance(node, Call):
            return node in (0, 1)
        if node.operation == "+":  # Perhaps a `not`.
            complement = subtract_nodes(1.0, node)
            return 1.0 in node.arguments and len(node.arguments) == 2 and is_boolean(complement)
        is_compound = node.operation in ("*", "max") and all(map(is_boolean, node.arguments))
        return is_compound or node.operation in _MIRRORED

    return node if is_boolean(node) else Call("!=", (node, 0.0))


def build_piecewise(operands: Sequence[Node]) -> Node:
    """Return the conditional for `operands`: value, condition, ..., and an optional default."""
    result = operands[-1] if len(operands) % 2 else math.nan
    for value, condition in reversed([*zip(operands[::2], operands[1::2], strict=False)]):
        if isinstance(condition, float):
            result = value if condition else result
        elif (value, result) == (1, 0):
            result = _to_boolean(condition)
        else:
            result = Call("where", (condition, value, result))
    return result


def build_comparison(symbol: str, left: Node, right: Node) -> Node:
    """Return `left symbol right`, with time isolated on the left if possible, to split steps."""
    terms = get_signed_terms(subtract_nodes(left, right))
    signs = [sign for sign, term in terms if term == TIME]
    if len(signs) != 1:
        if isinstance(left, float) and isinstance(right, float):
            return float(_PREDICATES[symbol](left, right))
        return Call(symbol, (left, right))
    threshold = add_nodes(
        negate_node(term) if sign == signs[0] else term for sign, term in terms if term != TIME
    )
    return Call(symbol if signs[0] > 0 else _MIRRORED[symbol], (TIME, threshold))


def parse_petab_formula(text: str, location: str) -> Node:
    """Parse a formula or a cell of a PEtab table. `location` names it in error messages."""
    return parse_formula(text, location, build_operator_call)


def format_expression(node: Node, format_name: Callable[[str], str]) -> str:
    """Return `node` as equation text with minimal brackets. `format_name` formats each name."""
    comparison_precedence, sum_precedence, product_precedence, power_precedence, atom_precedence = (
        range(5)
    )

    def format_operand(node: Node, min_precedence: int) -> str:
        text, precedence = format_node(node)
        return text if precedence >= min_precedence else f"({text})"

    def format_node(node: Node) -> tuple[str, int]:
        if isinstance(node, Name):
            return format_name(node.name), atom_precedence
        if not isinstance(node, Call):
            if not math.isfinite(node):
                return f"{0 if math.isnan(node) else 1 if node > 0 else -1}/0", sum_precedence
            return format_number(node), sum_precedence if node < 0 else atom_precedence
        symbol, operands = node
        if symbol.isidentifier():
            arguments = ", ".join(
                format_operand(argument, comparison_precedence) for argument in operands
            )
            return f"{symbol}({arguments})", atom_precedence
        if symbol in ("+", "-"):
            terms = [
                (-sign, -term) if isinstance(term, float) and term < 0 else (sign, term)
                for sign, term in get_signed_terms(node)
            ]
            if terms[0][0] < 0 < terms[-1][0] and isinstance(terms[-1][1], float):
                terms.insert(0, terms.pop())  # 1 - x
            text = "".join(
                f" {'+-'[sign < 0]} {format_operand(term, product_precedence)}"
                for sign, term in terms
            )
            return text[3:] if terms[0][0] > 0 else f"-{text[3:]}", sum_precedence
        if symbol == "^":
            return (
                f"{format_operand(operands[0], atom_precedence)}^"
                f"{format_operand(operands[1], atom_precedence)}",
                power_precedence,
            )
        if symbol in ("*", "/"):
            return (
                f"{format_operand(operands[0], product_precedence)}{symbol}"
                f"{format_operand(operands[1], power_precedence)}",
                product_precedence,
            )
        return (
            f"{format_operand(operands[0], sum_precedence)} {symbol} "
            f"{format_operand(operands[1], sum_precedence)}",
            comparison_precedence,
        )

    return format_node(node)[0]


def format_number(value: float) -> str:
    """Return the shortest text that round-trips `value`, without a trailing ".0"."""
    return repr(value + 0.0).removesuffix(".0")
