"""Formats an equation's source text with numbers substituted for its parameters."""

import re
from collections.abc import Mapping, Sequence

from gajax.equations.explicit_form import is_implicit_initial_value
from gajax.equations.tokens import RELATIONS, WHEN, Statement, split_statements

_SPACED_TOKENS = {"+", "-", "<", "<=", ">", ">=", "==", "!=", WHEN, *RELATIONS}
_OPERAND_PREFIXES = {*_SPACED_TOKENS, "*", "/", "^", "(", "[", ","}


def substitute_numbers(text: str, numbers: Mapping[str, float]) -> str:
    """Return `text` with `numbers` substituted, adding a line for each implicit initial value."""
    statements = split_statements(text)
    # Drop the prior of a parameter that is replaced by a number.
    retained_statements = [
        s for s in statements if not (s.relation == "~" and s.names[0] in numbers)
    ]
    source_names = {word for statement in statements for word in statement.names}
    starts = [
        name for name in numbers if is_implicit_initial_value(name) and name not in source_names
    ]
    lines = [
        _join_tokens(_substitute_tokens(statement, numbers)) for statement in retained_statements
    ]
    return "\n".join(
        [*lines, *(f"{_format_name(n[:-3])}(0) = {_format_number(numbers[n])}" for n in starts)]
    )


def _substitute_tokens(statement: Statement, numbers: Mapping[str, float]) -> list[str]:
    tokens: list[str] = []
    for token, next_token in zip(
        statement.python_tokens, [*statement.python_tokens[1:], ""], strict=True
    ):
        if token[0] == "_":
            word = statement.names[int(token[1:])]
            if word not in numbers or next_token in ("(", "["):
                tokens.append(_format_name(word))
            elif numbers[word] >= 0:
                tokens.append(_format_number(numbers[word]))
            elif next_token == "**":
                tokens.append(f"({_format_number(numbers[word])})")
            else:
                sign = tokens.pop() if tokens[-1:] in (["+"], ["-"]) else "+"
                is_first = not tokens or tokens[-1] in _OPERAND_PREFIXES
                tokens += ["-"] if sign == "+" else [] if is_first else ["+"]
                tokens.append(_format_number(-numbers[word]))
        elif token[0].isdigit():
            tokens.append(_format_number(float(token.rstrip("j"))) + "j" * token.endswith("j"))
        else:
            tokens.append("^" if token == "**" else token)
    return tokens


def _join_tokens(tokens: Sequence[str]) -> str:
    fragments, depth = [], 0
    for previous_token, token in zip(["(", *tokens], tokens, strict=False):
        depth += (token == "[") - (token == "]")
        is_spaced = (
            token in _SPACED_TOKENS and previous_token not in _OPERAND_PREFIXES and not depth
        )
        fragments.append(f" {token} " if is_spaced else ", " if token == "," else token)
    return "".join(fragments)


def _format_number(value: float) -> str:
    return str(int(value)) if float(value).is_integer() and abs(value) < 1e16 else str(float(value))


def _format_name(word: str) -> str:
    name = word.rstrip("'")
    return word if re.fullmatch(r"[^\W\d]\w*", name) else f"`{name}`{word[len(name) :]}"
