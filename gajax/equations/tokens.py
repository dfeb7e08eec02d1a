"""Tokenizes equation text into statements that Python's parser can read. No code is executed."""

import ast
import re
from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

from gajax.equations.suggestions import is_operand_end, validate_tokens

MAX_LENGTH = 500_000
RELATIONS = ("=", "~", "+=", "-=")
WHEN = "when"

_TYPESET = str.maketrans(
    {"−": "-", "–": "-", "×": "*", "·": "*", "⋅": "*", "÷": "/", "’": "'", "′": "'", "″": "''"}
    | {"≤": "<=", "≥": ">=", "≠": "!=", "∼": "~", "\ufeff": ""}
)
_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")
_POWER = re.compile("⁻?[⁰¹²³⁴⁵⁶⁷⁸⁹]+")
# Module prefixes and elementwise dots in formulas copied from NumPy or MATLAB.
_DIALECT = re.compile(r"(?<![\w.])(?:np|jnp|numpy|math)\.(?=\w)|(?<![0-9])\.(?=[*/^])")
# d2y/dt2, d^2y/dt^2 and d²y/dt², the last as `_POWER` leaves it.
_LEIBNIZ = re.compile(
    r"\bd(?:\^\((\d)\)|\^?(\d)) ?([^\W\d]\w*)(?:\(t\))? ?/ ?dt(?:\^\((\d)\)|\^?(\d)\b)"
)
_TOKEN = re.compile(
    r"""(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?(?:[ij]\b)?)
      | (?P<name>[^\W\d]\w*'*)
      | `(?P<quoted>[^`\n]+)`'*
      | (?P<symbol>\*\*|[-+<>=!]=|[-+*/^()\[\],<>=~])
      | (?P<end>[;\n\r])
      | (?P<blank>\s|\#[^\n\r]*)
      | (?P<other>.)""",
    re.VERBOSE,
)


class Statement(NamedTuple):
    """One `left = right`. In the syntax trees, the name `_3` refers to `names[3]`."""

    left: ast.expr
    right: ast.expr
    names: list[str]
    text: str
    relation: str  # One of `RELATIONS`.
    python_tokens: list[str]  # The tokens as passed to Python's parser.
    condition: ast.expr | None = None  # What follows `emit_if`.


def split_statements(text: str) -> list[Statement]:
    """Split at line ends and semicolons, except inside brackets or after an operator."""
    if len(text) > MAX_LENGTH:
        raise ValueError(
            f"The equation has {len(text):,} characters, and the limit is {MAX_LENGTH:,}. "
            "Write a model of that size as a gajax.Model, with arrays of parameters."
        )
    text = "`".join(
        fragment if i % 2 else _normalize_notation(fragment)
        for i, fragment in enumerate(text.split("`"))
    )
    groups: list[list[re.Match[str]]] = [[]]
    depth = 0
    for token in _TOKEN.finditer(text):
        depth += (token[0] in ("(", "[")) - (token[0] in (")", "]"))
        if token.lastgroup == "end":
            last_token = groups[-1][-1][0] if groups[-1] else ";"
            is_incomplete = depth > 0 or last_token in "+-**/^" or last_token in RELATIONS
            if token[0] == ";" or not is_incomplete:
                groups.append([])
        elif token.lastgroup != "blank":
            if not groups[-1] and token[0] in "+-*/" and any(groups):
                while not groups[-1]:  # A line that opens with an operator continues the last.
                    groups.pop()
            groups[-1].append(token)
    if not any(groups):
        raise ValueError("The equation is empty. Write one such as 'y = a*x + b'.")
    return [_parse_statement(tokens) for tokens in groups if tokens]


def _normalize_notation(text: str) -> str:
    text = _DIALECT.sub("", text.translate(_TYPESET))
    text = _POWER.sub(lambda power: f"^({power[0].translate(_SUPERSCRIPTS)})", text)
    return _LEIBNIZ.sub(_to_prime_notation, text)


