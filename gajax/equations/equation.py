"""Classifies each name in an equation as an output, hidden quantity, input or parameter."""

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from graphlib import CycleError, TopologicalSorter

from gajax.equations.expression import Call, Line, Name, find_names, get_signed_terms, walk_tree
from gajax.equations.implicit import get_dependencies, solve_algebraic_loops
from gajax.equations.jumps import JUMP_KINDS, extract_steady_starts, validate_jumps
from gajax.equations.noise import (
    NoiseLine,
    create_argument_lines,
    extract_noise_lines,
    find_innovations,
)
from gajax.equations.rewriting import align_helper_lags
from gajax.equations.syntax import parse_equation
from gajax.equations.tokens import sort_by_source_order, truncate_text


@dataclass(frozen=True)
class Equation:
    """A validated equation, whose lines are in dependency order."""

    text: str
    outputs: tuple[str, ...]
    inputs: tuple[str, ...]
    hidden: tuple[str, ...] = field(compare=False)
    parameters: tuple[str, ...] = field(compare=False)
    values: tuple[Line, ...] = field(compare=False)
    rates: tuple[Line, ...] = field(compare=False)
    starts: tuple[Line, ...] = field(compare=False)
    uses: tuple[Name, ...] = field(compare=False)  # Every name in all but the starting lines.
    jumps: tuple[Line, ...] = field(default=(), compare=False)  # Doses and resets.
    steady_starts: tuple[str, ...] = ()  # States whose initial value is only a steady-state guess.
    # Lines that depend only on parameters, including those that no output uses.
    constants: tuple[Line, ...] = field(default=(), compare=False)
    noises: Mapping[str, NoiseLine] = field(default_factory=dict, compare=False)  # By output.
    priors: Mapping[str, NoiseLine] = field(default_factory=dict, compare=False)
    # Names of the lines that compute the distributions' arguments.
    noise_arguments: tuple[str, ...] = field(default=(), compare=False)
    # Maps each innovation, such as e, to its output.
    innovations: Mapping[str, str] = field(default_factory=dict, compare=False)
    # Parameters that affect no output.
    noise_parameters: tuple[str, ...] = field(default=(), compare=False)
    # Columns that affect no output.
    noise_inputs: tuple[str, ...] = field(default=(), compare=False)
    variant: Hashable = None  # Distinguishes equations with the same text.

    @property
    def lines(self) -> tuple[Line, ...]:
        """The value, rate, jump and start lines, in that order."""
        return (*self.values, *self.rates, *self.jumps, *self.starts)

    @property
    def dead_times(self) -> set[str]:
        """The parameters that are a dead time by themselves, as d is in u(t - d)."""
        delays = (get_signed_terms(use.delay) for use in self.uses if use.delay is not None)
        single_terms = (terms[0] for terms in delays if len(terms) == 1)
        return {node.name for sign, node in single_terms if sign > 0 and isinstance(node, Name)}

    @property
    def lag_parameters(self) -> set[str]:
        """The parameters that count samples, as n does in u[k-n]."""
        return {use.lag_parameter for use in self.uses if use.lag_parameter}


