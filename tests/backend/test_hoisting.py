from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gajax.backend.hoisting import scan_with_hoisting


def test_hoisted_scan_equals_scan_with_fewer_operations_in_the_loop():
    def update_carry(carry, x):
        return {"sum": carry["sum"] * 0.5 + jnp.sin(x) * np.arange(3.0)}, (carry["sum"], jnp.cos(x))

    start, xs = {"sum": jnp.ones(3)}, jnp.arange(4.0)
    actual, expected = (
        jax.jit(partial(f, update_carry))(start, xs) for f in (scan_with_hoisting, lax.scan)
    )
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-6), actual, expected)
    loop = (
        jax.make_jaxpr(partial(scan_with_hoisting, update_carry))(start, xs)
        .eqns[-1]
        .params["jaxpr"]
    )
    assert {equation.primitive.name for equation in loop.eqns} == {"mul", "add"}
