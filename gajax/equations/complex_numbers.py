"""Rewrites complex equations as real ones: a complex output Z becomes Z.real and Z.imag."""

from collections.abc import Collection, Iterator

from gajax.equations.algebra import inline_lines, replace_names
from gajax.equations.expression import Call, Line, Name, Node, find_names, walk_tree
from gajax.equations.functions import COMPLEX_OPERATIONS
from gajax.equations.tokens import truncate_text

_PARTS = ("real", "imag")
_REAL_VALUED = (*_PARTS, "abs", "angle")


def split_complex_lines(lines: list[Line], columns: Collection[str]) -> list[Line]:
    """Return `lines` with only real values. `columns` has Z.real and Z.imag for each complex Z."""
    complex_columns = {name[:-5] for name in columns if name.endswith(".real")}
    complex_columns = {name for name in complex_columns if f"{name}.imag" in columns}
    defined_names = {line.name for line in lines}
    has_imaginary_literal = any(
        _is_imaginary(node) for line in lines for node in walk_tree(line.expression)
    )
    if not (has_imaginary_literal or complex_columns & defined_names):
        return lines
    # Where the output is complex and no 1j is written, a j or an i is the imaginary unit.
    names = {use.name for line in lines for use in find_names(line.expression)}
    imaginary_unit_names = [
        name
        for name in "ji"
        if name in names - {*columns, *defined_names} and not has_imaginary_literal
    ]

    def expand_complex_name(use: Name) -> Node | None:
        if use.name in complex_columns - defined_names:
            real, imag = (
                use._replace(name=f"{use.name}.{component_name}") for component_name in _PARTS
            )
            return Call("+", (real, Call("j", (imag,))))
        return Call("j", (1.0,)) if use.name in imaginary_unit_names[:1] else None

    lines = [
        line._replace(expression=replace_names(line.expression, expand_complex_name))
        for line in lines
    ]
    value_lines = {line.name: line for line in lines if line.kind == "value"}
    complex_values = inline_lines(value_lines, lambda line: _is_complex(line.expression, line))

    def inline_complex_value(use: Name) -> Node | None:
        if use.name in complex_values and (use.lag or use.lag_parameter or use.delay is not None):
            raise ValueError(
                f"{use.name!r} is complex, so it cannot have a lag or delay. Use real-valued "
                "equations."
            )
        return complex_values.get(use.name)

    real_lines: list[Line] = []
    for line in lines:
        line = line._replace(expression=replace_names(line.expression, inline_complex_value))
        is_helper = line.name in complex_values and line.name in names and line.name not in columns
        if line.name in complex_columns or not is_helper:
            real_lines += _split_line(line, line.name in complex_columns or not columns)
    return real_lines


def _split_line(line: Line, is_complex_column: bool) -> Iterator[Line]:
    noise = line.expression if line.kind == "noise" and isinstance(line.expression, Call) else None
    mean, *noise_arguments = noise.arguments if noise else (line.expression,)
    is_complex = [_is_complex(argument, line) for argument in (mean, *noise_arguments)]
    if not any(is_complex):  # A complex column reports the mismatch itself.
        yield line
        return
    is_normal = noise and noise.operation == "normal" and not any(is_complex[1:])
    if not (is_complex_column and (line.kind == "value" or is_normal)):
        raise ValueError(
            f"{truncate_text(line.text)!r} is complex, but {line.name!r} is not a complex column. "
            "Apply real(...), imag(...), abs(...) or angle(...), or specify both parts: "
            f"columns={{'{line.name}.real': ..., '{line.name}.imag': ...}}."
        )
    for component_name in _PARTS:
        component = Call(component_name, (mean,))
        expression = Call("normal", (component, *noise_arguments)) if noise_arguments else component
        yield line._replace(name=f"{line.name}.{component_name}", expression=expression)


def _is_imaginary(node: Node) -> bool:
    return isinstance(node, Call) and node.operation == "j"


def _is_complex(node: Node, line: Line) -> bool:
    if not isinstance(node, Call):
        return False
    takes_complex = any([_is_complex(argument, line) for argument in node.arguments])  # noqa: C419
    if takes_complex and node.operation not in COMPLEX_OPERATIONS:
        raise ValueError(
            f"{node.operation!r} does not support complex numbers, in "
            f"{truncate_text(line.text)!r}. The supported operations are "
            f"{' '.join(name for name in COMPLEX_OPERATIONS if name != 'j')}."
        )
    return _is_imaginary(node) or (takes_complex and node.operation not in _REAL_VALUED)
