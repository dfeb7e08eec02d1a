"""Translation of a JAX function of one task into the scalar instructions of one thread.

Loops, branches and indices stay dynamic, so they may differ between threads.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

from gajax.backend.hoisting import get_scan_slices
from gajax.backend.threads.arrays import (
    MAX_REGISTER_ELEMENTS,
    Array,
    Buffer,
    Coordinate,
    bind_constant,
    bind_input,
    copy_to_buffer,
    create_register_array,
    get_current_buffer,
)
from gajax.backend.threads.ir import INT32, Builder, UnsupportedError, Value
from gajax.backend.threads.primitives import apply_primitive, join_arrays

_DTYPES = frozenset(map(np.dtype, "? i1 i2 i4 i8 u1 u2 u4 u8 f4 f8".split()))  # noqa: SIM905
# For each primitive that only calls a jaxpr, the parameter that holds it.
_CALLS = {
    **dict.fromkeys(["checkpoint", "jit", "remat2"], "jaxpr"),
    **dict.fromkeys(["closed_call", "custom_jvp_call", "custom_vjp_call"], "call_jaxpr"),
    "eval_jaxpr": "call_jaxpr",
}
_MAX_UNROLLED_EQUATIONS = 20_000
_MAX_UNROLLED_BODY = 128  # Equations.
_MAX_SELECTED_ROWS = 16  # A longer ring buffer is stored in memory, as a write selects on each row.
_MAX_PREFETCHED_ELEMENTS = 32


def call_function(builder: Builder, function: Callable[..., Any], *arguments: Any) -> Any:
    """Trace `function` and emit it inline. Leaves are `Array`s, or `Value`s for scalars.

    Results of shape () are returned as `Value`s.
    """
    leaves, structure = jax.tree.flatten(arguments)
    arrays = [
        create_register_array((), x.dtype, [x]) if isinstance(x, Value) else x for x in leaves
    ]
    shapes = jax.tree.unflatten(structure, [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays])
    program, result_shapes = jax.make_jaxpr(function, return_shape=True)(*shapes)
    results = translate_jaxpr(builder, program, arrays)
    return jax.tree.unflatten(
        jax.tree.structure(result_shapes), [x if x.shape else x.get(()) for x in results]
    )


def translate_jaxpr(builder: Builder, program: Any, arguments: Sequence[Array]) -> list[Array]:
    """Emit a jaxpr, open or closed, and return its results."""
    jaxpr = getattr(program, "jaxpr", program)
    constants = [_bind_captured(builder, x) for x in getattr(program, "consts", ())]
    arrays = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

    def read_atom(atom: Any) -> Array:
        if isinstance(atom, Literal):
            return bind_constant(builder, np.asarray(atom.val, atom.aval.dtype))  # type: ignore[attr-defined]
        return arrays[atom]

    for equation in jaxpr.eqns:
        for atom in (*equation.invars, *equation.outvars):
            if (dtype := getattr(atom.aval, "dtype", None)) not in _DTYPES:
                raise UnsupportedError(f"numbers of type {dtype}")
        name, operands = equation.primitive.name, list(map(read_atom, equation.invars))
        if name in _CALLS:
            results = translate_jaxpr(builder, equation.params[_CALLS[name]], operands)
        else:
            results = _CONTROL_FLOW.get(name, apply_primitive)(builder, equation, operands)
        arrays.update(zip(equation.outvars, results, strict=True))
    return list(map(read_atom, jaxpr.outvars))


def _bind_captured(builder: Builder, contents: Any) -> Array:
    if isinstance(contents, jax.core.Tracer) or contents.dtype not in _DTYPES:
        return bind_input(builder, contents)
    return bind_constant(builder, np.asarray(contents))


class _Carry:
    """The arrays that cross the boundary of a loop or branch, in registers or in buffers."""

    def __init__(self, builder: Builder, avals: Sequence[Any], buffers: Any = None) -> None:
        """`buffers` maps the indices of some arrays to the buffers that are to hold them."""
        self.builder, self.avals = builder, avals
        self.buffers: list[Buffer | None] = [(buffers or {}).get(i) for i in range(len(avals))]
        for index, aval in enumerate(avals):
            if aval.size > MAX_REGISTER_ELEMENTS and self.buffers[index] is None:
                self.buffers[index] = Buffer(builder, aval.shape, aval.dtype)

    def pack(self, arrays: Sequence[Array], may_alias: bool = False) -> list[Value]:
        """Store the buffered arrays, and return the elements of all others.

        With `may_alias`, the arrays may read the buffers, so they are first copied elsewhere.
        """
        pairs = list(zip(arrays, self.buffers, strict=True))
        elements = [x for array, buffer in pairs if buffer is None for x in array.get_elements()]
        copies = [
            (buffer, copy_to_buffer(self.builder, array).read() if may_alias else array)
            for array, buffer in pairs
            if buffer is not None and get_current_buffer(array) is not buffer
        ]
        for buffer, array in copies:
            buffer.write(array)
        return elements

    def unpack(self, elements: Sequence[Value], is_mutable: bool = True) -> list[Array]:
        """Invert `pack`. If `is_mutable`, the current block may update the buffers in place."""
        remaining_elements, arrays = iter(elements), []
        for aval, buffer in zip(self.avals, self.buffers, strict=True):
            if buffer is None:
                registers = [next(remaining_elements) for _ in range(aval.size)]
                arrays.append(create_register_array(aval.shape, aval.dtype, registers))
            else:
                buffer.block = self.builder.block if is_mutable else buffer.block
                arrays.append(buffer.read())
        return arrays


def _enter_loop(
    builder: Builder, body: Any, initial_carry: Sequence[Array]
) -> tuple[_Carry, list[Value]]:
    """Return the carry of a loop, which is the first results of `body`, and its packed start."""
    indexed_update_results = {
        equation.outvars[0]
        for equation in body.jaxpr.eqns
        if equation.primitive.name in ("dynamic_update_slice", "scatter")
        and max(equation.outvars[0].aval.shape, default=0) > _MAX_SELECTED_ROWS
    }
    buffers: dict[int, Buffer] = {}
    for index, (array, result) in enumerate(zip(initial_carry, body.jaxpr.outvars, strict=False)):
        buffer = get_current_buffer(array)
        is_large = array.size > MAX_REGISTER_ELEMENTS
        if is_large and buffer and buffer.block is builder.block and buffer not in buffers.values():
            buffers[index] = buffer  # The loop takes ownership, without a copy.
        elif not isinstance(result, Literal) and result in indexed_update_results:
            buffers[index] = Buffer(builder, array.shape, array.dtype)
    carry = _Carry(builder, initial_carry, buffers)
    elements = carry.pack(initial_carry)
    for buffer in buffers.values():
        buffer.invalidate()
    return carry, elements


def _translate_cond(builder: Builder, equation: Any, operands: list[Array]) -> list[Array]:
    branches, selector, arguments = equation.params["branches"], operands[0].get(()), operands[1:]
    if platforms := equation.params.get("branches_platforms"):
        branch_index = next(n for n, names in enumerate(platforms) if not names or "cuda" in names)
        return translate_jaxpr(builder, branches[branch_index], arguments)
    carry = _Carry(builder, [result.aval for result in equation.outvars])

    def run_branch(branch_index: int) -> list[Value]:
        return carry.pack(translate_jaxpr(builder, branches[branch_index], arguments))

    def dispatch_branch(branch_index: int) -> list[Value]:
        if not branch_index:
            return run_branch(0)
        is_taken = selector >= branch_index
        return builder.branch(
            is_taken, partial(run_branch, branch_index), partial(dispatch_branch, branch_index - 1)
        )

    return carry.unpack(dispatch_branch(len(branches) - 1))


def _translate_while(builder: Builder, equation: Any, operands: list[Array]) -> list[Array]:
    params = equation.params
    condition_end, body_constants_end = (
        params["cond_nconsts"],
        params["cond_nconsts"] + params["body_nconsts"],
    )
    carry, initial_carry = _enter_loop(builder, params["body_jaxpr"], operands[body_constants_end:])

    def test_condition(elements: list[Value]) -> Value:
        arguments = [*operands[:condition_end], *carry.unpack(elements, is_mutable=False)]
        (result,) = translate_jaxpr(builder, params["cond_jaxpr"], arguments)
        if result.size > 1:
            raise UnsupportedError("a vectorized loop whose length differs between its elements")
        return result.get_elements()[0]

    def run_body(elements: list[Value]) -> list[Value]:
        arguments = [*operands[condition_end:body_constants_end], *carry.unpack(elements)]
        return carry.pack(translate_jaxpr(builder, params["body_jaxpr"], arguments), may_alias=True)

    return carry.unpack(builder.loop_while(test_condition, run_body, initial_carry))


def _translate_scan(builder: Builder, equation: Any, operands: list[Array]) -> list[Array]:
    body, length = equation.params["jaxpr"], equation.params["length"]
    constants, initial_carry, scanned_arrays = (
        operands[group] for group in get_scan_slices(equation)
    )
    carry_count, is_reversed = len(initial_carry), equation.params["reverse"]

    def run_body(carry_arrays: Sequence[Array], rows: Sequence[Array]) -> Any:
        results = translate_jaxpr(builder, body, [*constants, *carry_arrays, *rows])
        return results[:carry_count], results[carry_count:]

    if _should_unroll(body, length, scanned_arrays):
        iteration_outputs: list[list[Array]] = [[]] * length
        for row in reversed(range(length)) if is_reversed else range(length):
            initial_carry, iteration_outputs[row] = run_body(
                initial_carry, [x.get_row(row) for x in scanned_arrays]
            )
        columns = zip(*iteration_outputs, strict=True)
        return [
            *initial_carry,
            *(
                join_arrays(builder, column_arrays, 0, is_new_axis=True)
                for column_arrays in columns
            ),
        ]

    def get_row_index(iteration: Coordinate) -> Coordinate:
        return length - 1 - iteration if is_reversed else iteration

    # Registers have no addresses, so the loop reads a copy of them.
    scanned_arrays = [
        copy_to_buffer(builder, x).read()
        if length > _MAX_SELECTED_ROWS and _has_rows_in_registers(x)
        else x
        for x in scanned_arrays
    ]
    # A buffer is read one iteration ahead, as a thread would otherwise wait for each row.
    prefetched_arrays = [x for x in scanned_arrays if x.buffer and length]
    if sum(x.size for x in prefetched_arrays) > _MAX_PREFETCHED_ELEMENTS * length:
        prefetched_arrays = []
    prefetched_arrays = list(dict.fromkeys(prefetched_arrays))
    row_carry = _Carry(builder, [x.get_row(0) for x in prefetched_arrays])
    outputs = [Buffer(builder, v.aval.shape, v.aval.dtype) for v in equation.outvars[carry_count:]]
    first_rows = row_carry.pack([x.get_row(get_row_index(0)) for x in prefetched_arrays])
    carry, first_elements = _enter_loop(builder, body, initial_carry)

    def run_iteration(iteration: Value, elements: list[Value]) -> list[Value]:
        row = get_row_index(iteration)
        next_row = get_row_index(builder.apply("min", iteration + 1, length - 1))
        next_rows = row_carry.pack([x.get_row(next_row) for x in prefetched_arrays])
        prefetched_rows = dict(zip(prefetched_arrays, row_carry.unpack(elements), strict=True))
        rows = [
            prefetched_rows[x] if x in prefetched_rows else x.get_row(row) for x in scanned_arrays
        ]
        carry_arrays, results = run_body(carry.unpack(elements[len(next_rows) :]), rows)
        for buffer, result in zip(outputs, results, strict=True):
            buffer.write(result, (row,))
        return [*next_rows, *carry.pack(carry_arrays, may_alias=True)]

    final_elements = builder.loop_range(length, run_iteration, [*first_rows, *first_elements])
    return [
        *carry.unpack(final_elements[len(first_rows) :]),
        *(buffer.read() for buffer in outputs),
    ]


def _has_rows_in_registers(array: Array) -> bool:
    """Return whether the array has more registers than one row, which a broadcast would reuse."""
    return (
        array.register_count > math.prod(array.shape[1:]) and array.register_count >= array.shape[0]
    )


def _count_equations(jaxpr: Any) -> int:
    return sum(1 + sum(map(_count_equations, jaxprs_in_params(x.params))) for x in jaxpr.eqns)


def _should_unroll(body: Any, length: int, scanned_arrays: Sequence[Array]) -> bool:
    """Return whether to unroll a short `body`, so that static indices can address registers."""
    equation_count = _count_equations(body.jaxpr)
    if length <= 1:
        return length == 1
    if equation_count > _MAX_UNROLLED_BODY or equation_count * length > _MAX_UNROLLED_EQUATIONS:
        return False
    return any(
        _has_rows_in_registers(x) or (x.is_constant and x.dtype.kind in "iu" and len(x.shape) > 1)
        for x in scanned_arrays
    )


def _get_platform_index(builder: Builder, equation: Any, operands: list[Array]) -> list[Array]:
    """Return a dummy index. Only `cond` reads it, and it selects its branch by platform name."""
    return [bind_constant(builder, np.zeros((), INT32))]


_CONTROL_FLOW: dict[str, Callable[[Builder, Any, list[Array]], list[Array]]] = {
    "cond": _translate_cond,
    "platform_index": _get_platform_index,
    "scan": _translate_scan,
    "while": _translate_while,
}
