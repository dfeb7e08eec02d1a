"""Packing of many small arrays into one vector, for a compiled program's arguments and results.

Each transferred array makes its thread release and reacquire the GIL, which costs more than a short
program does.
"""

from collections.abc import Sequence
from itertools import accumulate, compress
from operator import not_
from typing import Any

import numpy as np

_MAX_PACKED_SIZE = 8192  # A larger array is not worth copying.
_LOSSLESS_DTYPES = ("f8", "f4", "i4", "u4", "b1")


class PackedLayout:
    """One float64 vector for the small arrays that convert losslessly, then the other arrays."""

    def __init__(self, examples: Sequence[Any]) -> None:
        self.array_specs = [(example.shape, np.dtype(example.dtype)) for example in examples]
        self.is_packed = [
            not example.size
            or (example.size <= _MAX_PACKED_SIZE and dtype.str[1:] in _LOSSLESS_DTYPES)
            for example, (_, dtype) in zip(examples, self.array_specs, strict=True)
        ]
        leaf_sizes = [
            example.size * is_packed
            for example, is_packed in zip(examples, self.is_packed, strict=True)
        ]
        self.slices = [
            slice(end_offset - leaf_size, end_offset)
            for leaf_size, end_offset in zip(leaf_sizes, accumulate(leaf_sizes), strict=True)
        ]

    def pack(self, arrays: Sequence[Any], xp: Any, trailer: Any = 0.0) -> list[Any]:
        """Return the vector, ending with `trailer`, and the unpacked arrays. `xp` is np or jnp."""
        vector = xp.concatenate(
            [*compress(arrays, self.is_packed), trailer], None, dtype=np.float64
        )
        return [vector, *compress(arrays, map(not_, self.is_packed))]

    def unpack(self, packed_arrays: Sequence[Any]) -> list[Any]:
        """Invert `pack`. In NumPy, some results may be views of the vector."""
        vector, unpacked_arrays = packed_arrays[0], iter(packed_arrays[1:])
        return [
            vector[vector_slice].astype(dtype, copy=False).reshape(shape)
            if is_packed
            else next(unpacked_arrays)
            for (shape, dtype), vector_slice, is_packed in zip(
                self.array_specs, self.slices, self.is_packed, strict=True
            )
        ]
