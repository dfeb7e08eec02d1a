"""Parses statements into lines of expression trees, and validates the equation language."""

import ast
import difflib
import math
import re
from collections.abc import Collection
from functools import lru_cache
from typing import NoReturn, TypeGuard

from gajax.equations.algebra import Relation, negate_node
from gajax.equations.explicit_form import SIGNAL, to_explicit_form
from gajax.equations.expression import Call, Line, Name, Node, find_names, get_signed_terms
from gajax.equations.functions import (
    ALIASES,
    DISTRIBUTIONS,
    FUNCTIONS,
    OPERATIONS,
    SPECIAL_FUNCTIONS,
)
from gajax.equations.jumps import STEADY, create_jump_line
from gajax.equations.suggestions import FOREIGN_FUNCTIONS
from gajax.equations.tokens import Statement, split_statements, truncate_text

MAX_NESTING = 100
MAX_LAG = 100_000

_SYMBOLS: dict[type, str] = {
    ast.Mult: "*",
    ast.Div: "/",
    ast.Pow: "^",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
    ast.Eq: "==",
    ast.NotEq: "!=",
}


@lru_cache(maxsize=128)
def parse_equation(
    text: str, columns: tuple[str, ...] = (), at_rest: bool = False
) -> tuple[tuple[Line, ...], str | None]:
    """Return the lines of `text`, and the name of its sample index (usually k) or None.

    `columns` determines whether gamma(t - d) is a function or a delayed input, and which name an
    unsolved form is solved for. `at_rest` starts the states generated for that form at zero.
    """
    statements = split_statements(text)
    parser = _StatementParser(statements, columns)
    items = [parser.parse_line(statement) for statement in statements]
    lines = [item for item in items if isinstance(item, Line)]
    if parser.needs_rewriting or len(lines) < len(items):
        lines = to_explicit_form(items, columns, at_rest)
    return tuple(lines), parser.index


