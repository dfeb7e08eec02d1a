"""Dimensional analysis: estimates each parameter's typical scale from the data's units.

The terms of a sum have similar scales, and the argument of exp or sin is near one. In logarithms
these constraints are linear, so their solution is exactly equivariant under any change of units.

A function of columns alone, such as 10^x, is treated as an additional column. A term that is itself
a logarithm, such as p in 10^p or y in y = log(...), has a "level": its signed mean.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache, reduce
from typing import Any, NamedTuple

import numpy as np

from gajax.equations.equation import Equation
from gajax.equations.expression import Call, Name, Node, get_signed_terms, walk_tree
from gajax.equations.functions import OPERATIONS, ROOT_OPERATION
from gajax.equations.jumps import find_compared_names, get_condition_and_value
from gajax.equations.periodicity import get_periodic_angle
from gajax.equations.polynomials import NodeClassifier, evaluate_with_numpy, inline_helpers
from gajax.equations.rewriting import replace_nodes
from gajax.equations.structure import MAX_ANALYZED_PARAMETERS
from gajax.records import Floats, ParameterScale

# The logarithm of a scale, as weights on the logarithms of ("size" or "spread", name), on ("level",
# name), and on these symbols:
LogScale = dict[tuple[str, str], float]
_LITERAL = ("literal", "")  # Its logarithm is 1, so the weight is a literal's logarithm.
_SWEEP = ("sweep", "")  # The part of a sine's argument that varies with a column.
_TIME_CONSTANT = ("pace", "")  # The time over which an ODE's state changes.
_RELATIVE_STEP = ("step", "")  # A state's relative change from one row to the next.
_WEAK_WEIGHT = 1e-4  # The weight of a constraint that only resolves underdetermined scales.
_MAX_EXPANDED_TERMS = 16  # The limit when expanding a product.
_LEVEL_RADIUS = 3.0  # Half-width of a logarithm's search range around its typical level.
_LOGARITHMS = {"log": 1.0, "log2": 1 / math.log(2), "log10": 1 / math.log(10)}


class _Analysis(NamedTuple):
    known_symbols: list[tuple[str, str]]
    scales: dict[str, Floats]  # Each parameter's weights on the knowns.
    positions: dict[str, str]  # The column x of each parameter b in x - b.
    phases: set[str]
    levels: dict[str, Floats]  # Like `scales`, for the parameters that are logarithms.
    derived_columns: dict[str, Node]  # The functions of columns, each under a name.


def estimate_parameter_scales(
    equation: Equation, time_series: Sequence[Floats], fixed_values: Mapping[str, float]
) -> dict[str, ParameterScale]:
    """Return each parameter's scale and range, from each experiment's data in `time_series`.

    Each array is float[..., rows, inputs + outputs]. Leading axes index separate fits, and the
    returned values have the same leading axes.
    """
    if len(equation.parameters) > MAX_ANALYZED_PARAMETERS:
        return dict.fromkeys(equation.parameters, ParameterScale())
    all_fixed, fixed_values = (
        fixed_values,
        {name: value for name, value in fixed_values.items() if value},
    )
    analysis = _analyze_equation(
        inline_helpers(equation), frozenset(fixed_values), frozenset(all_fixed)
    )
    table = np.concatenate(
        [np.moveaxis(series, (-1, -2), (0, 1)) for series in time_series], axis=1
    )
    table = np.where(np.isinf(table), np.nan, table)  # A steady state's infinite time has no scale.
    columns = dict(zip((*equation.inputs, *equation.outputs), table, strict=True))
    for name, node in analysis.derived_columns.items():
        with np.errstate(all="ignore"):
            column = evaluate_with_numpy(node, {**columns, **all_fixed})
        columns[name] = np.where(np.isfinite(column), column, np.nan)

    def compute_logarithms(use_spacing: bool) -> Floats:
        log_values = (
            _compute_known_logarithm(symbol, columns, fixed_values, use_spacing)
            for symbol in analysis.known_symbols
        )
        return np.array([np.broadcast_to(log_value, table.shape[2:]) for log_value in log_values])

    typical_logs = compute_logarithms(False)
    for column, occurrence_count in Counter(analysis.positions.values()).items():
        # Peaks and steps divide a column's range among them.
        if ("spread", column) in analysis.known_symbols:
            typical_logs[analysis.known_symbols.index(("spread", column))] -= math.log(
                2 * occurrence_count
            )
    sweep_index = analysis.known_symbols.index(_SWEEP)
    if _RELATIVE_STEP in analysis.known_symbols:
        typical_logs[analysis.known_symbols.index(_RELATIVE_STEP)] = _compute_log_relative_step(
            [columns[y] for y in equation.outputs]
        )
    spacing_logs = None
    hints = {}
    for name, weights in analysis.scales.items():
        hint = ParameterScale(
            scale=_compute_scale(weights, typical_logs), is_phase=name in analysis.phases
        )
        if name in equation.dead_times:
            range_start, range_end = _compute_range(columns["t"])
            hint = hint._replace(value_range=(0 * range_start, (range_end - range_start) / 4))
        elif name in analysis.positions:
            hint = hint._replace(value_range=_compute_range(columns[analysis.positions[name]]))
        elif name in analysis.levels:
            log_level = np.clip(np.einsum("i,i...", analysis.levels[name], typical_logs), -700, 700)
            hint = ParameterScale(
                np.maximum(np.abs(log_level), 1),
                (log_level - _LEVEL_RADIUS, log_level + _LEVEL_RADIUS),
            )
        elif abs(weights[sweep_index]) > 0.3:
            spacing_logs = compute_logarithms(True) if spacing_logs is None else spacing_logs
            hint = hint._replace(
                nyquist=_compute_scale(weights, spacing_logs),
                power=int(np.sign(weights[sweep_index])),
            )
        hints[name] = hint
    return hints


# A column is float[rows, ...], with NaN for missing values.
def _compute_range(column: Floats) -> tuple[Any, Any]:
    return np.fmin.reduce(column), np.fmax.reduce(column)


def _compute_mean(column: Floats) -> Any:
    is_present = column == column
    return np.where(is_present, column, 0).sum(axis=0) / np.maximum(is_present.sum(axis=0), 1)


def _compute_std(column: Floats) -> Any:
    return np.sqrt(_compute_mean((column - _compute_mean(column)) ** 2))


def _compute_log_relative_step(outputs: list[Floats]) -> Any:
    """Return the log of the smallest row-to-row change of `outputs` over their std, plus 1/rows."""
    min_ratio: Any = 1.0
    for y in outputs:
        # Move NaNs to the end.
        y = np.take_along_axis(y, np.argsort(np.isnan(y), axis=0, stable=True), 0)
        sample_count, std = (y == y).sum(axis=0), _compute_std(y)
        with np.errstate(divide="ignore", invalid="ignore"):
            ratio = _compute_std(np.diff(y, axis=0)) / std + 1 / sample_count
        min_ratio = np.minimum(min_ratio, np.where((sample_count > 2) & (std > 0), ratio, 1))
    return np.log(min_ratio)


def _compute_scale(weights: Floats, logarithms: Floats) -> Any:
    return np.exp(np.clip(np.einsum("i,i...", weights, logarithms), -600, 600))


def _compute_known_logarithm(
    symbol: tuple[str, str],
    columns: Mapping[str, Floats],
    fixed_values: Mapping[str, float],
    use_spacing: bool,
) -> Any:
    """Return the log scale of `symbol`. With `use_spacing`, a column is its spacing, a sweep π."""
    kind, name = symbol
    if symbol == _LITERAL:
        return 1.0
    if symbol == _SWEEP:
        return math.log(math.pi) if use_spacing else 0.0
    if name in fixed_values:
        return fixed_values[name] if kind == "level" else math.log(abs(fixed_values[name]))
    if (column := columns.get("t" if symbol == _TIME_CONSTANT else name)) is None:
        return 0.0
    if kind == "level":
        return _compute_mean(column)
    max_magnitude = np.fmax.reduce(np.abs(column), initial=0)
    max_magnitude = np.where(max_magnitude > 0, max_magnitude, 1)
    column = column / max_magnitude
    scale = np.sqrt(_compute_mean(column * column))
    if use_spacing or symbol == _TIME_CONSTANT:
        spacing = compute_median_spacing(np.sort(column, axis=0))
        range_start, range_end = _compute_range(column)
        scale = np.where(
            spacing > 0,
            spacing if use_spacing else np.sqrt(spacing * (range_end - range_start)),
            scale,
        )
    elif kind == "spread":
        std = _compute_std(column)
        scale = np.where(std > 0, std, scale)
    return np.log(np.where(scale > 0, scale, 1)) + np.log(max_magnitude)


def compute_median_spacing(sorted_values: Floats) -> Any:
    """Return the median positive difference of float[rows, ...] `sorted_values`; NaN if none."""
    differences = np.diff(sorted_values, axis=0, append=np.nan)
    sample_count = (differences > 0).sum(axis=0, keepdims=True)
    differences = np.sort(np.where(differences > 0, differences, np.nan), axis=0)
    return np.take_along_axis(
        differences, np.concatenate([(sample_count - 1) // 2, sample_count // 2]), 0
    ).mean(axis=0)


@lru_cache(maxsize=128)
def _analyze_equation(
    equation: Equation, fixed_names: frozenset[str], all_fixed: frozenset[str]
) -> _Analysis:
    """Solve the scale constraints. `fixed_names` holds the nonzero parameters among `all_fixed`."""
    roles, derived_columns = NodeClassifier(equation, all_fixed), dict[Node, str]()

    def replace_with_column(node: Node) -> Node | None:
        if isinstance(node, Call) and roles.is_column(node):
            return Name(derived_columns.setdefault(node, f"`column{len(derived_columns)}"))
        return None

    expressions = [replace_nodes(line.expression, replace_with_column) for line in equation.lines]
    constraints = _ScaleConstraints(equation, derived_columns.values())
    for line, expression in zip(equation.lines, expressions, strict=True):
        left_scale = {("size", line.name): 1.0} | (
            {_TIME_CONSTANT: -1.0} if line.kind == "rate" else {}
        )
        is_measured = line.kind == "value" and line.name in equation.outputs
        constraints.line_levels[expression] = {("level", line.name): 1.0} if is_measured else None
        constraints.constrain_log_sum(expression)
        constraints.equate_scales(left_scale, constraints.infer_scale(expression))

    constraints.positions |= _find_reset_thresholds(equation)

    free_parameters = [name for name in equation.parameters if name not in fixed_names]
    log_parameters = [name for name in free_parameters if name in constraints.exponents]
    unknown_symbols = [("size", name) for name in (*free_parameters, *equation.hidden)]
    unknown_symbols += [("level", name) for name in free_parameters]
    used_symbols = dict.fromkeys(
        [_SWEEP, *(symbol for constraint in constraints.constraints for symbol in constraint)]
    )
    unknown_symbols = [
        symbol for symbol in unknown_symbols if symbol[0] == "size" or symbol in used_symbols
    ]
    known_symbols = list(itertools.filterfalse(set(unknown_symbols).__contains__, used_symbols))
    indices = {symbol: i for i, symbol in enumerate(unknown_symbols + known_symbols)}
    matrix = np.zeros((len(constraints.constraints) + 1, len(indices)))
    for row, constraint in zip(matrix, constraints.constraints, strict=False):
        row[[indices[symbol] for symbol in constraint]] = list(constraint.values())
    solution = np.linalg.lstsq(
        matrix[:, : len(unknown_symbols)], -matrix[:, len(unknown_symbols) :], 1e-9
    )[0]
    weights = dict(zip(unknown_symbols, solution, strict=True))
    return _Analysis(
        known_symbols,
        {name: weights["size", name] for name in free_parameters},
        constraints.positions,
        constraints.phases,
        {name: weights["level", name] for name in log_parameters if ("level", name) in weights},
        {name: node for node, name in derived_columns.items()},
    )


def _find_reset_thresholds(equation: Equation) -> dict[str, str]:
    """Map each parameter b in a reset's y > b to y. Outside the range of y, b has no effect."""
    conditions = (get_condition_and_value(x)[0] for x in equation.jumps if x.kind == "reset")
    pairs = (pair for condition in conditions for pair in find_compared_names(condition))
    return {b: y for b, y in pairs if b in equation.parameters and y in equation.outputs}


