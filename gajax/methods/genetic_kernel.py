"""Many generations in one GPU kernel: `ga.step`, computed by a thread group for each seed.

The population stays in shared memory. Given equal losses, results equal `ga.step`'s bit for bit.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from gajax import ga
from gajax.backend.threads.arrays import Array, bind_constant, create_register_array
from gajax.backend.threads.ir import INT32, Allocation, Builder, Value
from gajax.backend.threads.launch import WARP_SIZE, bind_inputs, launch_kernel
from gajax.backend.threads.sorting import SharedSort
from gajax.backend.threads.threefry import compute_threefry
from gajax.backend.threads.translate import call_function
from gajax.ga import operators
from gajax.ga.generation import NO_LIMIT, update_counters
from gajax.parameters import Grid

MAX_SHARED_BYTES = 99 * 1024  # The limit for a group on every supported GPU.
_PAIRING_KEY, _SPLICE_KEY, _MUTATION_KEY, _IMMIGRANT_KEY = range(4)  # In the order of `ga.step`.


class KernelShape(NamedTuple):
    """How a seed's work is divided. It affects the speed, and never the result."""

    thread_count: int = WARP_SIZE  # A power of two.
    lane_count: int = 1  # The chromosomes that a thread simulates at once, sharing its data loads.


class _SharedMemory:
    """The arrays of one seed. Those with two axes are flattened, with the gene first."""

    def __init__(self, plan: ga.Plan, dtype: Any) -> None:
        gene_count = len(plan.genome.bits)
        gene_dtype = np.uint16 if max(plan.genome.bits) <= 16 else np.uint32
        self.population_width = plan.survivors + 2 * plan.pairs  # The population, or one more.
        self.sort = SharedSort(plan.population, np.dtype(dtype))
        self.arrays = [self.sort.keys, self.sort.indices]
        self.population = self._allocate_buffer(gene_dtype, gene_count * self.population_width)
        self.losses = self._allocate_buffer(dtype, plan.population)
        self.best = self._allocate_buffer(gene_dtype, gene_count)
        self.parents = self._allocate_buffer(gene_dtype, gene_count * plan.parents)
        self.parent_losses = self._allocate_buffer(dtype, plan.parents)
        self.parents_differ = self._allocate_buffer(INT32, 1)
        self.keys = self._allocate_buffer(np.uint32, 8)
        self.mates = self._allocate_buffer(np.uint16, 2 * plan.pairs)  # Indices among the parents.

    def _allocate_buffer(self, dtype: Any, element_count: int) -> Allocation:
        self.arrays.append(Allocation("shared", np.dtype(dtype), element_count))
        return self.arrays[-1]


def count_shared_bytes(plan: ga.Plan, dtype: Any) -> int:
    """Return the shared memory that the kernel allocates for a seed."""
    return sum(x.size * x.dtype.itemsize for x in _SharedMemory(plan, dtype).arrays)


def supports_plan(plan: ga.Plan, dtype: Any) -> bool:
    """Return whether the operators are the paper's, and the population fits in shared memory."""
    is_default = (plan.crossover, plan.mutate) == (operators.crossover, operators.mutate)
    fits_in_memory = count_shared_bytes(plan, dtype) <= MAX_SHARED_BYTES
    return is_default and plan.selection == "rank" and fits_in_memory