class _StatementParser:
    """Parses statements in order. The first name in square brackets becomes the sample index."""

    index: str | None = None

    def __init__(self, statements: list[Statement], columns: Collection[str]) -> None:
        self.has_samples = any("[" in statement.python_tokens for statement in statements)
        self.needs_rewriting = any(name.endswith(".real") for name in columns)
        self.columns, self.variables = columns, set(columns)
        for statement in statements:
            self.statement = statement
            names = [x for x in ast.walk(statement.left) if isinstance(x, ast.Name)]
            words = [self.get_name(name).rstrip("'") for name in names]
            if "dt" in words:
                words = [word[1:] for word in words if word.startswith("d") and word != "dt"]
            self.variables.update(words)

    def parse_line(self, statement: Statement) -> Line | Relation:
        self.statement, self.lead, self.is_start = statement, 0, False
        left = self.parse_left_side(statement.left)
        if statement.condition or statement.relation in ("+=", "-="):
            return self.parse_jump(left, statement)
        noise = self.parse_distribution(statement.right) if statement.relation == "~" else None
        if noise and (left is None or left.endswith("'") or self.is_start):
            self.raise_error(
                "Only an output or a parameter has a distribution. Assign any other expression to "
                "a name, as in y(0) = y0; y0 ~ normal(1, 0.1),"
            )
        if left is None:
            samples = [x for x in ast.walk(statement.left) if isinstance(x, ast.Subscript)]
            self.lead = max(
                [0, *(self.parse_index_offset("y", child.slice, 0)[0] for child in samples)]
            )
            terms = self.parse_expression(statement.left, 0)
            return Relation(
                terms, self.parse_expression(statement.right, 0), statement.text, self.lead
            )
        if noise:
            return Line("noise", left, noise, statement.text, self.lead)
        if self.is_start:
            return Line("start", left, self.parse_initial_value(statement.right), statement.text)
        expression = self.parse_expression(statement.right, 0)
        if left.endswith("'"):
            return Line("rate", left[:-1], expression, statement.text)
        return Line("value", left, expression, statement.text, self.lead)

    def parse_jump(self, left: str | None, statement: Statement) -> Line:
        if left is None or self.is_start or statement.relation == "~":
            self.raise_error("Only a state can jump, as in A += dose or x = 0 when t >= 5,")
        condition = self.parse_expression(statement.condition, 0) if statement.condition else None
        value = self.parse_expression(statement.right, 0)
        return create_jump_line(left, statement.relation, value, condition, statement.text)

    def parse_initial_value(self, node: ast.expr) -> Node:
        match node:
            case ast.Call(ast.Name() as name, [guess]) if self.get_name(name) == STEADY:
                if STEADY not in self.variables:
                    return Call(STEADY, (self.parse_expression(guess, 0),))
        return self.parse_expression(node, 0)

    def parse_left_side(self, node: ast.expr) -> str | None:
        """Return the name or first derivative that `node` assigns, or None if it must be solved."""
        match node:
            case ast.Name() if not self.get_name(node).endswith("''"):
                return self.get_name(node)
            case ast.BinOp(numerator, ast.Div(), ast.Call(denominator, [ast.Constant(0)])):
                self.is_start = True
                if name := self.parse_derivative(numerator, denominator):
                    return name
                self.is_start = False
            case ast.BinOp(numerator, ast.Div(), denominator):
                return self.parse_derivative(numerator, denominator)
            case ast.Call(ast.Name() as name, [ast.Name() as argument]):
                if self.get_name(name) in FUNCTIONS.keys() - SPECIAL_FUNCTIONS:
                    self.raise_error(
                        f"Solve for {self.get_name(argument)}, or add a column that contains this "
                        "expression,"
                    )
                if self.get_name(argument) == "k":
                    self.raise_error(f"Write {self.get_name(name)}[k], with square brackets,")
                return self.parse_left_side(name)
            case ast.Subscript(ast.Name() as name, ast.Constant(0)) | ast.Call(
                ast.Name() as name, [ast.Constant(0)]
            ):
                self.is_start = True
                return self.get_name(name)
            case ast.Subscript(ast.Name() as name, index_node):
                if not isinstance(index_node, ast.Constant):
                    self.lead, parameter = self.parse_index_offset(
                        self.get_name(name), index_node, 0
                    )
                    if parameter is None and self.lead >= 0 and "'" not in self.get_name(name):
                        return self.get_name(name)
                self.raise_error(
                    "A sample on the left is y[0], y[k] or a later one, such as y[k+1],"
                )
        return None

    def parse_derivative(self, numerator: ast.expr, denominator: ast.expr) -> str | None:
        """Return "y'" for dy/dt or dy(t)/dt, or None for any other quotient."""
        if isinstance(numerator, ast.Call) and [*map(type, numerator.args)] == [ast.Name]:
            numerator = numerator.func
        if not (isinstance(numerator, ast.Name) and isinstance(denominator, ast.Name)):
            return None
        is_rate = self.get_name(denominator) == "dt" and self.get_name(numerator)[:-1].startswith(
            "d"
        )
        return f"{self.get_name(numerator)[1:]}'" if is_rate else None

    def parse_rate_term(
        self, numerator: ast.expr, denominator: ast.expr, depth: int
    ) -> Node | None:
        """Parse a product that ends in dy/dt, which Python groups as (m*dy)/dt, or return None."""
        if isinstance(numerator, ast.UnaryOp) and isinstance(numerator.op, ast.USub):
            operand = self.parse_rate_term(numerator.operand, denominator, depth)
            return operand and negate_node(operand)
        if isinstance(numerator, ast.BinOp) and isinstance(numerator.op, ast.Mult):
            operand = self.parse_rate_term(numerator.right, denominator, depth)
            return operand and Call("*", (self.parse_expression(numerator.left, depth), operand))
        name = self.parse_derivative(numerator, denominator)
        # A difference equation may well divide a parameter dx by a step dt.
        if name is None or self.has_samples or {"dt", f"d{name[:-1]}"} & self.variables:
            return None
        return self.create_name(name) if name[:-1] in self.variables else None

    def parse_distribution(self, node: ast.expr) -> Call | None:
        """Parse the distribution after a ~. Return None for an ordinary expression, as in R."""
        if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Name)):
            return None
        name = self.get_name(node.func)
        if name in DISTRIBUTIONS:
            self.validate_argument_count(name, len(node.args), len(DISTRIBUTIONS[name]))
            return Call(name, tuple(self.parse_expression(argument, 1) for argument in node.args))
        is_function = name in OPERATIONS or name in ALIASES or name in FOREIGN_FUNCTIONS
        if (is_function and (name, len(node.args)) != ("gamma", 2)) or name in self.variables:
            return None
        signatures = ", ".join(
            f"{distribution}({', '.join(DISTRIBUTIONS[distribution])})"
            for distribution in DISTRIBUTIONS
        )
        self.raise_error(f"{name!r} is not a function or one of the distributions {signatures},")

    def parse_expression(self, node: ast.expr, depth: int) -> Node:
        if depth > MAX_NESTING:
            self.raise_error(
                f"Define subexpressions on separate lines: nesting is limited to {MAX_NESTING}"
            )
        depth += 1
        match node:
            case ast.Constant(float() as number):
                return number
            case ast.Constant(complex() as number):
                self.needs_rewriting = True
                return Call("j", (number.imag,))
            case ast.Name():
                name = self.get_name(node)
                return math.pi if name in ("pi", "π") else self.create_name(name)
            case ast.BinOp(numerator, ast.Div(), denominator) if rate := self.parse_rate_term(
                numerator, denominator, depth
            ):
                return rate
            case ast.UnaryOp(sign, operand):
                parsed_operand = self.parse_expression(operand, depth)
                return negate_node(parsed_operand) if isinstance(sign, ast.USub) else parsed_operand
            case ast.BinOp(_, ast.Add() | ast.Sub()):
                return self.parse_sum(node, depth)
            case ast.BinOp(left, symbol, right) | ast.Compare(left, [symbol], [right]):
                operands = self.parse_expression(left, depth), self.parse_expression(right, depth)
                return Call(_SYMBOLS[type(symbol)], operands)
            case ast.List():
                self.raise_error("Group with parentheses, not square brackets,")
            case ast.Compare():
                self.raise_error("Write a < x < b as (a < x)*(x < b)")
            case ast.Subscript(ast.Name() as name, index_node):
                return self.parse_sample(self.get_name(name), index_node, depth)
            case ast.Call(ast.Name() as name, arguments):
                return self.parse_call(self.get_name(name), arguments, depth)
        self.raise_error(
            "Unexpected comma, asterisk or bracket (the decimal separator is a point: 0.5)"
        )

    def parse_sum(self, node: ast.expr, depth: int) -> Node:
        # Iterate instead of recursing, as a filter may have hundreds of terms.
        terms = []
        while isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub):
            term = self.parse_expression(node.right, depth)
            terms.append(negate_node(term) if isinstance(node.op, ast.Sub) else term)
            node = node.left
        return Call("+", (self.parse_expression(node, depth), *reversed(terms)))

    def parse_sample(self, name: str, index_node: ast.expr, depth: int) -> Node:
        if self.is_start:
            if not (isinstance(index_node, ast.Constant) and index_node.value == 0):
                self.raise_error(f"An initial value can read only the first row, {name}[0],")
            return Name(name, timed=True)
        if isinstance(index_node, ast.Constant):
            self.raise_error(
                f"{name}[...] requires a sample index such as k-1. Name parameters {name}0, "
                f"{name}1,"
            )
        shift, parameter = self.parse_index_offset(name, index_node, depth)
        lag = self.lead - shift
        if lag < 0 and parameter is None:
            self.raise_error(f"{name}[{self.index}{shift:+}] refers to a future sample")
        if abs(lag) > MAX_LAG:
            self.raise_error(f"The lag of {name} exceeds the limit of {MAX_LAG:,} samples")
        return Name(name, lag, parameter, timed=True)

    def parse_index_offset(
        self, name: str, index_node: ast.expr, depth: int
    ) -> tuple[int, str | None]:
        """Return the integer shift and the lag parameter of an index: (-2, "n") for k - n - 2."""
        terms = get_signed_terms(self.parse_expression(index_node, depth))
        shift = sum((sign * term for sign, term in terms if isinstance(term, float)), 0.0)
        added_names = [term.name for sign, term in terms if sign > 0 and _is_untimed_name(term)]
        subtracted_names = [
            term.name for sign, term in terms if sign < 0 and _is_untimed_name(term)
        ]
        self.index = self.index or next(iter(added_names), "k")
        other_terms = [
            term for _, term in terms if not isinstance(term, float) and not _is_untimed_name(term)
        ]
        if (
            added_names != [self.index]
            or len(subtracted_names) > 1
            or other_terms
            or not shift.is_integer()
        ):
            source_text = f"{name}[{self.format_source(index_node)}]"
            self.raise_error(
                f"{source_text} is not a sample index. The lag must be an integer or one "
                f"parameter, as in {name}[{self.index}-2] or {name}[{self.index}-n],"
            )
        return int(shift), next(iter(subtracted_names), None)

    def parse_call(self, name: str, nodes: list[ast.expr], depth: int) -> Node:
        arguments = tuple(self.parse_expression(node, depth) for node in nodes)
        operation = ALIASES.get(name, name)
        is_function = name in FUNCTIONS or name in ALIASES
        may_vary = not is_function or (name in SPECIAL_FUNCTIONS and name in self.variables)
        if may_vary and len(arguments) == 1 and (use := self.parse_signal(name, arguments[0])):
            return use
        if is_function:
            self.validate_argument_count(name, len(arguments), OPERATIONS[operation].arity)
            return Call(operation, arguments)
        if name in DISTRIBUTIONS:
            self.raise_error(
                f"A distribution must be the entire right side of ~, as in y ~ {name}(...),"
            )
        if name == STEADY:
            self.raise_error("Write x(0) = steady or x(0) = steady(guess), with nothing else,")
        if name.lower() in FOREIGN_FUNCTIONS:
            self.raise_error(f"For {name}(...) write {FOREIGN_FUNCTIONS[name.lower()]}")
        close_matches = difflib.get_close_matches(name.lower(), FUNCTIONS, 1)
        self.raise_error(
            f"{name!r} is not a function"
            + (f" (did you mean {close_matches[0]}?)" if close_matches else "")
            + f". For a product write {name}*(...); for a past sample, {name}[k-1]. "
            f"The functions are {', '.join(FUNCTIONS)}. This is"
        )

    def parse_signal(self, name: str, argument: Node) -> Node | None:
        """Parse u(t), u(t - delay), u(s), u(z) or an initial value's u(0), or else return None."""
        self.create_name(name)
        if self.is_start:
            return Name(name, timed=True) if argument == 0 else None
        is_variable = name == "e" or not {name, name.lower()}.isdisjoint(self.variables)
        if argument in (Name("s"), Name("z")):
            if self.columns and not is_variable:
                column_list = ", ".join(map(repr, self.columns))
                self.raise_error(
                    f"{name!r} is neither a function nor one of the columns {column_list},"
                )
            left = self.statement.left
            if (
                isinstance(left, ast.Call)
                and self.statement.names[1] != find_names(argument)[0].name
            ):
                self.raise_error("Write both sides in s or in z,")
            self.needs_rewriting = True
            return Call(SIGNAL, (Name(name), argument))
        if name == "t":
            return None
        (sign, time), *delay_terms = get_signed_terms(argument)
        if sign < 0 or time != Name("t"):
            return None
        delay = Call("+", tuple(t if s < 0 else negate_node(t) for s, t in delay_terms))
        return Name(name, delay=delay if delay_terms else None, timed=True)

    def validate_argument_count(self, name: str, argument_count: int, arity: int) -> None:
        if argument_count == arity if arity else argument_count >= 2:
            return
        fix_message = (
            f" Write {name}({', '.join(DISTRIBUTIONS[name])})" if name in DISTRIBUTIONS else ""
        )
        if argument_count > arity > 0 and (
            comma_match := re.search(r"\b\d+,\d+", self.statement.text)
        ):
            fix_message = (
                f" Write {comma_match[0]} with a decimal point, as "
                f"{comma_match[0].replace(',', '.')},"
            )
        elif name == "log" and argument_count == 2:
            fix_message = " For the base b, write log(x)/log(b)"
        message = f"{name}() takes {arity or '2 or more'}, not {argument_count}, arguments"
        self.raise_error(f"{message}.{fix_message}" if fix_message else message)

    def get_name(self, node: ast.Name) -> str:
        return self.statement.names[int(node.id[1:])]

    def create_name(self, name: str) -> Name:
        self.needs_rewriting |= name.endswith("'")
        return Name(name, self.lead)

    def format_source(self, node: ast.expr) -> str:
        for child in ast.walk(node):
            if isinstance(child, ast.Name):
                child.id = self.get_name(child)
        return ast.unparse(node).replace(" ", "")

    def raise_error(self, message: str) -> NoReturn:
        raise ValueError(f"{message} in {truncate_text(self.statement.text)!r}.")


def _is_untimed_name(node: Node) -> TypeGuard[Name]:
    return isinstance(node, Name) and not node.timed
