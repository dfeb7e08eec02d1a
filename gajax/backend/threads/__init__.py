"""JAX functions of one task as GPU kernels with a thread for each task.

`translate` converts a jaxpr to the scalar instructions of `ir`, `optimize` prunes them, and
`launch` passes them to `cuda` on a GPU or to `emulate` on a CPU.
"""

from gajax.backend.threads.ir import UnsupportedError
from gajax.backend.threads.launch import map_threads
from gajax.backend.threads.primitives import gather_team
from gajax.backend.threads.support import are_mostly_close, find_unsupported_reason

__all__ = [
    "UnsupportedError",
    "are_mostly_close",
    "find_unsupported_reason",
    "gather_team",
    "map_threads",
]