def evolve_block(
    compute_losses: Callable[[jax.Array, Any], jax.Array],
    plan: ga.Plan,
    shape: KernelShape,
    max_generations: int,
    shared_args: tuple[Any, Grid, ga.Rates],
    keys: jax.Array,
    generation_counts: jax.Array,
    states: ga.State,
) -> tuple[ga.State, jax.Array, jax.Array]:
    """Run each seed for its `generation_counts`, at most `max_generations`, or until it stops.

    `shared_args` holds the data, the grid and the rates. The other arrays have a first axis of
    seeds.

    Returns:
        The new states; and for each generation, as [seeds, max_generations], the best error and
        whether it was an extinction. Entries past a seed's last generation are undefined.
    """
    seed_count, dtype = len(keys), states.errors.dtype
    builder = Builder(seed_count * shape.thread_count, shape.thread_count)
    history = [jax.ShapeDtypeStruct((seed_count, max_generations), x) for x in (dtype, bool)]
    shapes, structure = jax.tree.flatten((states, *history))
    outputs = [Allocation("global", x.dtype, x.size) for x in shapes]
    inputs = jax.tree.map(
        lambda x: x.get_row(builder.group_index),
        bind_inputs(builder, (keys, generation_counts, states)),
    )
    emitter = _GenerationEmitter(builder, compute_losses, plan, shape, shared_args, dtype)
    emitter.emit_run(*inputs, *jax.tree.unflatten(structure, outputs))
    results = launch_kernel(builder, outputs)
    return jax.tree.unflatten(
        structure, [x.reshape(s.shape) for x, s in zip(results, shapes, strict=True)]
    )


