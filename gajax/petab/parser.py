"""Parses the formulas in PEtab's tables, with the precedence of PEtab's grammar."""

import math
import re
from collections.abc import Callable, Sequence

from gajax.equations.algebra import add_nodes, negate_node
from gajax.equations.expression import Name, Node
from gajax.equations.tokens import truncate_text

_TOKEN = re.compile(
    r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|[A-Za-z_]\w*|&&|\|\||\*\*|[<>=!]=|\S", re.ASCII
)
_LITERALS = {"inf": math.inf, "true": 1.0, "false": 0.0}  # Reserved in any letter case.
# Left-associative operators with their MathML names, from the lowest precedence to the highest.
_BINARY_OPERATORS = (
    {"&&": "and", "||": "or"},
    {"<": "lt", "<=": "leq", ">": "gt", ">=": "geq", "==": "eq", "!=": "neq"},
    {"+": "plus", "-": "minus"},
    {"*": "times", "/": "divide"},
)
_UNARY_OPERATORS = {"+": "plus", "-": "minus", "!": "not"}

# Builds the call of a MathML operator, or returns None if there is no such operator.
BuildCall = Callable[[str, Sequence[Node]], Node | None]


def parse_formula(text: str, location: str, build_call: BuildCall) -> Node:
    """Return the expression tree of `text`. `location` names it in error messages."""
    parser = _Parser(text, location, build_call)
    try:
        node = parser.parse_binary()
        parser.expect_token("")
    except SyntaxError, RecursionError:
        raise ValueError(
            f"{location} is {truncate_text(text)!r}, which is not a formula. It may contain "
            "numbers, ids, brackets, + - * / ^, comparisons and PEtab's functions."
        ) from None
    return node


class _Parser:
    """A recursive-descent parser. `tokens` is a stack, whose bottom is "" for the end."""

    def __init__(self, text: str, location: str, build_call: BuildCall) -> None:
        self.text, self.location, self.build_call = text, location, build_call
        self.tokens = ["", *reversed(_TOKEN.findall(text))]

    def accept_token(self, *symbols: str) -> str | None:
        return self.tokens.pop() if self.tokens[-1] in symbols else None

    def expect_token(self, symbol: str) -> None:
        if self.accept_token(symbol) is None:
            raise SyntaxError

    def apply_operator(self, name: str, *arguments: Node) -> Node:
        if (result := self.build_call(name, arguments)) is None:
            raise ValueError(
                f"{self.location} uses {name}() with {len(arguments)} arguments, which gajax "
                f"cannot translate: {truncate_text(self.text)!r}."
            )
        return result

    def parse_binary(self, precedence: int = 0) -> Node:
        if precedence == len(_BINARY_OPERATORS):
            return self.parse_unary()
        operators, terms = _BINARY_OPERATORS[precedence], [self.parse_binary(precedence + 1)]
        while symbol := self.accept_token(*operators):
            operand = self.parse_binary(precedence + 1)
            if symbol in "+-":  # One flat sum, so that a long one takes linear time.
                terms.append(operand if symbol == "+" else negate_node(operand))
            else:
                terms = [self.apply_operator(operators[symbol], *terms, operand)]
        return add_nodes(terms) if terms[1:] else terms[0]

    def parse_unary(self) -> Node:
        if symbol := self.accept_token(*_UNARY_OPERATORS):
            return self.apply_operator(_UNARY_OPERATORS[symbol], self.parse_unary())
        base = self.parse_primary()
        return (
            self.apply_operator("power", base, self.parse_unary())
            if self.accept_token("^", "**")
            else base
        )

    def parse_primary(self) -> Node:
        if self.accept_token("("):
            node = self.parse_binary()
            self.expect_token(")")
            return node
        if not re.match(r"\w|\.\d", self.tokens[-1], re.ASCII):
            raise SyntaxError
        token = self.tokens.pop()
        if not token.isidentifier():
            return float(token)
        if not self.accept_token("("):
            return _LITERALS.get(token.lower(), Name(token))
        arguments = [self.parse_binary()]
        while self.accept_token(","):
            arguments.append(self.parse_binary())
        self.expect_token(")")
        return self.apply_operator(token.lower(), *arguments)
