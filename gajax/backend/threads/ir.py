"""The intermediate representation of a kernel: scalar instructions in structured control flow.

The builder folds constants, shares common subexpressions and forms every fused multiply-add. No
later stage changes the rounding, so a function has the same bits in every kernel that calls it.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from gajax.backend.threads.operations import get_function

BOOL, INT32 = np.dtype(bool), np.dtype(np.int32)
MAX_INSTRUCTIONS = 150_000  # Before dead-code elimination. Compile time grows with the count.

type Operand = Value | int | float | np.generic


class UnsupportedError(Exception):
    """The function cannot be a kernel. The message names the construct that prevents it."""


@dataclass(eq=False)
class Allocation:
    """A flat array. Inputs are read-only, and shared memory exists once for each thread group."""

    space: Literal["input", "global", "shared"]
    dtype: np.dtype[Any]
    size: int
    contents: Any = None  # The array that an input is bound to.
    row_length: int = 1  # Of a table, which the `lookup` instruction reads by row and column.


@dataclass(eq=False)
class Block:
    """A sequence of instructions, and the values that it yields to its loop or branch."""

    instructions: list[Value] = field(default_factory=list)
    results: Sequence[Value] = ()
    is_open: bool = True  # Whether its values are in scope at the builder's position.


class Region(NamedTuple):
    """The attribute of a `while` (blocks: condition, body) or an `if` (blocks: then, else)."""

    variables: Sequence[Value]  # Assigned from the blocks' results, and readable afterwards.
    blocks: tuple[Block, Block]
    trip_count: int | None = None  # If static, the first variable counts from 0 up to it.


def _define_operator(operation: str, is_reflected: bool = False) -> Callable[[Value, Any], Value]:
    def apply_operator(value: Value, other: Operand) -> Value:
        operands = (other, value) if is_reflected else (value, other)
        return value.builder.apply(operation, *operands)

    return apply_operator


class Value:
    """An instruction and its scalar result. Python numbers take the other operand's dtype."""

    __slots__ = "attribute", "block", "builder", "dtype", "operands", "operation"
    __array_ufunc__ = None  # NumPy scalars then defer to the reflected operators.

    def __init__(
        self,
        builder: Builder,
        operation: str,
        dtype: np.dtype[Any],
        operands: Sequence[Value] = (),
        attribute: Any = None,
    ) -> None:
        self.builder, self.block = builder, builder.block
        self.operation, self.dtype = operation, dtype
        self.operands, self.attribute = operands, attribute

    @property
    def is_constant(self) -> bool:
        return self.operation == "constant"

    def __bool__(self) -> bool:
        raise TypeError("A kernel's Value has no truth value. Use Builder.select or emit_if.")

    __add__, __radd__ = _define_operator("add"), _define_operator("add", True)
    __sub__, __rsub__ = _define_operator("sub"), _define_operator("sub", True)
    __mul__, __rmul__ = _define_operator("mul"), _define_operator("mul", True)
    __truediv__, __rtruediv__ = _define_operator("div"), _define_operator("div", True)
    __and__, __rand__ = _define_operator("and"), _define_operator("and", True)
    __or__, __ror__ = _define_operator("or"), _define_operator("or", True)
    __xor__, __rxor__ = _define_operator("xor"), _define_operator("xor", True)
    __lt__, __gt__ = _define_operator("lt"), _define_operator("lt", True)
    __le__, __ge__ = _define_operator("le"), _define_operator("le", True)
    __lshift__ = _define_operator("shift_left")
    __rshift__ = _define_operator("shift_right_logical")
    equals, differs_from = _define_operator("eq"), _define_operator("ne")

    def __neg__(self) -> Value:
        return self.builder.apply("neg", self)

    def __abs__(self) -> Value:
        return self.builder.apply("abs", self)

    def __invert__(self) -> Value:
        return self ^ ~self.dtype.type(0)

    def __divmod__(self, divisor: int) -> tuple[Value, Value]:
        """Return the quotient and remainder of a non-negative int32 by `divisor`."""
        quotient = (self.astype(np.uint32) / divisor).astype(INT32)
        return quotient, self - quotient * divisor

    def astype(self, dtype: DTypeLike) -> Value:
        dtype = np.dtype(dtype)
        if dtype == self.dtype:
            return self
        if dtype == BOOL:
            return self.differs_from(0)
        return self.builder.apply("convert", self, dtype=dtype)


# For each operation, the right operand that leaves the left one unchanged.
_IDENTITIES = {"mul": 1, "div": 1} | dict.fromkeys(
    ["add", "sub", "or", "xor", "shift_left", "shift_right_arithmetic", "shift_right_logical"], 0
)
_COMMUTATIVE = frozenset(["add", "mul", "and", "or", "xor"])
_COMPARISONS = frozenset(["eq", "ne", "lt", "le"])


