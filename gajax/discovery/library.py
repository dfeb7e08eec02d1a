"""The candidate terms of each terms(...), and the equation that a subset of them defines."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gajax.equations import products
from gajax.equations.tokens import truncate_text

MAX_TERMS = 2000
MAX_DEGREE = 12

Subset = tuple[int, ...]  # Term indices in a library, in ascending order.

_DELIMITER = re.compile(r"`[^`\n]*`|(?<![\w.])terms\s*\(|[()\[\],]")
_COMMENT = re.compile(r"(`[^`\n]*`)|#[^\n\r]*")
_NAME = r"(?:[^\W\d]\w*'*|`[^`]*`)"
_ATOM = re.compile(rf"{_NAME}(?:\[[^][]*\]|\((?:[^()]|\([^()]*\))*\))?")
_COLUMN = re.compile(r"([^\W\d]\w*|`[^`]*`)(?:\[[^][]*\])?")  # With any lag.
_LEFT_SIDE = re.compile(r"(?:^|[;\n\r])([^;\n\r=~]*)(?<![<>!])[=~](?!=)")
_EXAMPLE = "terms(x, y, degree=2)"


class TermSum(NamedTuple):
    """The arguments and maximum degree of one terms(...) call."""

    arguments: tuple[str, ...]
    degree: int


class Term(NamedTuple):
    """A candidate product of a sum's arguments."""

    sum_index: int  # The index of its terms(...).
    factors: tuple[int, ...]  # Indices into that sum's arguments; empty for the constant.


class Library:
    """An equation split at each terms(...). Coefficient names avoid `used_names`.

    Each column in `origins` is measured from its value there, in the equation but not in labels.
    """

    def __init__(
        self, text: str, used_names: Collection[str] = (), origins: Mapping[str, float] = {}
    ) -> None:
        if not isinstance(text, str):
            raise ValueError(
                f"discover requires an equation that contains {_EXAMPLE}, not {text!r}."
            )
        self.fragments, self.sums = _split_at_sums(_COMMENT.sub(lambda match: match[1] or "", text))
        term_count = sum(
            math.comb(len(term_sum.arguments) + term_sum.degree, term_sum.degree)
            for term_sum in self.sums
        )
        if term_count > MAX_TERMS:
            raise ValueError(
                f"There are {term_count:,} candidate terms, and the limit is {MAX_TERMS:,}. Reduce "
                "the degree, or split the arguments among several terms(...) and add those."
            )
        self.terms = [
            Term(sum_index, factors)
            for sum_index, (arguments, degree) in enumerate(self.sums)
            for power in range(degree + 1)
            for factors in itertools.combinations_with_replacement(range(len(arguments)), power)
        ]
        self.sum_indices = np.array([term.sum_index for term in self.terms])
        # Whether each sum is simply added to the rest of its line.
        self.is_additive = [
            _is_additive(self.fragments, sum_index) for sum_index in range(len(self.sums))
        ]
        self.origins = origins
        for sum_index, name in self._get_explained_columns().items():
            if name in origins:
                self.fragments[sum_index] = (
                    f"{self.fragments[sum_index].rstrip()} {origins[name]:.15g} + "
                )
        words = {word.casefold() for word in (*used_names, *re.findall(r"\w+", text))}
        self.prefix = "c"
        while any(re.fullmatch(rf"{self.prefix}\d+", word) for word in words):
            self.prefix += "c"

    def __len__(self) -> int:
        return len(self.terms)

    @property
    def prior_penalties(self) -> np.ndarray:
        """-2 ln of each term's prior odds. Every degree of every sum has equal prior mass.

        A degree with many terms is penalized more, as one of many is likely to fit by chance.
        """
        groups = [(term.sum_index, len(term.factors)) for term in self.terms]
        counts = Counter(groups)
        # Break ties between terms that are equal on the data in favor of the lower degree.
        return np.array([2 * math.log(len(counts) * counts[k]) + 0.01 * k[1] for k in groups])

    def get_column_degrees(self) -> dict[str, int]:
        """Return the highest power of each name that is a bare argument, or equals a sum."""
        degrees = dict.fromkeys(self._get_explained_columns().values(), 1)
        for arguments, degree in self.sums:
            for match in filter(None, map(_COLUMN.fullmatch, arguments)):
                name = match[1].strip("`")
                degrees[name] = max(degrees.get(name, 1), degree)
        return degrees

    def _get_explained_columns(self) -> dict[int, str]:
        """Return the left-side name of each sum that is an entire right side, by sum index."""
        columns = {}
        for sum_index, (prefix, suffix) in enumerate(itertools.pairwise(self.fragments)):
            left_side = re.search(rf"(?:^|[;\n\r])\s*{_COLUMN.pattern}\s*=\s*$", prefix)
            if left_side and re.match(r"[ \t]*(?:$|[;\n\r])", suffix):
                columns[sum_index] = left_side[1].strip("`")
        return columns

    def _subtract_origin(self, argument: str) -> str:
        """Return `argument` of terms(...), minus its column's origin if it has one."""
        match = _COLUMN.fullmatch(argument)
        origin = self.origins.get(match[1].strip("`")) if match else None
        return f"{argument} {'-+'[origin < 0]} {abs(origin):.15g}" if origin else argument

    def format_term(self, term_index: int, is_shifted: bool = False) -> str:
        """Return the term at `term_index` as text, such as "x^2*y" or "1"."""
        sum_index, factors = self.terms[term_index]
        arguments = [
            self._subtract_origin(a) if is_shifted else a for a in self.sums[sum_index].arguments
        ]
        arguments = [a if _ATOM.fullmatch(a) else f"({a})" for a in arguments]
        powers = Counter(factors).items()
        return "*".join(arguments[i] + (f"^{n}" if n > 1 else "") for i, n in powers) or "1"

    def format_label(self, term_index: int) -> str:
        """Return a term's text, after its left side if there are several sums: "dx/dt: x*y"."""
        return (
            self.format_term(term_index)
            if len(self.sums) == 1
            else f"{self._sum_labels[self.sum_indices[term_index]]}: {self.format_term(term_index)}"
        )

    @cached_property
    def _sum_labels(self) -> list[str]:
        prefixes = (
            "x".join(self.fragments[: sum_index + 1]) for sum_index in range(len(self.sums))
        )
        left_sides = [_LEFT_SIDE.findall(prefix)[-1].strip() for prefix in prefixes]
        return [
            left_side
            if left_sides.count(left_side) == 1
            else f"{left_side}, sum {left_sides[: i + 1].count(left_side)}"
            for i, left_side in enumerate(left_sides)
        ]

    def get_coefficient_names(self, subset: Subset) -> list[str]:
        """Return the names that `format_equation` gives the coefficients of `subset`."""
        return [f"{self.prefix}{number}" for number in range(1, len(subset) + 1)]

    def format_equation(self, subset: Subset) -> str:
        """Return the equation text with each terms(...) replaced by its terms in `subset`."""
        sums: list[list[str]] = [[] for _ in self.sums]
        for name, term_index in zip(self.get_coefficient_names(subset), subset, strict=True):
            has_factors = self.terms[term_index].factors
            term = (
                f"{name}*{self.format_term(term_index, is_shifted=True)}" if has_factors else name
            )
            sums[self.sum_indices[term_index]].append(term)
        text = self.fragments[0]
        for terms, is_additive, suffix in zip(
            sums, self.is_additive, self.fragments[1:], strict=True
        ):
            prefix = text.rstrip()
            if not terms and is_additive and prefix.endswith("+"):
                text = prefix[:-1].rstrip() + suffix
            else:
                sum_text = " + ".join(terms) or "0"
                text += (sum_text if is_additive else f"({sum_text})") + suffix
        return text.strip()

    def format_traced_equation(self) -> str:
        """Return the equation in which each sum's coefficients and factors are array parameters."""
        calls = (
            f"`{products.FUNCTION_NAME}`(`{'`, `'.join(get_array_names(sum_index))}`, "
            f"{', '.join(map(self._subtract_origin, term_sum.arguments))})"
            for sum_index, term_sum in enumerate(self.sums)
        )
        return "".join(map("".join, itertools.zip_longest(self.fragments, calls, fillvalue="")))

    def count_terms(self, subset: Iterable[int]) -> np.ndarray:
        """Return the number of terms of `subset` in each sum."""
        return np.bincount(self.sum_indices[list(subset)], minlength=len(self.sums))


