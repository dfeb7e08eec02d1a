"""Passes over a finished kernel: dead-code elimination, and precomputation of data-only values."""

from collections import defaultdict
from collections.abc import Collection
from typing import Any, NamedTuple

from gajax.backend.threads.ir import Allocation, Block, Builder, Region, Value, walk_instructions

_MIN_TABLE_ROWS = 8
_MAX_TABLE_COLUMNS, _MAX_TABLE_ELEMENTS = 32, 2**25
VECTOR_BYTES = 16  # The widest load.
_VARYING = object()  # The source of a value that depends on more than one loop counter.


def eliminate_dead_code(builder: Builder, outputs: Collection[Allocation]) -> None:
    """Remove the instructions and loop variables on which no output depends."""
    # For each value or memory, what must be kept if it is kept.
    dependencies: dict[Any, list[Any]] = defaultdict(list)
    worklist: list[Any] = list(outputs)

    def collect_dependencies(block: Block, parent: Value | None) -> None:
        for instruction in block.instructions:
            operation, attribute = instruction.operation, instruction.attribute
            required_nodes = dependencies[instruction]
            required_nodes += [parent] if parent is not None else []
            required_nodes += instruction.operands if operation != "while" else ()
            if operation == "barrier":
                worklist.append(instruction)
            elif operation == "load":
                required_nodes.append(attribute)
            elif operation in ("store", "set_flag"):
                dependencies[attribute].append(instruction)
            elif isinstance(attribute, Region):
                first_block, second_block = attribute.blocks
                required_nodes += first_block.results if operation == "while" else ()
                first_sources = (
                    instruction.operands if operation == "while" else first_block.results
                )
                for variable, *sources in zip(
                    attribute.variables, first_sources, second_block.results, strict=True
                ):
                    dependencies[variable] += [instruction, *sources]
                collect_dependencies(first_block, instruction)
                collect_dependencies(second_block, instruction)

    collect_dependencies(builder.body, None)
    live_nodes = set()
    while worklist:
        if (item := worklist.pop()) not in live_nodes:
            live_nodes.add(item)
            worklist += dependencies.get(item, ())
    _remove_instructions(builder.body, live_nodes)


def _remove_instructions(block: Block, live_nodes: set[Any]) -> None:
    block.instructions = [x for x in block.instructions if x in live_nodes]
    for instruction in block.instructions:
        if not isinstance(region := instruction.attribute, Region):
            continue
        live_indices = [
            index for index, variable in enumerate(region.variables) if variable in live_nodes
        ]
        instruction.attribute = region._replace(
            variables=[region.variables[i] for i in live_indices]
        )
        is_loop = instruction.operation == "while"
        if is_loop:
            instruction.operands = [instruction.operands[i] for i in live_indices]
        for child in region.blocks[is_loop:]:
            child.results = [child.results[i] for i in live_indices]
        for child in region.blocks:
            _remove_instructions(child, live_nodes)


class LookupTable(NamedTuple):
    """Values that are computed beforehand, a row for each iteration of a loop."""

    builder: Builder  # The kernel that computes them.
    output: Allocation  # Where that kernel stores them.
    input: Allocation  # Where the main kernel reads them. Its contents are not yet bound.


def extract_tables(builder: Builder, group_size: int) -> list[LookupTable]:
    """Replace the floats that depend only on the inputs and a loop's counter by table lookups.

    A time step then needs one vector load, where it would clamp and load each data value.
    """
    instructions = list(walk_instructions(builder.body))
    loops = [x.attribute for x in instructions if x.operation == "while"]
    row_counts = {
        loop.variables[0]: loop.trip_count
        for loop in loops
        if (loop.trip_count or 0) >= _MIN_TABLE_ROWS
    }
    sources = _find_sources(instructions, row_counts)

    def is_tabulable(value: Value) -> bool:
        return value.dtype.kind == "f" and sources.get(value) in row_counts

    # Follow the uses backward from the instructions that stay, as far as the first float.
    columns: dict[tuple[Value, Any], dict[Value, None]] = defaultdict(dict)
    used_instructions = {x for x in instructions if sources[x] not in row_counts}
    for loop in (x.attribute for x in instructions if isinstance(x.attribute, Region)):
        used_instructions.update(result for block in loop.blocks for result in block.results)
    for instruction in reversed(instructions):
        if instruction in used_instructions and is_tabulable(instruction):
            columns[sources[instruction], instruction.dtype][instruction] = None
        elif instruction in used_instructions:
            used_instructions.update(instruction.operands)

    tables, lookups = [], []
    for (counter, dtype), values in columns.items():
        vector_length = VECTOR_BYTES // dtype.itemsize
        width = -(-len(values) // vector_length) * vector_length
        element_count = width * row_counts[counter]
        if width > _MAX_TABLE_COLUMNS or element_count > _MAX_TABLE_ELEMENTS:
            continue
        table = LookupTable(
            Builder(row_counts[counter], group_size),
            Allocation("global", dtype, element_count),
            Allocation("input", dtype, element_count, row_length=width),
        )
        shared_instructions = [
            x for x in instructions if sources[x] is None or sources[x] is counter
        ]
        _copy_columns(table, shared_instructions, counter, list(values))
        tables.append(table)
        lookups += [(value, counter, table.input, column) for column, value in enumerate(values)]
    for value, counter, allocation, column in lookups:
        value.operation, value.operands, value.attribute = (
            "lookup",
            (counter,),
            (allocation, column),
        )
    return tables


def _find_sources(instructions: list[Value], counters: Collection[Value]) -> dict[Value, Any]:
    """Map each value to the only counter that it depends on, to None if none, or to _VARYING."""
    sources: dict[Value, Any] = {counter: counter for counter in counters}
    for instruction in instructions:
        attribute = instruction.attribute
        is_pure = attribute is None or (
            isinstance(attribute, Allocation) and attribute.space == "input"
        )
        distinct_sources = {
            sources.get(x, _VARYING) for x in instruction.operands if not x.is_constant
        }
        distinct_sources.discard(None)
        is_varying = not is_pure or not instruction.operands or len(distinct_sources) > 1
        sources[instruction] = _VARYING if is_varying else next(iter(distinct_sources), None)
    return sources


def _copy_columns(
    table: LookupTable, instructions: list[Value], counter: Value, columns: list[Value]
) -> None:
    """Emit `instructions` into the table's kernel, with a thread for each value of `counter`."""
    builder = table.builder
    copies = {counter: builder.global_index}
    with builder.emit_if(builder.global_index < builder.task_count):
        for x in instructions:
            operands = tuple(copies.get(operand, operand) for operand in x.operands)
            copies[x] = builder.append(x.operation, x.dtype, operands, x.attribute)
        row_offset = builder.global_index * table.input.row_length
        for column, value in enumerate(columns):
            builder.store(table.output, row_offset + column, copies[value])