def _to_prime_notation(derivative: re.Match[str]) -> str:
    numerator_order, denominator_order = (
        derivative[1] or derivative[2],
        derivative[4] or derivative[5],
    )
    return (
        derivative[3] + "'" * int(numerator_order)
        if numerator_order == denominator_order
        else derivative[0]
    )


def _parse_statement(tokens: list[re.Match[str]]) -> Statement:
    text = " ".join(tokens[0].string[tokens[0].start() : tokens[-1].end()].split())
    # `emit_if` starts a condition only after an operand, where a name would be invalid.
    when_indices = (i for i, token in enumerate(tokens) if token[0] == WHEN and i)
    when_index = next((i for i in when_indices if is_operand_end(tokens[i - 1])), len(tokens))
    for clause_tokens in (tokens[:when_index], tokens[when_index + 1 :]):
        validate_tokens(clause_tokens, truncate_text(text))
    # Placeholders allow `lambda` as a name, and prevent Python's Unicode normalization of µ.
    names: list[str] = []
    python_tokens = []
    for index, token in enumerate(tokens):
        if token.lastgroup in ("name", "quoted") and index != when_index:
            python_tokens.append(f"_{len(names)}")
            names.append(token[0].replace("`", ""))
        elif token.lastgroup == "number":
            python_tokens.append(repr(float(token[0].rstrip("ij"))) + "j" * (token[0][-1] in "ij"))
        else:
            python_tokens.append("**" if token[0] == "^" else token[0])
    relation_indices = [
        i for i, python_token in enumerate(python_tokens) if python_token in RELATIONS
    ]
    if len(relation_indices) != 1 or relation_indices[0] > when_index:
        raise ValueError(
            f"{truncate_text(text)!r} requires exactly one '=', as in 'y = a*x + b'. Separate "
            "lines with ';', and compare with '=='."
        )
    relation_index = relation_indices[0]
    left, right = (
        _parse_tokens(python_tokens[:relation_index], text),
        _parse_tokens(python_tokens[relation_index + 1 : when_index], text),
    )
    condition = (
        _parse_tokens(python_tokens[when_index + 1 :], text)
        if when_index < len(python_tokens)
        else None
    )
    return Statement(
        left, right, names, text, python_tokens[relation_index], python_tokens, condition
    )


def _parse_tokens(python_tokens: list[str], text: str) -> ast.expr:
    try:
        return ast.parse(" ".join(python_tokens), mode="eval").body
    except SyntaxError as error:
        causes = {"clos|match": "its brackets are unbalanced", "nested": "its nesting is too deep"}
        matching_causes = (
            cause for pattern, cause in causes.items() if re.search(pattern, error.msg)
        )
        cause = next(matching_causes, "an operator is missing an operand")
        raise ValueError(f"Cannot read {truncate_text(text)!r}: {cause}.") from None
    except RecursionError, MemoryError:
        raise ValueError(
            f"{truncate_text(text)!r} is too long for one line. Define subexpressions on separate "
            "lines."
        ) from None


def truncate_text(text: str) -> str:
    """Return `text` truncated to 120 characters, for error messages."""
    return text if len(text) <= 120 else f"{text[:117]}..."


def sort_by_source_order(names: Iterable[str], text: str) -> tuple[str, ...]:
    """Return `names` in order of first occurrence in `text`, followed by those that it lacks."""
    indices: dict[str, int] = {}
    for _, _, statement_names, _, relation, python_tokens, _ in split_statements(text):
        # Skip a simple left side, as in y(x) or dy/dt, and function names.
        relation_index = python_tokens.index(relation)
        start = (
            0 if {"+", "-", "*"}.intersection(python_tokens[:relation_index]) else relation_index
        )
        for python_token, next_token in pairwise([*python_tokens[start:], ""]):
            if python_token[0] == "_" and next_token != "(":
                indices.setdefault(statement_names[int(python_token[1:])], len(indices))
    return tuple(sorted(names, key=lambda name: indices.get(name, len(indices))))
