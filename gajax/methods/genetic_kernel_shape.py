"""How the GA's kernel divides a seed's work among threads, by a model of its instruction count."""

import math
from typing import Any

import numpy as np

from gajax import ga
from gajax.backend.threads.launch import WARP_SIZE
from gajax.methods.genetic_kernel import KernelShape, count_shared_bytes

# Limits of an H100. On another GPU the chosen shape may be slower, but is still correct.
_MULTIPROCESSORS, _SCHEDULERS, _SHARED_BYTES, _MAX_RESIDENT_WARPS = 132, 4, 227 * 1024, 12
# The idle cycles for each instruction of a warp that runs alone, and of one lane's recursion.
_STALL, _RECURSION_STALL = 0.6, 3.0
_SEPARATE_OPERATORS = 150_000  # The cycles of a generation's launches, if only losses are a kernel.
_MAX_LANES, _MAX_LANE_REGISTERS, _MAX_SHARED_OPERATIONS = 8, 64, 150
_LOOP_INSTRUCTIONS, _EXTINCTION_RATE = 3, 1 / 16


def choose_shape(
    plan: ga.Plan,
    dtype: Any,
    seed_count: int,
    sample_count: int,
    operation_count: int,
    may_share_threads: bool,
    is_recursive: bool,
) -> KernelShape | None:
    """Return the fastest shape, or None if a thread for each chromosome would be faster.

    That holds for a few seeds with a large population, whose groups would leave the GPU idle.
    `operation_count` is for one sample. `may_share_threads` allows several lanes in a thread.
    If `is_recursive`, each sample waits for the last, and only other lanes can fill the wait.
    """
    gene_count, child_count = len(plan.genome.bits), plan.population - plan.survivors
    words_per_value = np.dtype(dtype).itemsize // 4
    max_lanes = min(_MAX_LANES, _MAX_LANE_REGISTERS // (gene_count * words_per_value))
    if not may_share_threads or operation_count > _MAX_SHARED_OPERATIONS:
        max_lanes = 1
    # The instructions of one warp, as counted in the compiled kernel.
    variation_instructions = (
        gene_count * plan.pairs / WARP_SIZE * (96 * plan.genome.max_gene_bytes + 80)
    )
    sort_levels = (plan.population - 1).bit_length()
    sort_warps, sort_instructions = max(2**sort_levels / 8 / WARP_SIZE, 1), 28 * sort_levels**2
    max_resident_groups = _SHARED_BYTES // (count_shared_bytes(plan, dtype) + 1024)

    def count_loss_instructions(lane_count: int) -> int:
        return sample_count * (lane_count * operation_count * words_per_value + _LOOP_INSTRUCTIONS)

    def estimate_cycles(shape: KernelShape) -> float:
        warps, loss_instructions = (
            shape.thread_count // WARP_SIZE,
            count_loss_instructions(shape.lane_count),
        )
        normal_passes, extinction_passes = (
            -(-n // (WARP_SIZE * shape.lane_count)) for n in (child_count, plan.population)
        )
        total_instructions = (
            (normal_passes + _EXTINCTION_RATE * (extinction_passes - normal_passes))
            * loss_instructions
            + variation_instructions
            + sort_warps * sort_instructions
        )
        serial_instructions = (
            -(-normal_passes // warps) * loss_instructions
            + variation_instructions / warps
            + math.ceil(sort_warps / warps) * sort_instructions
        )
        seeds_per_multiprocessor = -(-seed_count // _MULTIPROCESSORS)
        waves = -(
            -seeds_per_multiprocessor
            // max(min(max_resident_groups, _MAX_RESIDENT_WARPS // warps), 1)
        )
        stall = max(_STALL, is_recursive * _RECURSION_STALL / shape.lane_count)
        return (
            max(seeds_per_multiprocessor * total_instructions / _SCHEDULERS, serial_instructions)
            + stall * waves * serial_instructions
        )

    shapes = (
        KernelShape(WARP_SIZE << n, lane_count + 1)
        for n in range(4)
        for lane_count in range(max(max_lanes, 1))
    )
    best_shape = min(shapes, key=estimate_cycles)
    warps_per_scheduler = (
        seed_count * plan.population / (WARP_SIZE * _SCHEDULERS * _MULTIPROCESSORS)
    )
    unfused_cycles = _SEPARATE_OPERATORS + count_loss_instructions(1) * (
        max(warps_per_scheduler, 1) + _STALL
    )
    # With many seeds, XLA's operators cost far more than their launches.
    is_underfilled = seed_count < _MULTIPROCESSORS and plan.population > best_shape.thread_count
    return None if is_underfilled and unfused_cycles < estimate_cycles(best_shape) else best_shape