class _GenerationEmitter:
    """Emits one seed's program. A `ga.State` here holds only the scalar fields, in every thread."""

    def __init__(
        self,
        builder: Builder,
        compute_losses: Callable[[jax.Array, Any], jax.Array],
        plan: ga.Plan,
        shape: KernelShape,
        shared_args: tuple[Any, Grid, ga.Rates],
        dtype: Any,
    ) -> None:
        self.builder, self.compute_losses, self.plan = builder, compute_losses, plan
        self.lane_count, self.gene_count = shape.lane_count, len(plan.genome.bits)
        self.data, self.grid, self.rates = bind_inputs(builder, shared_args)
        self.memory = _SharedMemory(plan, dtype)
        self.call = partial(call_function, builder)

    def emit_run(
        self,
        key: Array,
        generation_count: Array,
        initial_state: ga.State,
        final_state: ga.State,
        best_errors: Allocation,
        extinctions: Allocation,
    ) -> None:
        builder, seed = self.builder, self.builder.group_index
        key_words, generation_limit = key.get_elements(), generation_count.get(())
        max_generations, thread_index = (
            best_errors.size // builder.group_count,
            builder.thread_index,
        )
        self._load_state(initial_state)

        def is_running(carry: list[Value]) -> Value:
            reason = self.call(ga.stop_reason, ga.State(None, None, None, *carry[1:]), self.rates)
            is_due = (carry[0] < generation_limit) & (carry[0] < max_generations)
            return is_due & reason.equals(ga.Stop.RUNNING.value)

        def run_generation(carry: list[Value]) -> list[Value]:
            # Otherwise LLVM hoists every address out of this loop, and runs out of registers.
            builder.thread_index = builder.make_opaque(thread_index) & (
                builder.threads_per_block - 1
            )
            state = self._emit_generation(key_words, ga.State(None, None, None, *carry[1:]))
            with builder.emit_if(builder.thread_index.equals(0)):
                builder.store(best_errors, seed * max_generations + carry[0], state.best_error)
                builder.store(extinctions, seed * max_generations + carry[0], state.went_extinct)
            builder.thread_index = thread_index
            return [carry[0] + 1, *state[3:]]

        scalars = [builder.to_value(0), *(field.get(()) for field in initial_state[3:])]
        scalars = builder.loop_while(is_running, run_generation, scalars)[1:]
        with builder.emit_if(builder.thread_index.equals(0)):
            for output, scalar in zip(final_state[3:], scalars, strict=True):
                builder.store(output, seed, scalar)
        self._store_state(final_state)

    def _load_state(self, state: ga.State) -> None:
        builder, shared_memory, population = self.builder, self.memory, self.plan.population

        def load_gene(flat_index: Value) -> None:
            gene, index = divmod(flat_index, population)
            self._store_gene(gene, index, state.pool.get((gene, index)))

        builder.distribute_tasks(self.gene_count * population, load_gene)
        for target, source in (
            (shared_memory.losses, state.errors),
            (shared_memory.best, state.best),
        ):
            builder.distribute_tasks(
                target.size,
                lambda i: builder.store(target, i, source.get((i,))),  # noqa: B023
            )
        builder.synchronize()
        self._rank_population()

    def _store_state(self, state: ga.State) -> None:
        builder, shared_memory, population = self.builder, self.memory, self.plan.population

        def copy_array(target: Allocation, load: Callable[[Value], Value]) -> None:
            element_count = target.size // builder.group_count
            start_index = builder.group_index * element_count
            builder.distribute_tasks(
                element_count, lambda index: builder.store(target, start_index + index, load(index))
            )

        builder.synchronize()
        copy_array(state.pool, lambda flat_index: self._load_gene(*divmod(flat_index, population)))
        copy_array(state.errors, partial(builder.load, shared_memory.losses))
        copy_array(state.best, partial(builder.load, shared_memory.best))

    def _load_gene(self, gene: Value | int, index: Value) -> Value:
        address = index + gene * self.memory.population_width
        return self.builder.load(self.memory.population, address).astype(np.uint32)

    def _store_gene(self, gene: Value | int, index: Value, bits: Value) -> None:
        self.builder.store(
            self.memory.population, index + gene * self.memory.population_width, bits
        )

    def _load_parent_gene(self, gene: Value, index: Value) -> Value:
        address = index + gene * self.plan.parents
        return self.builder.load(self.memory.parents, address).astype(np.uint32)

    def _get_gene_property(self, column: np.ndarray[Any, Any], gene: Value) -> Value:
        """Look up one of the genome's arrays of shape [genes, 1]."""
        is_uniform = (column == column[0]).all()
        return bind_constant(self.builder, column).get((0 if is_uniform else gene, 0))

    def _emit_generation(self, key: list[Value], state: ga.State) -> ga.State:
        builder, shared_memory, plan = self.builder, self.memory, self.plan

        def split_key(index: Value) -> None:
            counters = state.generation.astype(np.uint32), index.astype(np.uint32)
            for offset, word in enumerate(compute_threefry(key, *counters)):
                builder.store(shared_memory.keys, 2 * index + offset, word)

        builder.distribute_tasks(4, split_key)
        builder.distribute_tasks(plan.parents, partial(self._select_parent, state))
        builder.synchronize()

        era_length, is_first = self.rates.extinction_after.get(()), state.generation.equals(0)
        are_identical = builder.load(shared_memory.parents_differ, 0).equals(0)
        is_stagnant = are_identical | (state.era_stalled >= era_length)
        is_extinct = is_stagnant & era_length.differs_from(NO_LIMIT) & ~is_first
        survivor_count = builder.select(is_first, 0, builder.select(is_extinct, 1, plan.survivors))
        builder.branch(
            is_extinct | is_first,
            partial(self._draw_immigrants, state, survivor_count),
            partial(self._create_offspring, state),
        )
        builder.synchronize()
        self._evaluate_population(survivor_count)
        builder.synchronize()
        self._rank_population()

        min_error = shared_memory.sort.get_key(builder, 0)

        def update_best(gene: Value) -> None:
            builder.store(
                shared_memory.best,
                gene,
                self._load_gene(gene, shared_memory.sort.get_index(builder, 0)),
            )

        with builder.emit_if(min_error <= state.best_error):
            builder.distribute_tasks(self.gene_count, update_best)
        return self.call(update_counters, state, min_error, is_extinct)

    def _rank_population(self) -> None:
        builder, shared_memory = self.builder, self.memory
        with builder.emit_if(builder.thread_index.equals(0)):
            builder.store(shared_memory.parents_differ, 0, 0)
        shared_memory.sort.sort(builder, partial(builder.load, shared_memory.losses))

    def _select_parent(self, state: ga.State, rank: Value) -> None:
        """Store the parent of `rank`. An extinction's survivor is last, unless it ranks higher."""
        builder, shared_memory, sort = self.builder, self.memory, self.memory.sort
        is_displaced = state.went_extinct & rank.equals(self.plan.parents - 1)
        is_displaced &= sort.get_key(builder, rank) < builder.load(shared_memory.losses, 0)
        index = builder.select(is_displaced, 0, sort.get_index(builder, rank))
        builder.store(shared_memory.parent_losses, rank, builder.load(shared_memory.losses, index))
        best_index, differences = sort.get_index(builder, 0), builder.to_value(0, np.uint32)
        for gene in range(self.gene_count):
            bits = self._load_gene(gene, index)
            builder.store(shared_memory.parents, rank + gene * self.plan.parents, bits)
            differences |= bits ^ self._load_gene(gene, best_index)
        with builder.emit_if(differences.differs_from(0)):
            builder.set_flag(shared_memory.parents_differ, 0)

    def _load_key(self, number: int) -> list[Value]:
        return [self.builder.load(self.memory.keys, 2 * number + offset) for offset in (0, 1)]

    def _draw_words(
        self, key_number: int, width: int, use_word: Callable[[Value, Value, Value], None]
    ) -> None:
        """Call `use_word(gene, column, word)` for each of `draws.words(key, (genes, width))`."""
        builder, key, word_count = self.builder, self._load_key(key_number), self.gene_count * width
        half_count = -(-word_count // 2)

        def draw_pair(flat_index: Value) -> None:
            # If the size is odd, the last counter is paired with 0.
            has_second = (
                flat_index + half_count < word_count
                if word_count % 2
                else builder.to_value(True, bool)
            )
            second_counter = builder.select(has_second, flat_index + half_count, 0)
            words = compute_threefry(
                key, flat_index.astype(np.uint32), second_counter.astype(np.uint32)
            )
            use_word(*divmod(flat_index, width), words[0])
            builder.branch(has_second, lambda: use_word(*divmod(second_counter, width), words[1]))

        builder.distribute_tasks(half_count, draw_pair)

    def _store_survivor_gene(self, gene: Value, index: Value, bits: Value) -> None:
        """Store a survivor's gene. In the best chromosome, a one's-complement zero is swapped."""
        genome = self.plan.genome
        if self.plan.reencode_zeros:
            masks = np.where(genome.has_encoding("ones_complement"), genome.masks, np.uint32(0))
            mask = self._get_gene_property(masks, gene)
            is_zero = index.equals(0) & (bits.equals(0) | bits.equals(mask))
            bits = self.builder.select(is_zero, bits ^ mask, bits)
        self._store_gene(gene, index, bits)

    def _draw_immigrants(self, state: ga.State, survivor_count: Value) -> None:
        builder, shared_memory = self.builder, self.memory

        def store_immigrant(gene: Value, index: Value, word: Value) -> None:
            with builder.emit_if(index >= survivor_count):
                mask = self._get_gene_property(self.plan.genome.masks, gene)
                self._store_gene(gene, index, word & mask)

        def copy_best_gene(gene: Value) -> None:
            bits = builder.load(shared_memory.best, gene).astype(np.uint32)
            self._store_survivor_gene(gene, builder.to_value(0), bits)

        self._draw_words(_IMMIGRANT_KEY, self.plan.population, store_immigrant)
        with builder.emit_if(survivor_count > 0):
            builder.distribute_tasks(self.gene_count, copy_best_gene)
            builder.distribute_tasks(
                1, lambda _: builder.store(shared_memory.losses, 0, state.best_error)
            )

    def _create_offspring(self, state: ga.State) -> None:
        builder, shared_memory, plan = self.builder, self.memory, self.plan
        pairing_key = self._load_key(_PAIRING_KEY)

        def copy_survivor_gene(flat_index: Value) -> None:
            gene, index = divmod(flat_index, plan.survivors)
            self._store_survivor_gene(gene, index, self._load_parent_gene(gene, index))

        def copy_survivor_loss(index: Value) -> None:
            error = builder.load(shared_memory.parent_losses, index)
            builder.store(
                shared_memory.losses, index, builder.select(index > 0, error, state.best_error)
            )

        def choose_mates(pair: Value) -> None:
            counter = pair.astype(np.uint32)
            words = compute_threefry(pairing_key, counter, counter + plan.pairs)
            mates = self.call(partial(operators.select_pair, parent_count=plan.parents), *words)
            for mate_index, mate in enumerate(mates):
                builder.store(shared_memory.mates, pair + mate_index * plan.pairs, mate)

        builder.distribute_tasks(self.gene_count * plan.survivors, copy_survivor_gene)
        builder.distribute_tasks(plan.survivors, copy_survivor_loss)
        builder.distribute_tasks(plan.pairs, choose_mates)
        draw_flips = partial(self._draw_flips, self._load_key(_MUTATION_KEY))
        builder.distribute_tasks(self.gene_count * plan.pairs, draw_flips)
        builder.synchronize()
        self._draw_words(_SPLICE_KEY, plan.pairs, self._cross_genes)

    def _draw_flips(self, key: list[Value], flat_index: Value) -> None:
        """Store the mutation masks of two children's genes, which share their Threefry blocks."""
        plan, byte_count = self.plan, self.plan.genome.max_gene_bytes
        half_count, counter = self.gene_count * plan.pairs, flat_index.astype(np.uint32)
        blocks = [
            compute_threefry(key, counter + n * half_count, counter + (n + byte_count) * half_count)
            for n in range(byte_count)
        ]
        words = [block[word_index] for word_index in (0, 1) for block in blocks]
        for word_index in (0, 1):
            flips = self.call(
                operators.create_flip_mask, words[word_index::2], self.rates.mutation_table
            )
            gene, child = divmod(flat_index + word_index * half_count, 2 * plan.pairs)
            self._store_gene(gene, child + plan.survivors, flips)

    def _cross_genes(self, gene: Value, pair: Value, word: Value) -> None:
        """Replace the mutation masks of a pair's two children by their genes."""
        builder, plan = self.builder, self.plan
        length, mask = (
            self._get_gene_property(x, gene) for x in (plan.genome.lengths, plan.genome.masks)
        )
        offsets = 0, plan.pairs
        mates = [builder.load(self.memory.mates, pair + offset).astype(INT32) for offset in offsets]
        first_gene, second_gene = (self._load_parent_gene(gene, mate) for mate in mates)
        swapped_bits = (first_gene ^ second_gene) & self.call(
            operators.create_tail_mask, word, length
        )
        for offset, bits in zip(offsets, (first_gene, second_gene), strict=True):
            child = pair + (plan.survivors + offset)
            self._store_gene(
                gene, child, bits ^ swapped_bits ^ (self._load_gene(gene, child) & mask)
            )

    def _evaluate_population(self, survivor_count: Value) -> None:
        """Compute the losses of the chromosomes from the last index down to `survivor_count`."""
        builder, genome, dtype = self.builder, self.plan.genome, self.memory.losses.dtype

        def compute_errors(chromosomes: jax.Array, grid: Grid, data: Any) -> jax.Array:
            values = grid.to_values(ga.decode(chromosomes, genome, dtype))
            return ga.finite_or_inf(self.compute_losses(values, data))

        def evaluate_lanes(carry: list[Value]) -> list[Value]:
            # Surplus lanes repeat a chromosome.
            indices = [
                builder.apply("max", carry[0] - n, survivor_count) for n in range(self.lane_count)
            ]
            genes = [self._load_gene(gene, i) for gene in range(self.gene_count) for i in indices]
            chromosomes = create_register_array(
                (self.gene_count, len(indices)), genes[0].dtype, genes
            )
            errors = self.call(compute_errors, chromosomes, self.grid, self.data).get_elements()
            for index, error in zip(indices, errors, strict=True):
                builder.store(self.memory.losses, index, error)
            return [carry[0] - self.lane_count * builder.threads_per_block]

        last_lane = self.plan.population - 1 - builder.thread_index * self.lane_count
        builder.loop_while(lambda carry: carry[0] >= survivor_count, evaluate_lanes, [last_lane])