def get_array_names(sum_index: int) -> tuple[str, str]:
    """Return the parameter names for the coefficients and factors of sum `sum_index`."""
    return f"coefficients of sum {sum_index}", f"factors of sum {sum_index}"


def _is_additive(fragments: Sequence[str], sum_index: int) -> bool:
    prefix, suffix = "x".join(fragments[: sum_index + 1]).rstrip(), fragments[sum_index + 1]
    is_top_level = prefix.count("(") == prefix.count(")")
    operator_match = re.search(r"(\+|~|(?<![<>=!])=)$", prefix)
    return bool(is_top_level and operator_match and not re.match(r"\s*[*/^.×·⋅÷²³]", suffix))


def _split_at_sums(text: str) -> tuple[list[str], list[TermSum]]:
    """Return the fragments of `text` around each terms(...), and the parsed sums."""
    fragments, sums = [], []
    arguments: list[str] = []
    depth = start = 0  # The depth counts from the bracket of a terms(.
    for delimiter in _DELIMITER.finditer(text):
        if delimiter[0].startswith("terms"):
            if depth:
                raise ValueError(
                    f"terms(...) is nested in {truncate_text(text)!r}. Increase the degree instead."
                )
            fragments.append(text[start : delimiter.start()])
            depth, start, arguments = 1, delimiter.end(), []
        elif depth:
            depth += (delimiter[0] in "([") - (delimiter[0] in ")]")
            if not depth or (depth == 1 and delimiter[0] == ","):
                arguments.append(" ".join(text[start : delimiter.start()].split()))
                start = delimiter.end()
            if not depth:
                sums.append(_parse_sum(arguments))
    if depth:
        raise ValueError(
            f"The parenthesis of terms(...) is never closed in {truncate_text(text)!r}."
        )
    if not sums:
        raise ValueError(
            f"{truncate_text(text)!r} has no candidate terms. Add a term library, such as "
            f"{_EXAMPLE}, or call fit."
        )
    return [*fragments, text[start:]], sums


def _parse_sum(items: Sequence[str]) -> TermSum:
    location = f"in {truncate_text('terms(' + ', '.join(items) + ')')!r}"
    arguments, degree = [], "1"
    for item in filter(None, items):
        if option := re.fullmatch(r"(\w+) ?=(?!=) ?(.*)", item):
            if option[1] != "degree":
                raise ValueError(f"The only option is degree=, not {option[1]}=, {location}.")
            degree = option[2]
        elif item.isdecimal():
            raise ValueError(f"The constant is always included. Write degree={item} {location}.")
        else:
            arguments.append(item)
    if not re.fullmatch(r"[0-9]{1,2}", degree) or not 1 <= int(degree) <= MAX_DEGREE:
        raise ValueError(f"The degree must be an integer from 1 to {MAX_DEGREE} {location}.")
    if not arguments:
        raise ValueError(f"At least one variable is required {location}, as in {_EXAMPLE}.")
    return TermSum(tuple(dict.fromkeys(arguments)), int(degree))