def _add_scaled(left: LogScale, right: LogScale, factor: float) -> LogScale:
    return {key: left.get(key, 0) + factor * right.get(key, 0) for key in left | right}


def _compute_weighted_sum(weighted_scales: Iterable[tuple[float, LogScale | None]]) -> LogScale:
    return reduce(
        lambda scale, weighted_scale: _add_scaled(
            scale, weighted_scale[1] or {}, weighted_scale[0]
        ),
        weighted_scales,
        {},
    )


class _ScaleConstraints:
    """Collects equality constraints on log scales. None, for a literal zero, matches any scale."""

    def __init__(self, equation: Equation, derived_names: Iterable[str]) -> None:
        self.inputs, self.parameters = {*equation.inputs, *derived_names}, set(equation.parameters)
        self.computed = {*equation.hidden, *equation.outputs}
        self.constraints: list[LogScale] = []
        self.positions: dict[str, str] = {}
        self.phases: set[str] = set()
        self.exponents: set[str] = set()  # The parameters that are added in an exponent.
        self.line_levels: dict[
            Node, LogScale | None
        ] = {}  # The level of each line's expression, if known.

    def equate_scales(self, *scales: LogScale | None, weight: float = 1.0) -> LogScale | None:
        defined_scales = [scale for scale in scales if scale is not None]
        self.constraints += [
            _add_scaled({}, _add_scaled(scale, defined_scales[0], -1), weight)
            for scale in defined_scales[1:]
        ]
        return defined_scales[0] if defined_scales else None

    def infer_scale(self, node: Node) -> LogScale | None:
        if isinstance(node, Name):
            if node.delay is not None:
                self.equate_scales({_TIME_CONSTANT: 1.0}, self.infer_scale(node.delay))
            return {("size", node.name): 1.0}
        if not isinstance(node, Call):
            return {_LITERAL: math.log(abs(node))} if node else None
        units = OPERATIONS[node.operation].units
        if units == "angle":
            return self.constrain_angle(node.arguments[0])
        if (exponential_scale := self.infer_exponential_scale(node)) is not None:
            for _, term in get_signed_terms(node.arguments[-1]):
                self.equate_scales({}, self.infer_scale(term))
            return exponential_scale
        if angle := get_periodic_angle(node):  # The phase of a sawtooth.
            self.constrain_angle(angle)
        scales = [self.infer_scale(argument) for argument in node.arguments]
        if node.operation == "+" and node not in self.line_levels:
            self.constrain_log_sum(node)
        if node.operation == "+" and (accumulator := self.find_accumulator(node)):
            increment_scales = (
                scale
                for term, scale in zip(node.arguments, scales, strict=True)
                if term != accumulator
            )
            self.equate_scales(
                {("size", accumulator.name): 1.0, _RELATIVE_STEP: 1.0}, *increment_scales
            )
            return {("size", accumulator.name): 1.0}
        if units == "own":
            return self.infer_product_scale(node, scales)
        if units == "density":
            return _add_scaled({}, self.equate_scales(*scales) or {}, -1)
        if units == "same":
            common_scale = self.equate_scales(*scales)
            return self.infer_difference_scale(node) or common_scale
        if units == "compare":
            self.infer_difference_scale(
                Call("+", (node.arguments[0], Call("-", node.arguments[1:])))
            )
            self.equate_scales(*scales)
        else:
            self.equate_scales({}, scales[0], weight=1.0 if units == "pure" else _WEAK_WEIGHT)
        return {}

    def infer_level(self, node: Node) -> LogScale | None:
        """Return the mean of `node` if it is a multiple of a number, a name or a logarithm."""
        if isinstance(node, Name):
            is_known = node.name in self.inputs or node.name in self.parameters
            return {("level", node.name): 1.0} if is_known else None
        if not isinstance(node, Call):
            return {_LITERAL: node}
        first_argument, last_argument = node.arguments[0], node.arguments[-1]
        if node.operation in _LOGARITHMS:
            return _add_scaled(
                {}, self.infer_scale(first_argument) or {}, _LOGARITHMS[node.operation]
            )
        weighted_scales: list[tuple[float, LogScale | None]]
        if node.operation in ("+", "-"):
            weighted_scales = [
                (sign, self.infer_level(term)) for sign, term in get_signed_terms(node)
            ]
        elif node.operation == "*" and isinstance(first_argument, float):
            weighted_scales = [(first_argument, self.infer_level(last_argument))]
        elif node.operation in ("*", "/") and isinstance(last_argument, float) and last_argument:
            weighted_scales = [
                (
                    last_argument if node.operation == "*" else 1 / last_argument,
                    self.infer_level(first_argument),
                )
            ]
        else:
            return None
        return (
            None
            if any(log_level is None for _, log_level in weighted_scales)
            else _compute_weighted_sum(weighted_scales)
        )

    def constrain_log_sum(self, node: Node) -> None:
        """Constrain a sum with a parameter's logarithm to the level of zero or of its output."""
        target_level = self.line_levels.get(node, {})
        has_logarithm = any(
            isinstance(n, Call) and n.operation in _LOGARITHMS for n in walk_tree(node)
        )
        if (
            has_logarithm
            and target_level is not None
            and (log_level := self.infer_level(node)) is not None
        ):
            self.equate_scales(target_level, log_level)

    def infer_exponential_scale(self, node: Call) -> LogScale | None:
        """Return the scale of exp(p + ...) or 10^-p for a parameter p. Other terms are small."""
        base, exponent = node.arguments[0], node.arguments[-1]
        if node.operation != "exp" and not (
            node.operation == "^" and isinstance(base, float) and base > 0
        ):
            return None
        terms = get_signed_terms(exponent)
        names = [term.name for _, term in terms if isinstance(term, Name)]
        if not names or not self.parameters.issuperset(names):
            return None
        self.exponents.update(names)
        factor = 1.0 if node.operation == "exp" else math.log(base)  # type: ignore[arg-type]
        return _compute_weighted_sum(
            (sign * factor, self.infer_level(t)) for sign, t in terms if isinstance(t, Name)
        )

    def find_accumulator(self, sum_node: Call) -> Name | None:
        """Return the x[k-1] of a sum x[k-1] + ..., whose other terms are then small increments."""
        for term in sum_node.arguments:
            if isinstance(term, Name) and term.lag == 1 and term.name in self.computed:
                return term
        return None

    def infer_product_scale(self, node: Call, scales: list[LogScale | None]) -> LogScale | None:
        first_scale, last_scale, exponent = scales[0] or {}, scales[-1] or {}, node.arguments[-1]
        if node.operation == ROOT_OPERATION:
            return first_scale
        if node.operation == "where":
            return self.equate_scales(*scales[1:])
        if node.operation in ("*", "/"):
            return _add_scaled(first_scale, last_scale, 1 if node.operation == "*" else -1)
        if node.operation == "sqrt" or isinstance(exponent, float):
            power = exponent if isinstance(exponent, float) else 0.5
            return _add_scaled({}, first_scale, min(max(power, -1e3), 1e3))
        self.equate_scales({}, last_scale)  # A fitted exponent is taken to be near one.
        self.equate_scales({}, first_scale, weight=_WEAK_WEIGHT)
        return first_scale

    def infer_difference_scale(self, node: Call) -> LogScale | None:
        """Return the scale of x - b, which is the standard deviation of x whatever its offset."""
        terms = get_signed_terms(node)
        if node.operation != "+" or len(terms) != 2:
            return None
        for (sign, column), (offset_sign, offset) in (terms, terms[::-1]):
            if not isinstance(column, Name) or column.name not in self.inputs:
                continue
            if isinstance(offset, float) and sign * offset_sign * offset < 0:
                return {("spread", column.name): 1.0}
            if isinstance(offset, Name) and offset.name in self.parameters and sign != offset_sign:
                self.positions[offset.name] = column.name
                return {("spread", column.name): 1.0}
        return None

    def constrain_angle(self, argument: Node) -> LogScale:
        for term in self.expand_terms(argument, argument):
            self.equate_scales(
                {_SWEEP: 1.0} if self.depends_on_input(term) else {}, self.infer_scale(term)
            )
            if isinstance(term, Name) and term.name in self.parameters:
                self.phases.add(term.name)
        return {}

    def expand_terms(self, node: Node, angle: Node = 0.0) -> list[Node]:
        """Return the terms of an angle such as 2*pi*(f*t + p), without expanding t - b."""
        if not isinstance(node, Call):
            return [node]
        if node is not angle and self.infer_difference_scale(node):
            return [node]
        term_lists = [self.expand_terms(argument) for argument in node.arguments]
        if node.operation in ("+", "-"):
            return [term for term_list in term_lists for term in term_list]
        if (
            node.operation in ("*", "/")
            and len(term_lists[0]) * len(term_lists[1]) <= _MAX_EXPANDED_TERMS
        ):
            right = term_lists[1] if node.operation == "*" else node.arguments[1:]
            return [Call(node.operation, pair) for pair in itertools.product(term_lists[0], right)]
        return [node]

    def depends_on_input(self, node: Node) -> bool:
        if isinstance(node, Call):
            return node.operation in "+-*/" and any(map(self.depends_on_input, node.arguments))
        return isinstance(node, Name) and node.name in self.inputs
