"""The replay's shortcuts on a CPU compute what JAX computes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from gradjax.reporting.numerics.execution import Devices, Operation
from tests.helpers import random_tree

CASES = {
    "batched product": (
        lambda a, b: lax.dot_general(a, b, (([0], [2]), ([1], [1]))),
        (2, 3, 4),
        (5, 3, 2),
    ),
    "outer product": (lambda a, b: lax.dot_general(a, b, (((), ()), ((), ()))), (2,), ()),
    "large product": (lax.dot, (300, 300), (300, 300)),
    "several chunks": (lax.sub, (300, 500), ()),
    "whole chunks": (lax.neg, (2, 2**16)),
    "sum": (lambda a: lax.reduce_sum(a, (0, 2)), (2, 3, 4)),
    "broadcast": (lambda a: lax.broadcast_in_dim(a, (2, 3, 4), (0, 2)), (2, 1)),
    "reshape": (lambda a: lax.reshape(a, (4, 6), (2, 0, 1)), (2, 3, 4)),
    "slice": (lambda a: lax.slice(a, (1, 0), (4, 5), (2, 3)), (4, 5)),
}


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16])
@pytest.mark.parametrize("name", CASES)
def test_a_shortcut(name, dtype):
    function, *shapes = CASES[name]
    # Sums of small whole numbers are exact in any order.
    arrays = [np.asarray(np.round(x), dtype) for x in random_tree(0, shapes, scale=2)]
    (equation,) = jax.make_jaxpr(function)(*arrays).eqns
    (result,) = Operation.of(equation, Devices())(arrays)
    assert (result.dtype, result.tolist()) == (dtype, function(*arrays).tolist())
