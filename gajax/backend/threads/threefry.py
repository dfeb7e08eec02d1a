"""JAX's Threefry-2x32 block function, as scalar instructions."""

from collections.abc import Sequence

from gajax.backend.threads.ir import Value

_PARITY = 0x1BD11BDA


def compute_threefry(
    key: Sequence[Value], first_counter: Value, second_counter: Value
) -> tuple[Value, Value]:
    """Return the two random words of one pair of counters, under a key of two words."""
    keys = key[0], key[1], key[0] ^ key[1] ^ _PARITY
    # If LLVM sees a loop's counter in these sums, its strength reduction doubles the additions.
    x, y = (
        first_counter.builder.make_opaque(first_counter + keys[0]),
        first_counter.builder.make_opaque(second_counter + keys[1]),
    )
    for injection in range(1, 6):
        for rotation in (13, 15, 26, 6) if injection % 2 else (17, 29, 16, 24):
            x = x + y
            y = x ^ (y << rotation | y >> (32 - rotation))
        x, y = x + keys[injection % 3], y + (keys[(injection + 1) % 3] + injection)
    return x, y