@lru_cache(maxsize=128)
def read_equation(
    text: str,
    columns: tuple[str, ...],
    outputs: tuple[str, ...] | None = None,
    bounded_names: frozenset[str] = frozenset(),
    at_rest: bool = False,
) -> Equation:
    """Parse `text` for data with these `columns`. `bounded_names` names have explicit bounds."""
    parsed_lines, index = parse_equation(text, columns, at_rest)
    deterministic_lines, noises, priors = extract_noise_lines(parsed_lines, columns)
    deterministic_lines, steady_starts = extract_steady_starts(
        deterministic_lines, {*columns, *bounded_names, *priors}
    )
    lines = tuple(deterministic_lines)
    validate_jumps(lines)
    columns_message = f"The data's columns are {_quote_names(columns)}."
    defining_lines = [line for line in lines if line.kind in ("value", "rate")]
    defined_names = _collect_defined_names(
        defining_lines, [line for line in lines if line.kind == "start"]
    )
    outputs = _select_outputs(defined_names, columns, outputs, columns_message)
    noises = {name: noises[name] for name in outputs if name in noises}
    arguments = create_argument_lines(noises, outputs)
    innovations = find_innovations([*lines, *arguments], outputs, {*columns, *defined_names})
    added_lines = [*arguments, *(Line("value", name, 0.0, name) for name in innovations)]
    lines, defined_names = (
        (*lines, *added_lines),
        (*defined_names, *(line.name for line in added_lines)),
    )
    noise_arguments = tuple(line.name for line in arguments)

    uses = [(use, line) for line in lines for use in find_names(line.expression)]
    is_defined = set(defined_names).__contains__
    undefined_names = dict.fromkeys(use.name for use, _ in uses if not is_defined(use.name))
    if any(line.kind == "rate" for line in lines):
        undefined_names["t"] = None
    inputs = tuple(name for name in undefined_names if name in columns)
    parameters = sort_by_source_order(
        (name for name in undefined_names if name not in columns), text
    )

    _validate_reserved_names(text, columns, bounded_names, (*inputs, *defined_names))
    _validate_parameters(parameters, uses, index, columns_message)
    unused_columns = [name for name in columns if name not in inputs and name not in outputs]
    _validate_name_case(
        [name for name in parameters if name not in bounded_names], unused_columns, columns_message
    )
    _validate_constant_names(lines, [name for name in parameters if name not in bounded_names])
    required_names, output_dependencies = (
        _find_dependencies(lines, (*outputs, *noise_arguments)),
        _find_dependencies(lines, outputs),
    )
    if index is None:  # In a difference equation, y[k] on both sides is a typo for y[k-1].
        lines = tuple(solve_algebraic_loops(lines, outputs))
    constants = _find_constant_lines(
        lines, parameters, {*outputs, *noise_arguments, *innovations}, index
    )
    _validate_lines_are_used(lines, required_names, constants, columns_message)
    _validate_priors(priors, {*parameters, *(line.name for line in constants)}, columns_message)
    lines = tuple(line for line in lines if line.name in required_names)
    lines = tuple(
        align_helper_lags(lines, set(defined_names) - {*outputs, *noise_arguments, *innovations})
    )
    defining_lines = [line for line in lines if line.kind in ("value", "rate")]
    jumps = tuple(line for line in lines if line.kind in JUMP_KINDS)
    return Equation(
        text=text,
        outputs=outputs,
        inputs=inputs,
        hidden=tuple(line.name for line in defining_lines if line.name not in outputs),
        parameters=parameters,
        values=_sort_topologically(
            [line for line in defining_lines if line.kind == "value"], index
        ),
        rates=tuple(line for line in defining_lines if line.kind == "rate"),
        starts=tuple(line for line in lines if line.kind == "start"),
        uses=tuple(
            use for line in (*defining_lines, *jumps) for use in find_names(line.expression)
        ),
        jumps=jumps,
        steady_starts=tuple(steady_starts),
        constants=constants,
        noises=noises,
        priors=priors,
        noise_arguments=noise_arguments,
        innovations=innovations,
        noise_parameters=tuple(name for name in parameters if name not in output_dependencies),
        noise_inputs=tuple(
            name
            for name in inputs
            if name in required_names and name not in output_dependencies and name != "t"
        ),
    )


def _quote_names(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names))


def _collect_defined_names(defining_lines: list[Line], starts: list[Line]) -> tuple[str, ...]:
    for lines in (defining_lines, starts):
        lines_by_name: dict[str, Line] = {}
        for line in lines:
            if lines_by_name.setdefault(line.name, line) is not line:
                is_jump = {line.kind, lines_by_name[line.name].kind} == {"rate", "value"}
                jump_hint = f", or for a jump write {line.name} += ... or add 'when ...'"
                raise ValueError(
                    f"{line.name!r} is set twice, in "
                    f"{truncate_text(lines_by_name[line.name].text)!r} and in "
                    f"{truncate_text(line.text)!r}. Rename one of them{jump_hint * is_jump}."
                )
    defined_names = dict.fromkeys(line.name for line in defining_lines)
    for line in starts:
        if line.name not in defined_names:
            raise ValueError(
                f"{truncate_text(line.text)!r} initializes {line.name!r}, but no line defines its "
                "dynamics."
            )
    return tuple(defined_names)


def _select_outputs(
    defined_names: tuple[str, ...],
    columns: tuple[str, ...],
    requested_outputs: tuple[str, ...] | None,
    columns_message: str,
) -> tuple[str, ...]:
    outputs = (
        tuple(name for name in defined_names if name in columns)
        if requested_outputs is None
        else requested_outputs
    )
    for name in outputs:
        if name not in defined_names or name not in columns:
            raise ValueError(
                f"The output {name!r} must be both a column and the left side of a line. "
                f"The lines set {_quote_names(defined_names)}. {columns_message}"
            )
    if not outputs:
        raise ValueError(
            f"The equation sets {_quote_names(defined_names)}, but the data has no such column. "
            f"{columns_message} Use one of those, or pass "
            f"columns={{{defined_names[-1]!r}: ...}}. For "
            'data in long format, pass long=("NAMES", "VALUES").'
        )
    return tuple(dict.fromkeys(outputs))


def _validate_reserved_names(
    text: str, columns: tuple[str, ...], bounded_names: frozenset[str], variables: tuple[str, ...]
) -> None:
    for word in ("pi", "π"):
        if word in (*bounded_names, *variables) or (word in columns and word in text):
            raise ValueError(f"{word!r} is reserved for the constant 3.14159... Use another name.")
    for name in variables:
        if name in bounded_names:
            role = "a column of the data" if name in columns else "set by a line of the equation"
            raise ValueError(
                f"{name!r} has bounds, but it is {role}, not a parameter. Remove the bounds, or "
                "rename the parameter."
            )


