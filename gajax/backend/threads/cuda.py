"""Lowering of a kernel to MLIR, which Mosaic GPU, the compiler behind Pallas, turns into PTX."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, gpu, llvm, math, scf

from gajax.backend.threads.ir import BOOL, INT32, Allocation, Block, Builder, Region, Value
from gajax.backend.threads.operations import MATH_FUNCTIONS
from gajax.backend.threads.optimize import VECTOR_BYTES

_UNROLLED_INSTRUCTIONS, _MAX_UNROLL = 256, 8  # More would cost registers, and so occupancy.

# For each operation, its name in the arith dialect for floats, signed and unsigned integers.
_ARITHMETIC = {
    "add": ("addf", "addi", "addi"),
    "and": (None, "andi", "andi"),
    "div": ("divf", "divsi", "divui"),
    "max": ("maximumf", "maxsi", "maxui"),
    "min": ("minimumf", "minsi", "minui"),
    "mul": ("mulf", "muli", "muli"),
    "or": (None, "ori", "ori"),
    "rem": (None, "remsi", "remui"),
    "select": ("select", "select", "select"),
    "shift_left": (None, "shli", "shli"),
    "shift_right_arithmetic": (None, "shrsi", "shrsi"),
    "shift_right_logical": (None, "shrui", "shrui"),
    "sub": ("subf", "subi", "subi"),
    "xor": (None, "xori", "xori"),
}
_PREDICATES = {
    "eq": ("OEQ", "eq", "eq"),
    "le": ("OLE", "sle", "ule"),
    "lt": ("OLT", "slt", "ult"),
    "ne": ("UNE", "ne", "ne"),
}
# Hardware instructions for float32. They are accurate to 2 ulp (log2 near 1: to 2^-22 absolutely),
# and flush denormals, as XLA does on a CPU.
_FLOAT32_INTRINSICS = {
    "div": "div.full.ftz",
    "exp2": "ex2.approx.ftz.f",
    "log2": "lg2.approx.ftz.f",
    "reciprocal": "rcp.approx.ftz.f",
    "sqrt": "sqrt.approx.ftz.f",
}


def call_kernel(
    builder: Builder, memories: Sequence[Allocation], *inputs: jax.Array
) -> dict[Allocation, jax.Array]:
    """Launch a kernel on its flat `inputs`, and return the contents of its global memories.

    `memories` lists all that it accesses, the inputs in the order given.
    """
    spaces = {
        space: [allocation for allocation in memories if allocation.space == space]
        for space in ("input", "global", "shared")
    }
    # Shared arrays are not padded, so the wider elements go first to be aligned.
    spaces["shared"].sort(key=lambda allocation: -allocation.dtype.itemsize)
    input_shapes, output_shapes, shared_shapes = (
        [jax.ShapeDtypeStruct((x.size,), _get_storage_dtype(x.dtype)) for x in group]
        for group in spaces.values()
    )

    def emit_body(context: Any, *references: Any) -> None:
        ordered_allocations = [allocation for group in spaces.values() for allocation in group]
        pointers = map(mgpu.utils.memref_ptr, [*references[:-1], *references[-1]])
        emitter = _Emitter(context.module, dict(zip(ordered_allocations, pointers, strict=True)))
        emitter.emit_block(builder.body)

    kernel = mgpu.as_gpu_kernel(
        emit_body,
        grid=(builder.group_count, 1, 1),
        block=(builder.threads_per_block, 1, 1),
        in_shape=input_shapes,
        out_shape=output_shapes,
        smem_scratch_shape=shared_shapes,
        kernel_name="gajax",
    )
    results = kernel(*(x.astype(_get_storage_dtype(x.dtype)) for x in inputs))
    return {x: result.astype(x.dtype) for x, result in zip(spaces["global"], results, strict=True)}


def _get_storage_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(np.uint8) if dtype == BOOL else dtype


def _get_type(dtype: np.dtype[Any]) -> Any:
    if dtype.kind == "f":
        return ir.F32Type.get() if dtype.itemsize == 4 else ir.F64Type.get()
    return ir.IntegerType.get_signless(1 if dtype == BOOL else 8 * dtype.itemsize)


def _emit_constant(number: Any, dtype: np.dtype[Any]) -> Any:
    if dtype.kind == "f":
        return arith.constant(_get_type(dtype), float(number))
    signed_bits = np.asarray(number, dtype).view(f"i{dtype.itemsize}")
    return arith.constant(_get_type(dtype), int(signed_bits))


def _emit_conversion(x: Any, source: np.dtype[Any], target: np.dtype[Any]) -> Any:
    result_type, is_signed = _get_type(target), source.kind == "i"
    if result_type == x.type:
        return x
    is_wider = source == BOOL or target.itemsize > source.itemsize
    if source.kind == "f" and target.kind == "f":
        return (arith.extf if is_wider else arith.truncf)(result_type, x)
    if source.kind == "f":
        name = "llvm.fptosi.sat" if target.kind == "i" else "llvm.fptoui.sat"
        return llvm.call_intrinsic(result_type, name, [x], [], [])
    if target.kind == "f":
        return (arith.sitofp if is_signed else arith.uitofp)(result_type, x)
    extend = arith.extsi if is_signed else arith.extui
    return (extend if is_wider else arith.trunci)(result_type, x)


class _Emitter:
    def __init__(self, module: Any, pointers: dict[Allocation, Any]) -> None:
        self.module, self.pointers = module, pointers
        self.values: dict[Value, Any] = {}
        self.declared_functions: set[str] = set()

    def emit_block(self, block: Block) -> list[Any]:
        for instruction in block.instructions:
            emit = getattr(self, f"_emit_{instruction.operation}", self._emit_arithmetic)
            self.values[instruction] = emit(instruction)
        return list(map(self._read_value, block.results))

    def _read_value(self, value: Value) -> Any:
        if value.is_constant:
            return _emit_constant(value.attribute, value.dtype)
        return self.values[value]

    def _emit_arithmetic(self, instruction: Value) -> Any:
        operation, operands = (
            instruction.operation,
            list(map(self._read_value, instruction.operands)),
        )
        dtype, result_type = instruction.operands[-1].dtype, _get_type(instruction.dtype)
        variant, x = {"f": 0, "i": 1}.get(dtype.kind, 2), operands[0]
        if dtype == np.float32 and operation in _FLOAT32_INTRINSICS:
            name = f"llvm.nvvm.{_FLOAT32_INTRINSICS[operation]}"
            return llvm.call_intrinsic(result_type, name, operands, [], [])
        if operation in _ARITHMETIC:
            return getattr(arith, str(_ARITHMETIC[operation][variant]))(*operands)
        if operation in _PREDICATES:
            name = _PREDICATES[operation][variant]
            if dtype.kind == "f":
                return arith.cmpf(getattr(arith.CmpFPredicate, name), *operands)
            return arith.cmpi(getattr(arith.CmpIPredicate, name), *operands)
        if operation in MATH_FUNCTIONS:
            return self._call_libdevice(f"__nv_{operation}{'f' * (dtype == np.float32)}", operands)
        match operation:
            case "abs" if dtype.kind == "f":
                return llvm.call_intrinsic(result_type, "llvm.fabs", operands, [], [])
            case "abs":
                return math.absi(x) if dtype.kind == "i" else x
            case "bitcast":
                return arith.bitcast(result_type, x)
            case "convert":
                return _emit_conversion(x, dtype, instruction.dtype)
            case "fma":
                return llvm.call_intrinsic(result_type, "llvm.fma", operands, [], [])
            case "neg":
                return (
                    arith.negf(x) if dtype.kind == "f" else arith.subi(_emit_constant(0, dtype), x)
                )
            case "reciprocal":
                return arith.divf(_emit_constant(1, dtype), x)
        raise NotImplementedError(f"The operation {operation} has no CUDA lowering.")

    def _call_libdevice(self, name: str, operands: list[Any]) -> Any:
        result_type = operands[0].type
        if name not in self.declared_functions:
            self.declared_functions.add(name)
            parameters = ", ".join(str(x.type) for x in operands)
            signature = ir.Type.parse(f"!llvm.func<{result_type} ({parameters})>")
            with ir.InsertionPoint.at_block_begin(self.module.body):
                llvm.LLVMFuncOp(name, ir.TypeAttr.get(signature))
        return llvm.call(result_type, operands, [], [], callee=name)

    def _emit_thread_index(self, _: Value) -> Any:
        return arith.index_cast(_get_type(INT32), gpu.thread_id(gpu.Dimension.x))

    def _emit_group_index(self, _: Value) -> Any:
        return arith.index_cast(_get_type(INT32), gpu.block_id(gpu.Dimension.x))

    def _emit_hide(self, instruction: Value) -> Any:
        x = self._read_value(instruction.operands[0])
        return llvm.inline_asm(x.type, [x], "mov.b32 $0, $1;", "=r,r", has_side_effects=True)

    def _emit_shuffle(self, instruction: Value) -> Any:
        """Emit a warp shuffle for each 32-bit word of the value, which is the hardware's limit."""
        value, source, mask = map(self._read_value, instruction.operands)
        dtype, word_type = instruction.dtype, _get_type(INT32)

        def exchange_word(word: Any) -> Any:
            operands = [mask, word, source, _emit_constant(31, INT32)]
            return llvm.call_intrinsic(word_type, "llvm.nvvm.shfl.sync.idx.i32", operands, [], [])

        if dtype.itemsize < 4:
            return _emit_conversion(
                exchange_word(_emit_conversion(value, dtype, INT32)), INT32, dtype
            )
        words = llvm.bitcast(ir.VectorType.get((dtype.itemsize // 4,), word_type), value)
        for index in range(dtype.itemsize // 4):
            position = _emit_constant(index, INT32)
            words = llvm.insertelement(
                words, exchange_word(llvm.extractelement(words, position)), position
            )
        return llvm.bitcast(value.type, words)

    def _emit_barrier(self, _: Value) -> None:
        gpu.barrier()

    def _get_pointer(self, instruction: Value) -> Any:
        """Return the accessed pointer. A constant index term is added last, as an immediate."""
        allocation, index = instruction.attribute, instruction.operands[0]
        has_offset = index.operation == "add" and index.operands[1].is_constant
        pointer, element_type = (
            self.pointers[allocation],
            _get_type(_get_storage_dtype(allocation.dtype)),
        )
        for term in index.operands if has_offset else [index]:
            pointer = mgpu.utils.getelementptr(pointer, [self._read_value(term)], element_type)
        return pointer

    def _emit_load(self, instruction: Value) -> Any:
        dtype = _get_storage_dtype(instruction.dtype)
        loaded_value = llvm.load(_get_type(dtype), self._get_pointer(instruction))
        return _emit_conversion(loaded_value, dtype, instruction.dtype)

    def _emit_store(self, instruction: Value) -> None:
        dtype, value = instruction.dtype, self._read_value(instruction.operands[1])
        stored_value = _emit_conversion(value, dtype, _get_storage_dtype(dtype))
        llvm.store(stored_value, self._get_pointer(instruction))

    def _emit_set_flag(self, instruction: Value) -> None:
        pointer, one = self._get_pointer(instruction), _emit_constant(1, INT32)
        llvm.atomicrmw(llvm.AtomicBinOp._or, pointer, one, llvm.AtomicOrdering.monotonic)

    def _emit_lookup(self, instruction: Value) -> Any:
        """Emit a full vector load and extract one column. LLVM merges loads of adjacent columns."""
        allocation, column = instruction.attribute
        length, element_type = (
            VECTOR_BYTES // allocation.dtype.itemsize,
            _get_type(allocation.dtype),
        )
        row = arith.extui(_get_type(np.dtype(np.int64)), self._read_value(instruction.operands[0]))
        row_offset = arith.muli(row, arith.constant(row.type, allocation.row_length))
        pointer = mgpu.utils.getelementptr(self.pointers[allocation], [row_offset], element_type)
        pointer = mgpu.utils.getelementptr(pointer, [column // length * length], element_type)
        vector_type = ir.VectorType.get((length,), element_type)
        vector = llvm.load(vector_type, pointer, alignment=VECTOR_BYTES, invariant=True)
        return llvm.extractelement(vector, _emit_constant(column % length, INT32))

    def _emit_if(self, instruction: Value) -> None:
        variables, blocks, _ = instruction.attribute
        types = [_get_type(variable.dtype) for variable in variables]
        branch = scf.IfOp(self._read_value(instruction.operands[0]), types, has_else=True)
        for block, target in zip(blocks, (branch.then_block, branch.else_block), strict=True):
            with ir.InsertionPoint(target):
                scf.yield_(self.emit_block(block))
        self.values.update(zip(variables, branch.results, strict=True))

    def _emit_while(self, instruction: Value) -> None:
        """Emit a loop, unrolled if short, innermost and of static length. Rounding is the same."""
        variables, (condition, body), trip_count = instruction.attribute
        unroll_factor = 1
        if trip_count and not any(isinstance(x.attribute, Region) for x in body.instructions):
            unroll_factor = max(
                min(_UNROLLED_INSTRUCTIONS // len(body.instructions), _MAX_UNROLL), 1
            )
            unroll_factor = 1 << unroll_factor.bit_length() - 1

        def emit_iterations(iteration_count: int, carry: Sequence[Any]) -> Sequence[Any]:
            for _ in range(iteration_count):
                self.values.update(zip(variables, carry, strict=True))
                carry = self.emit_block(body)
            return carry

        types = [_get_type(variable.dtype) for variable in variables]
        initial_carry = list(map(self._read_value, instruction.operands))
        loop = scf.WhileOp(types, emit_iterations((trip_count or 0) % unroll_factor, initial_carry))
        condition_block, body_block = (
            loop.before.blocks.append(*types),
            loop.after.blocks.append(*types),
        )
        with ir.InsertionPoint(condition_block):
            self.values.update(zip(variables, condition_block.arguments, strict=True))
            scf.condition(self.emit_block(condition)[0], condition_block.arguments)
        with ir.InsertionPoint(body_block):
            scf.yield_(emit_iterations(unroll_factor, body_block.arguments))
        self.values.update(zip(variables, loop.results, strict=True))