class Builder:
    """Appends instructions to a kernel of `task_count` threads, `threads_per_block` per block.

    The last group is filled up with threads whose `global_index` is `task_count` or more.
    """

    def __init__(self, task_count: int, threads_per_block: int) -> None:
        self.task_count, self.threads_per_block = task_count, threads_per_block
        self.group_count = -(-task_count // threads_per_block)
        self.body = self.block = Block()
        self._instruction_count = 0
        self._expressions: dict[Any, Value] = {}
        self.group_index = self.append("group_index", INT32)
        self.thread_index = self.append("thread_index", INT32)  # Within the group.
        self.global_index = self.group_index * threads_per_block + self.thread_index

    def create_constant(self, number: Any, dtype: DTypeLike) -> Value:
        scalar = np.asarray(number).astype(dtype)[()]
        key = scalar.dtype, scalar.tobytes()
        if key not in self._expressions:
            self._expressions[key] = Value(self, "constant", scalar.dtype, (), scalar)
            self._expressions[key].block = self.body
        return self._expressions[key]

    def to_value(self, operand: Operand, dtype: DTypeLike = INT32) -> Value:
        return operand if isinstance(operand, Value) else self.create_constant(operand, dtype)

    def apply(self, operation: str, *operands: Operand, dtype: Any = None) -> Value:
        """Return the result of one of the pure `operations`. Its operands share a dtype."""
        common_dtype = next(x.dtype for x in operands if isinstance(x, Value))
        values = [self.to_value(x, common_dtype) for x in operands]
        if any(x.dtype != common_dtype for x in values):
            raise TypeError(f"{operation} got the dtypes {[str(x.dtype) for x in values]}.")
        if dtype is None:
            dtype = BOOL if operation in _COMPARISONS else common_dtype
        if all(x.is_constant for x in values):
            with np.errstate(all="ignore"):
                result = get_function(operation, dtype)(*(x.attribute for x in values))
            return self.create_constant(result, dtype)
        if (
            len(values) == 2
            and (simplified_value := self._simplify(operation, *values)) is not None
        ):
            return simplified_value
        return self._intern(operation, dtype, tuple(values))

    def _simplify(self, operation: str, left: Value, right: Value) -> Value | None:
        if left.is_constant and operation in _COMMUTATIVE:
            return self.apply(operation, right, left)
        is_float = left.dtype.kind == "f"
        if right.is_constant:
            number = right.attribute
            if number == _IDENTITIES.get(operation):
                return left
            if operation == "mul" and is_float and number == -1:
                return -left
            if operation in ("and", "mul") and not is_float and number == 0:
                return right
            if operation in ("and", "or") and not ~number:
                return left if operation == "and" else right
        if is_float and operation in ("add", "sub"):
            if right.operation == "mul":
                x, y = right.operands
                return self.apply("fma", x if operation == "add" else -x, y, left)
            if left.operation == "mul":
                return self.apply("fma", *left.operands, right if operation == "add" else -right)
        return None

    def select(self, condition: Value | bool, if_true: Operand, if_false: Operand) -> Value:
        """Return `if_true` if `condition` else `if_false`. Two Python numbers give an int32."""
        dtype = next((x.dtype for x in (if_true, if_false) if isinstance(x, Value)), INT32)
        options = self.to_value(if_true, dtype), self.to_value(if_false, dtype)
        condition = self.to_value(condition, BOOL)
        if condition.is_constant or options[0] is options[1]:
            return options[0 if condition.attribute else 1]
        return self._intern("select", dtype, (condition, *options))

    def make_opaque(self, value: Value) -> Value:
        """Return a copy of the 32-bit integer `value` that the compiler cannot optimize through."""
        return value if value.is_constant else self.append("hide", value.dtype, (value,))

    def load(self, allocation: Allocation, index: Value | int) -> Value:
        """Return `allocation[index]`. `index` must be within bounds."""
        create = self._intern if allocation.space == "input" else self.append
        return create("load", allocation.dtype, (self.to_value(index),), allocation)

    def store(self, allocation: Allocation, index: Value | int, value: Operand) -> None:
        stored_value = self.to_value(value, allocation.dtype).astype(allocation.dtype)
        self.append("store", allocation.dtype, (self.to_value(index), stored_value), allocation)

    def set_flag(self, allocation: Allocation, index: int) -> None:
        """Set bit 0 of an int32 atomically, so that several threads may do so at once."""
        self.append("set_flag", INT32, (self.to_value(index),), allocation)

    def shuffle(self, value: Value, team_size: int, member: Value | int) -> Value:
        """Return the `value` of one member of this thread's team.

        A team is `team_size` consecutive threads in a group of one warp. All must call this.
        """
        if value.is_constant:
            return value
        first_thread = divmod(self.thread_index, team_size)[0] * team_size
        mask = self.create_constant(2**team_size - 1, np.uint32) << first_thread.astype(np.uint32)
        return self.append("shuffle", value.dtype, (value, first_thread + member, mask), team_size)

    def synchronize(self) -> None:
        """Wait for all threads of the group, which must all reach this barrier."""
        self.append("barrier", BOOL)

    def branch(
        self,
        condition: Value,
        if_true: Callable[[], Sequence[Value] | None],
        if_false: Callable[[], Sequence[Value] | None] = lambda: None,
    ) -> list[Value]:
        """Run one of two functions in each thread, and return its results."""
        if condition.is_constant:
            return list((if_true if condition.attribute else if_false)() or ())
        blocks = self._build_block(if_true), self._build_block(if_false)
        variables = [Value(self, "variable", x.dtype) for x in blocks[0].results]
        self.append("if", BOOL, (condition,), Region(variables, blocks))
        pairs = zip(*(block.results for block in blocks), variables, strict=True)
        return [x if x is y else variable for x, y, variable in pairs]

    @contextmanager
    def emit_if(self, condition: Value) -> Iterator[None]:
        """Run the instructions of the `with` block only in threads where `condition` holds."""
        with self._open_block() as block:
            yield
        self.append("if", BOOL, (condition,), Region((), (block, Block())))

    def loop_while(
        self,
        condition: Callable[[list[Value]], Value],
        body: Callable[[list[Value]], Sequence[Value]],
        initial_carry: Sequence[Value],
        trip_count: int | None = None,
    ) -> list[Value]:
        """Emit a `lax.while_loop` on a list of scalars. Iteration counts may differ by thread."""
        variables = [Value(self, "variable", x.dtype) for x in initial_carry]
        blocks = (
            self._build_block(lambda: [condition(variables)]),
            self._build_block(lambda: body(variables)),
        )
        self.append("while", BOOL, tuple(initial_carry), Region(variables, blocks, trip_count))
        return variables

    def loop_range(
        self,
        iteration_count: Value | int,
        body: Callable[[Value, list[Value]], Sequence[Value] | None],
        initial_carry: Sequence[Value] = (),
    ) -> list[Value]:
        """Emit a `lax.fori_loop` from 0 to `iteration_count`, on a list of scalars."""
        zero = self.to_value(0)
        if isinstance(iteration_count, int) and iteration_count <= 1:
            return list(
                (body(zero, list(initial_carry)) or ()) if iteration_count else initial_carry
            )
        return self.loop_while(
            lambda carry: carry[0] < iteration_count,
            lambda carry: [carry[0] + 1, *(body(carry[0], carry[1:]) or ())],
            [zero, *initial_carry],
            iteration_count if isinstance(iteration_count, int) else None,
        )[1:]

    def distribute_tasks(self, task_count: int, task: Callable[[Value], None]) -> None:
        """Run `task(index)` for each index below `task_count`, divided among a block's threads."""

        def run_task(iteration: Value, _: list[Value]) -> None:
            index = iteration * self.threads_per_block + self.thread_index
            if task_count % self.threads_per_block:
                self.branch(index < task_count, lambda: task(index))
            else:
                task(index)

        self.loop_range(-(-task_count // self.threads_per_block), run_task)

    @contextmanager
    def _open_block(self) -> Iterator[Block]:
        parent, self.block = self.block, Block()
        yield self.block
        self.block.is_open, self.block = False, parent

    def _build_block(self, function: Callable[[], Sequence[Value] | None]) -> Block:
        with self._open_block() as block:
            block.results = function() or ()
        return block

    def _intern(
        self, operation: str, dtype: np.dtype[Any], operands: Sequence[Value], attribute: Any = None
    ) -> Value:
        key = operation, dtype, operands, attribute
        value = self._expressions.get(key)
        if value is None or not value.block.is_open:
            value = self._expressions[key] = self.append(operation, dtype, operands, attribute)
        return value

    def append(
        self,
        operation: str,
        dtype: np.dtype[Any],
        operands: Sequence[Value] = (),
        attribute: Any = None,
    ) -> Value:
        self._instruction_count += 1
        if self._instruction_count > MAX_INSTRUCTIONS:
            raise UnsupportedError(f"more than {MAX_INSTRUCTIONS:,} operations")
        value = Value(self, operation, dtype, operands, attribute)
        self.block.instructions.append(value)
        return value


def walk_instructions(block: Block) -> Iterator[Value]:
    """Yield all instructions in program order, a loop or branch before its contents."""
    for instruction in block.instructions:
        yield instruction
        if isinstance(instruction.attribute, Region):
            for child in instruction.attribute.blocks:
                yield from walk_instructions(child)