def _validate_parameters(
    parameters: tuple[str, ...],
    uses: list[tuple[Name, Line]],
    index: str | None,
    columns_message: str,
) -> None:
    if "t" in parameters:
        raise ValueError(
            "The equation requires the time 't', but the data has no such column. "
            f"{columns_message} Pass columns={{'t': ...}}, or the sample interval as dt=."
        )
    if index in parameters:
        raise ValueError(
            f"{index!r} is both the sample index and a parameter. Rename the parameter."
        )
    parameter_names = set(parameters)
    for use, line in uses:
        if use.timed and use.name in parameter_names:
            raise ValueError(
                f"{use.name!r} in {truncate_text(line.text)!r} varies with time, but it is not a "
                f"column and no line defines it. {columns_message}"
            )
        if use.lag_parameter is not None and use.lag_parameter not in parameter_names:
            raise ValueError(
                f"The lag {use.lag_parameter!r} in {truncate_text(line.text)!r} must be a "
                "parameter."
            )


def _validate_name_case(
    unbounded_names: list[str], unused_columns: list[str], columns_message: str
) -> None:
    columns_by_casefold = {name.casefold(): name for name in unused_columns}
    for name in unbounded_names:
        if column := columns_by_casefold.get(name.casefold()):
            raise ValueError(
                f"{name!r} would be a parameter, but the column {column!r} differs only by case "
                f"and is unused. {columns_message} Write {column!r}, or specify bounds for "
                f"{name!r}."
            )


def _validate_constant_names(lines: tuple[Line, ...], unbounded_names: list[str]) -> None:
    for name in {"Pi", "PI"}.intersection(unbounded_names):
        raise ValueError(
            f"{name!r} would be a parameter. Write pi, or specify bounds for {name!r}."
        )
    for node in (
        node for line in lines for node in walk_tree(line.expression) if "e" in unbounded_names
    ):
        if isinstance(node, Call) and node.operation == "^":
            base, exponent = node.arguments
            if isinstance(base, Name) and base.name == "e" and not isinstance(exponent, float):
                raise ValueError(
                    "'e' would be a parameter. Write exp(...), or specify bounds for 'e'."
                )


def _find_constant_lines(
    lines: Sequence[Line], parameters: Collection[str], varying_names: set[str], index: str | None
) -> tuple[Line, ...]:
    """Return the lines that depend only on `parameters`, numbers and one another."""
    varying_names |= {line.name for line in lines if line.kind != "value" or line.lead}
    constant_names, constant_lines = set(parameters), []
    for line in _sort_topologically([line for line in lines if line.kind == "value"], index):
        uses = [use for use in find_names(line.expression) if use != Name(line.name)]
        if line.name not in varying_names and all(
            use.name in constant_names and not use.timed for use in uses
        ):
            constant_names.add(line.name)
            constant_lines.append(line)
    return tuple(constant_lines)


def _find_dependencies(lines: Sequence[Line], targets: Iterable[str]) -> set[str]:
    """Return `targets` and every name that they depend on through `lines`."""
    dependencies: dict[str, set[str]] = {}
    for line in lines:
        dependencies.setdefault(line.name, set()).update(
            use.name for use in find_names(line.expression)
        )
    visited_names = set(targets)
    stack = list(visited_names)
    while stack:
        new_names = dependencies.get(stack.pop(), set()) - visited_names
        visited_names |= new_names
        stack += new_names
    return visited_names


def _validate_lines_are_used(
    lines: Sequence[Line], required_names: set[str], constants: Sequence[Line], columns_message: str
) -> None:
    """Raise ValueError for a line that no output uses, unless it only derives from parameters."""
    used_names, literal_names = (
        set(required_names),
        {line.name for line in constants if not find_names(line.expression)},
    )
    for line in constants:
        if (
            uses := {use.name for use in find_names(line.expression)}
        ) <= used_names | literal_names and uses:
            used_names.add(line.name)
    used_names |= _find_dependencies(constants, used_names) & {line.name for line in constants}
    for name in (line.name for line in lines if line.name not in used_names):
        raise ValueError(
            f"{name!r} is not an output and no output depends on it, so its line is unused. "
            f"{columns_message} Specify its column with columns={{{name!r}: ...}}, or remove the "
            "line."
        )


def _validate_priors(
    priors: Mapping[str, NoiseLine], constants: set[str], columns_message: str
) -> None:
    for name in priors.keys() - constants:
        raise ValueError(
            f"{truncate_text(priors[name].text)!r} refers to {name!r}, which is not a column, a "
            f"parameter or a derived parameter. {columns_message}"
        )


def _sort_topologically(lines: list[Line], index: str | None) -> tuple[Line, ...]:
    """Return `lines` sorted so that each follows those whose current value it reads."""
    by_name = {line.name: line for line in lines}
    graph = {
        line.name: [name for name in get_dependencies(line) if name in by_name] for line in lines
    }
    try:
        return tuple(by_name[name] for name in TopologicalSorter(graph).static_order())
    except CycleError as error:
        name = error.args[1][0]
        raise ValueError(
            f"{name!r} depends on its own current value in {truncate_text(by_name[name].text)!r}, "
            f"so the equation is implicit. For the previous sample write {name}[{index}-1], not "
            f"{name}[{index}]."
        ) from None
