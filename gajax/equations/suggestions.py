"""Error messages that suggest gajax syntax for other languages' and typeset notation."""

import math
import re
from collections.abc import Sequence
from itertools import pairwise, takewhile

from gajax.equations.functions import ALIASES, FUNCTIONS, SPECIAL_FUNCTIONS

_WHERE_HINT = "where(condition, if true, if false)"
_LOGIC_HINT = "products and sums of comparisons, such as (a < x)*(x < b)"
_RESET_HINT = "a reset such as v = 0 when v > 1"
FOREIGN_FUNCTIONS = {
    **dict.fromkeys(["if", "iif", "ifelse", "if_else", "piecewise"], _WHERE_HINT),
    **dict.fromkeys(["heaviside", "step", "unitstep"], "(x >= 0)"),
    **dict.fromkeys(["factorial", "fact"], "gamma(n + 1)"),
    **dict.fromkeys(["expit", "logistic", "inv_logit", "plogis"], "sigmoid(x)"),
    **dict.fromkeys(["gammaln", "loggamma"], "lgamma(x)"),
    **{"relu": "max(x, 0)", "square": "x^2", "cbrt": "x^(1/3)", "lg": "log10(x)"},
    **{"cot": "1/tan(x)", "sec": "1/cos(x)", "coth": "1/tanh(x)", "sech": "1/cosh(x)"},
    **{"logit": "log(p/(1 - p))", "besselj": "j0(x) or j1(x)"},
}
_FOREIGN_SYMBOLS = {
    "?": _WHERE_HINT,
    "&": _LOGIC_HINT,
    "|": f"abs(x), or {_LOGIC_HINT}",
    "%": "mod(x, n), or 0.05 for 5%",
    "√": "sqrt(x)",
    "!": "gamma(n + 1)",
    "{": "parentheses",
    "\\": "plain text such as (a + b)/c, not LaTeX",
}
_CONDITIONAL_PATTERNS = [
    re.compile(r"(?P<yes>.+?) if (?P<test>.+?) else (?P<no>.+)"),
    re.compile(r"(?P<test>.+?) ?\? ?(?P<yes>.+?) ?: ?(?P<no>.+)"),
]
_JOINED_PI = re.compile(r"π[^\W\d_]{1,2}")  # But Δπ, π0 and πmax are names.

Token = re.Match[str]


def validate_tokens(tokens: Sequence[Token], text: str) -> None:
    """Raise ValueError, with a suggested fix, if the `tokens` of statement `text` are invalid."""
    for index, token in enumerate(tokens):
        if error := (index and _find_adjacency_error(index, tokens, text)) or _find_token_error(
            token, text
        ):
            cause, fix_message = error
            raise ValueError(f"{cause} in {text!r}. {fix_message}.")


def _find_token_error(token: Token, text: str) -> tuple[str, str] | None:
    word = token[0]
    if token.lastgroup == "name" and re.search("[¼-¾⅐-⅞ⁿ]", word):
        return f"{word!r} contains a fraction or a power", "Write it with / or ^"
    if token.lastgroup == "name" and _JOINED_PI.fullmatch(word):
        return f"An operator is missing at {word!r}", f"Write {_format_product([word])}"
    if token.lastgroup == "number" and math.isinf(float(word.rstrip("ij"))):
        return f"The number {word[:30]} is too large", "The limit is 1e308"
    if token.lastgroup != "other":
        return None
    if word in _FOREIGN_SYMBOLS:
        spelling = _suggest_where_call(text) if word == "?" else _FOREIGN_SYMBOLS[word]
        return f"{word!r} is not allowed", f"Write {spelling}"
    return f"{word!r} is not allowed", (
        "An equation contains numbers, names, brackets, + - * / ^ and comparisons. Put any other "
        "name in backticks: `Flow (l/s)`"
    )


def _find_adjacency_error(index: int, tokens: Sequence[Token], text: str) -> tuple[str, str] | None:
    previous, token = tokens[index - 1], tokens[index]
    if (previous[0], token[0]) == ("terms", "(") and _get_source_text(
        tokens[index : index + 3]
    ) != "(t)":
        return "terms(...) is a placeholder for candidate terms", (
            "Call gajax.discover instead of fit"
        )
    if not _is_operator_missing(previous, token):
        return None
    if "if" in (previous[0], token[0]):
        has_else = any(item[0] == "else" for item in tokens)
        return (
            "'if' is not supported"
        ), f"Write {_suggest_where_call(text)}" + f", or {_RESET_HINT}" * (not has_else)
    if (index, previous[0]) == (1, "when"):
        return "The condition must follow the assignment", f"Write {_RESET_HINT}"
    if logic_keywords := {previous[0], token[0]} & {"and", "or", "not"}:
        return f"{min(logic_keywords)!r} is not supported", f"Write {_LOGIC_HINT}"
    if previous[0] in ALIASES or (
        previous[0] in FUNCTIONS and previous[0] not in SPECIAL_FUNCTIONS
    ):
        return "A function call requires parentheses", f"Write {previous[0]}({token[0]})"
    power_match = re.search(r"\b([a-z]{3,4})\^\(?(\d)\)?$", token.string[: token.start()][-12:])
    if power_match and power_match[1] in FUNCTIONS:
        return (
            "The exponent must follow the parentheses"
        ), f"Write {power_match[1]}(x)^{power_match[2]}"
    pairs = takewhile(lambda pair: _is_operator_missing(*pair), pairwise(tokens[index - 1 :]))
    adjacent_tokens = [previous, *(next_token for _, next_token in pairs)]
    words = [item[0] for item in adjacent_tokens]
    if all(word.isdigit() for word in words):
        return f"{_get_source_text(adjacent_tokens)!r} is not one number", f"Write {''.join(words)}"
    return f"An operator is missing at {_get_source_text(adjacent_tokens)!r}", (
        f"For a product write {_format_product(words)}; put a name with spaces in backticks"
    )


def is_operand_end(token: Token) -> bool:
    """Return whether `token` ends an operand, so that an operator must follow."""
    return token.lastgroup != "symbol" or token[0] in ")]"


def _is_operator_missing(previous: Token, token: Token) -> bool:
    is_operand_start = token.lastgroup not in ("symbol", "other") or (
        token[0] == "(" and previous.lastgroup in ("number", "symbol")
    )
    return is_operand_end(previous) and is_operand_start


def _get_source_text(tokens: Sequence[Token]) -> str:
    return tokens[0].string[tokens[0].start() : tokens[-1].end()]


def _format_product(words: Sequence[str]) -> str:
    factors = (factor for word in words for factor in re.split("(π)", word) if factor)
    return "*".join("pi" if factor == "π" else factor for factor in factors)


def _suggest_where_call(text: str) -> str:
    """Return the where(...) call for a right side that is one conditional, or else a template."""
    right_side = re.split("[=~]", text, maxsplit=1)[-1].strip()
    for match in filter(None, (pattern.fullmatch(right_side) for pattern in _CONDITIONAL_PATTERNS)):
        operands = match.group("test", "yes", "no")
        is_nested = re.search(r"\?| if |\.\.\.", "".join(operands))
        if not is_nested and all(operand.count("(") == operand.count(")") for operand in operands):
            return f"where({', '.join(operands)})"
    return _WHERE_HINT
