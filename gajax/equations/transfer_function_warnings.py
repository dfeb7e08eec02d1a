"""Detects a transfer function whose input lacks its (s), so that s is fitted as a parameter."""

import re
from collections.abc import Iterator
from contextlib import suppress

from gajax.equations.algebra import solve_linear
from gajax.equations.equation import Equation
from gajax.equations.syntax import parse_equation


def find_transfer_function_warnings(equation: Equation) -> Iterator[str]:
    """Yield a warning with corrected text if `equation` only makes sense as a transfer function."""
    inputs, text = equation.inputs, equation.text
    is_complex = any(name.endswith(".imag") for name in equation.outputs)
    if equation.rates or "[" in text or not inputs or is_complex:
        return
    # As a static model it has one gain per input and perhaps a constant, which is valid for (x -
    # m)/s.
    has_constant = solve_linear(equation.values[-1].expression, inputs[0]) != 0
    if len(equation.parameters) <= len(inputs) + has_constant:
        return
    columns = (*inputs, *equation.outputs)
    column_pattern = "|".join(map(re.escape, columns))
    for variable in {"s", "z"}.intersection(equation.parameters):
        corrected_text = re.sub(
            rf"(?<![\w`])({column_pattern})(?![\w`(])", rf"\1({variable})", text.strip()
        )
        with suppress(ValueError):
            parse_equation(corrected_text, columns)
            yield (
                f"{variable!r} is fitted as a parameter, so the model has no dynamics. For a "
                f"transfer function, write {'; '.join(corrected_text.splitlines())!r}."
            )
